//! `WWW-Authenticate` (RFC 9110, section 11.6.1).

use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Challenge {
    Basic,
    Bearer {
        realm: String,
        service: Option<String>,
        scope: Option<String>,
    },
}

impl Challenge {
    /// The best of those that a server offers.
    pub fn choose<'a>(headers: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut basic = None;
        for (scheme, mut parameters) in headers.flat_map(parse) {
            match (scheme.as_str(), parameters.remove("realm")) {
                ("bearer", Some(realm)) => {
                    return Some(Self::Bearer {
                        realm,
                        service: parameters.remove("service"),
                        scope: parameters.remove("scope"),
                    });
                }
                ("basic", _) => basic = Some(Self::Basic),
                _ => {}
            }
        }
        basic
    }
}

/// Schemes with their parameters. Commas separate both, and may also stand in a quoted value.
fn parse(header: &str) -> Vec<(String, BTreeMap<String, String>)> {
    let mut challenges: Vec<(String, BTreeMap<_, _>)> = Vec::new();
    let mut rest = header;
    loop {
        rest = rest.trim_start_matches([' ', '\t', ',']);
        if rest.is_empty() {
            return challenges;
        }

        let word_end = rest.find([' ', '\t', ',', '=']).unwrap_or(rest.len());
        let (word, after) = rest.split_at(word_end);
        // A word with no `=` after it is a scheme.
        let Some(after) = after.trim_start().strip_prefix('=') else {
            challenges.push((word.to_lowercase(), BTreeMap::new()));
            rest = after;
            continue;
        };
        let (value, after) = take_value(after.trim_start());
        if let Some((_, parameters)) = challenges.last_mut() {
            parameters.insert(word.to_lowercase(), value);
        }
        rest = after;
    }
}

/// A parameter's value, quoted or not, and the text after it.
fn take_value(text: &str) -> (String, &str) {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_once(',').unwrap_or((text, ""));
        return (value.trim().into(), rest);
    };

    let mut value = String::new();
    let mut characters = quoted.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => break,
            '\\' => value.extend(characters.next()),
            _ => value.push(character),
        }
    }
    (value, characters.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bearer_is_found_among_others_with_commas_and_escapes_in_its_values() {
        let header = concat!(
            r#"Negotiate, Basic realm="a, Bearer b", "#,
            r#"BEARER Realm = "https://example.com/t\"", service=s,scope="repository:a:pull,push""#,
        );
        let expected = Challenge::Bearer {
            realm: "https://example.com/t\"".into(),
            service: Some("s".into()),
            scope: Some("repository:a:pull,push".into()),
        };
        assert_eq!(Challenge::choose([header].into_iter()), Some(expected));
        assert_eq!(
            Challenge::choose(["Bearer", "Basic"].into_iter()),
            Some(Challenge::Basic)
        );
        assert_eq!(
            Challenge::choose(["", "==", "Negotiate abc==", "Bearer x=\"\\"].into_iter()),
            None
        );
    }
}
