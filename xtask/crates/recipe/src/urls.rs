//! Keeps the login and the query of a URL, where secrets travel, out of all that dunnage writes.
//!
//! This works on text and not on parsed URLs, since a URL that does not parse needs it as much.

use dunnage_store::Digest;

/// `url` without its login, query and fragment.
pub fn public(url: &str) -> String {
    let (scheme, rest) = match url.find("://") {
        Some(at) => url.split_at(at + "://".len()),
        None => ("", url),
    };
    let rest = without_login(rest);
    let end = rest.find(['?', '#']).unwrap_or(rest.len());
    format!("{scheme}{}", &rest[..end])
}

/// `address` is what follows the scheme.
fn without_login(address: &str) -> &str {
    let authority = address.split(['/', '?', '#']).next().unwrap_or(address);
    let (login, host) = authority.rsplit_once('@').unwrap_or(("", authority));

    // A password with a bare `/`, `?` or `#` in it ends the authority early, in a would-be port.
    let port = host.rsplit_once(':').map(|(_, port)| port);
    let is_cut_short =
        port.is_some_and(|port| port.parse::<u16>().is_err() && !port.ends_with(']'));
    // In a list, the colon is that of the next URL's scheme.
    let runs_into_next_url = !login.is_empty() && host.contains(',') && host.ends_with(':');
    if is_cut_short
        && !runs_into_next_url
        && let Some((_, rest)) = address.split_once('@')
    {
        return without_login(rest);
    }
    let rest = &address[login.len()..];
    rest.strip_prefix('@').unwrap_or(rest)
}

/// `text` with every URL in it made [`public`].
pub fn redact(text: &str) -> String {
    let mut redacted = String::new();
    for word in text.split_inclusive(|c: char| c.is_whitespace() || c == '"') {
        if !word.contains("://") {
            redacted.push_str(word);
            continue;
        }
        let url = word.trim_end_matches(|c: char| c.is_whitespace() || "\"'`):,".contains(c));
        // A list of proxies holds several.
        let public_url = public(url);
        let parts: Vec<_> = public_url
            .split_inclusive("://")
            .map(without_login)
            .collect();
        redacted.push_str(&parts.concat());
        redacted.push_str(&word[url.len()..]);
    }
    redacted
}

/// The name of an archive in the lock file. A query may choose the file, so a hash of it is kept.
pub fn lock_key(url: &str) -> String {
    let without_fragment = url.split_once('#').map_or(url, |(url, _)| url);
    match without_fragment.split_once('?') {
        Some((_, query)) => format!("{} (query {})", public(url), Digest::of(query).short()),
        None => public(url),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_and_a_query_are_dropped_however_they_are_spelt() {
        for url in [
            "https://host:8/a@1/b",
            "https://SECRET@host:8/a@1/b",
            "https://me:SEC@RET@host:8/a@1/b?token=SECRET",
            "https://me:SEC/RET@host:8/a@1/b#SECRET",
            "https://me:SEC?RET@host:8/a@1/b?to=https://other/&mail=a@SECRET",
        ] {
            assert_eq!(public(url), "https://host:8/a@1/b");
            let message = redact(&format!("cannot get '{url}': gone"));
            assert_eq!(message, "cannot get 'https://host:8/a@1/b': gone");
        }
        assert_eq!(public("http://[::1]/a@1"), "http://[::1]/a@1");
        assert_eq!(redact("http://a:b@c,http://d:e@f"), "http://c,http://f");
    }

    #[test]
    fn the_lock_file_tells_queries_apart_but_not_logins() {
        assert_ne!(
            lock_key("https://host/a?v=1"),
            lock_key("https://host/a?v=2")
        );
        assert_eq!(lock_key("https://me:SECRET@host/a"), "https://host/a");
    }
}
