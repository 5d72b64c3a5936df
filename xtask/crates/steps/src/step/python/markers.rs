//! Environment markers, such as `sys_platform == 'linux' and python_version < '3.13'`.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::iter::Peekable;
use std::vec;

use dunnage_store::{Result, bad_input};

use super::{Platform, normalize_name};

const OPERATOR_CHARACTERS: [char; 5] = ['<', '>', '=', '!', '~'];
/// Brackets are read by recursion.
const MAX_DEPTH: usize = 100;

pub(super) struct Environment<'a> {
    pub platform: &'a Platform,
    pub extras: BTreeSet<String>,
    pub groups: BTreeSet<String>,
}

/// Text keeps its quotes.
type Tokens<'a> = Peekable<vec::IntoIter<&'a str>>;

impl Environment<'_> {
    pub fn holds(&self, marker: &str) -> Result<bool> {
        let evaluate = || {
            let mut tokens = tokens(marker)?;
            let holds = self.any(&mut tokens, 0)?;
            tokens.next().is_none().then_some(holds)
        };
        evaluate().ok_or_else(|| bad_input!("cannot read the marker `{marker}`"))
    }

    fn any(&self, tokens: &mut Tokens, depth: usize) -> Option<bool> {
        let mut holds = self.all(tokens, depth)?;
        while tokens.next_if_eq(&"or").is_some() {
            holds |= self.all(tokens, depth)?;
        }
        Some(holds)
    }

    fn all(&self, tokens: &mut Tokens, depth: usize) -> Option<bool> {
        let mut holds = self.one(tokens, depth)?;
        while tokens.next_if_eq(&"and").is_some() {
            holds &= self.one(tokens, depth)?;
        }
        Some(holds)
    }

    fn one(&self, tokens: &mut Tokens, depth: usize) -> Option<bool> {
        let left = tokens.next()?;
        if left == "(" && depth < MAX_DEPTH {
            let holds = self.any(tokens, depth + 1)?;
            return tokens.next_if_eq(&")").map(|_| holds);
        }
        if tokens.next_if_eq(&"not").is_some() {
            tokens.next_if_eq(&"in")?;
            return Some(!self.is_in(left, tokens.next()?)?);
        }
        match tokens.next()? {
            "in" => self.is_in(left, tokens.next()?),
            operator => self.compare(left, operator, tokens.next()?),
        }
    }

    fn is_in(&self, left: &str, right: &str) -> Option<bool> {
        let left = self.value(left)?;
        Some(match right {
            "extras" => self.extras.contains(&normalize_name(&left)),
            "dependency_groups" => self.groups.contains(&normalize_name(&left)),
            _ => self.value(right)?.contains(&left),
        })
    }

    fn compare(&self, left: &str, operator: &str, right: &str) -> Option<bool> {
        let is_version = |token| {
            matches!(
                token,
                "python_version" | "python_full_version" | "implementation_version"
            )
        };
        let are_versions = is_version(left) || is_version(right);
        let left = self.value(left)?;
        let right = self.value(right)?;
        match are_versions {
            true => compare_versions(&left, operator, &right),
            false => is_ordered(left.cmp(&right), operator),
        }
    }

    fn value(&self, token: &str) -> Option<String> {
        let value = match token {
            _ if token.starts_with(['\'', '"']) => &token[1..token.len() - 1],
            "python_version" => return Some(format!("3.{}", self.platform.python_minor)),
            "python_full_version" | "implementation_version" => &self.platform.python,
            "implementation_name" => "cpython",
            "platform_python_implementation" => "CPython",
            "os_name" => "posix",
            "sys_platform" => "linux",
            "platform_system" => "Linux",
            "platform_machine" => self.platform.processor.machine(),
            // The kernel is that of whichever host runs the image.
            "platform_release" | "platform_version" => "",
            _ => return None,
        };
        Some(value.into())
    }
}

fn tokens(marker: &str) -> Option<Tokens<'_>> {
    let mut tokens = Vec::new();
    let mut rest = marker.trim_start();
    while let Some(first) = rest.chars().next() {
        let after = match first {
            '(' | ')' => &rest[1..],
            '\'' | '"' => rest[1..].split_once(first)?.1,
            _ if OPERATOR_CHARACTERS.contains(&first) => {
                rest.trim_start_matches(OPERATOR_CHARACTERS)
            }
            _ if first.is_alphabetic() => {
                rest.trim_start_matches(|c: char| c.is_alphabetic() || c == '_')
            }
            _ => return None,
        };
        tokens.push(&rest[..rest.len() - after.len()]);
        rest = after.trim_start();
    }
    Some(tokens.into_iter().peekable())
}

/// Whether a release of Python meets specifiers such as `>=3.10, !=3.11.*`.
pub fn satisfies(python: &str, specifiers: &str) -> Result<bool> {
    let mut holds = true;
    for specifier in specifiers.split(',').map(str::trim) {
        if specifier.is_empty() {
            continue;
        }
        let version = specifier.trim_start_matches(OPERATOR_CHARACTERS);
        let operator = &specifier[..specifier.len() - version.len()];
        holds &= compare_versions(python, operator, version.trim())
            .ok_or_else(|| bad_input!("cannot read the versions `{specifiers}`"))?;
    }
    Ok(holds)
}

fn compare_versions(left: &str, operator: &str, right: &str) -> Option<bool> {
    let ours = Version::parse(left)?;
    let theirs = Version::parse(right.trim_end_matches(".*"))?;
    let shares = |length| (0..length).all(|at| ours.number(at) == theirs.number(at));
    let is_pattern = right.ends_with(".*");
    match operator {
        "===" => Some(left == right),
        "==" if is_pattern => Some(shares(theirs.numbers.len())),
        "!=" if is_pattern => Some(!shares(theirs.numbers.len())),
        "~=" => Some(shares(theirs.numbers.len() - 1) && ours.order(&theirs).is_ge()),
        _ => is_ordered(ours.order(&theirs), operator),
    }
}

fn is_ordered(order: Ordering, operator: &str) -> Option<bool> {
    Some(match operator {
        "==" | "===" => order.is_eq(),
        "!=" => order.is_ne(),
        "<" => order.is_lt(),
        "<=" => order.is_le(),
        ">" => order.is_gt(),
        ">=" => order.is_ge(),
        _ => return None,
    })
}

/// A version of Python itself, which has no epoch, post-release or local part.
struct Version {
    numbers: Vec<u64>,
    is_final: bool,
}

impl Version {
    fn parse(text: &str) -> Option<Self> {
        let release = text.split(char::is_alphabetic).next()?;
        let numbers = release.trim_end_matches('.').split('.');
        Some(Self {
            numbers: numbers.map(|it| it.parse().ok()).collect::<Option<_>>()?,
            is_final: release == text,
        })
    }

    fn number(&self, at: usize) -> u64 {
        self.numbers.get(at).copied().unwrap_or(0)
    }

    fn order(&self, other: &Self) -> Ordering {
        let length = self.numbers.len().max(other.numbers.len());
        let ours = (0..length).map(|at| self.number(at));
        let theirs = (0..length).map(|at| other.number(at));
        ours.cmp(theirs).then(self.is_final.cmp(&other.is_final))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_are_held_against_linux_and_the_pinned_python() {
        let environment = Environment {
            platform: &Platform {
                python: "3.12.7".into(),
                python_minor: 12,
                glibc_minor: 34,
                processor: dunnage_recipe::Processor::Amd64,
            },
            extras: ["on-gpu".to_owned()].into(),
            groups: BTreeSet::new(),
        };
        for (marker, holds) in [
            ("python_version > '3.9'", true),
            ("'3.9' > python_version", false),
            ("python_full_version == '3.12.*'", true),
            ("python_full_version == '3.12'", false),
            ("python_full_version ~= '3.11.0'", false),
            ("python_full_version ~= '3.11'", true),
            ("python_full_version > \"3.12.7rc1\"", true),
            ("os_name=='posix' or os_name=='a' and os_name=='b'", true),
            ("(os_name=='posix' or os_name=='a') and os_name=='b'", false),
            ("'arm' not in platform_machine", true),
            ("'On_GPU' in extras", true),
            ("'dev' in dependency_groups", false),
        ] {
            assert_eq!(environment.holds(marker).unwrap(), holds, "{marker}");
        }
        let deep = "(".repeat(100_000);
        for marker in ["", "os_name", "os == 'a'", "os_name == 'a' )", "'a", &deep] {
            assert!(environment.holds(marker).is_err());
        }
    }

    #[test]
    fn every_specifier_must_be_met() {
        assert!(satisfies("3.12.7", ">=3.9, <4, != 3.11.*").unwrap());
        assert!(!satisfies("3.11.2", ">=3.9, <4, != 3.11.*").unwrap());
        assert!(satisfies("3.12.7", "new").is_err());
    }
}
