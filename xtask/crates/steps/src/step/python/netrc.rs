//! The logins of private indexes, from the `.netrc` that pip and uv read too.

use std::path::PathBuf;
use std::{env, fs};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

/// `url`, with the user's login for its host unless it holds one.
pub(super) fn with_login(url: &str) -> String {
    let in_home = env::home_dir().map(|home| home.join(".netrc"));
    let file = env::var_os("NETRC").map(PathBuf::from).or(in_home);
    let netrc = file.and_then(|file| fs::read_to_string(file).ok());
    add_login(url, &netrc.unwrap_or_default()).unwrap_or_else(|| url.into())
}

fn add_login(url: &str, netrc: &str) -> Option<String> {
    let (scheme, rest) = url.split_once("://")?;
    let authority = rest.split(['/', '?', '#']).next()?;
    if authority.contains('@') {
        return None;
    }
    let host = authority.split(':').next()?;

    // The `default` entry is not used, since a lock can name any host.
    let lines = netrc.lines().filter(|it| !it.trim_start().starts_with('#'));
    let words: Vec<_> = lines.flat_map(str::split_whitespace).collect();
    let named = words.split(|word| *word == "default").next()?;
    let mut entries = named.split(|word| *word == "machine");
    let entry = entries.find(|entry| entry.first() == Some(&host))?;
    let value_of = |key: &str| {
        let pair = entry[1..].chunks_exact(2).find(|pair| pair[0] == key)?;
        Some(utf8_percent_encode(pair[1], NON_ALPHANUMERIC))
    };
    let user = value_of("login")?;
    let password = value_of("password")?;
    Some(format!("{scheme}://{user}:{password}@{rest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_to_its_own_host_alone() {
        let netrc = "# mine\nmachine a.example.com\n  login me\n  password p@ss\n\
            default login any password any";
        assert_eq!(
            add_login("https://a.example.com:8/a.whl", netrc).unwrap(),
            "https://me:p%40ss@a.example.com:8/a.whl"
        );
        for url in [
            "https://b.example.com/a.example.com",
            "https://a.example.com:x@b.example.com/",
            "https://login/",
        ] {
            assert_eq!(add_login(url, netrc), None);
        }
    }
}
