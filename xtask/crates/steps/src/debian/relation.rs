//! What packages say of each other: `Depends`, `Provides`, `Breaks` and their kin.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::fmt;

use dunnage_store::{Result, bad_input};

use super::control::Paragraph;
use super::version;

/// How a version may be bounded, and the orders that then pass. `<` and `>` are old spellings.
const OPERATORS: [(&str, &[Ordering]); 7] = [
    ("<<", &[Less]),
    ("<=", &[Less, Equal]),
    (">=", &[Greater, Equal]),
    (">>", &[Greater]),
    ("=", &[Equal]),
    ("<", &[Less, Equal]),
    (">", &[Greater, Equal]),
];

/// Such as `libc6 (>= 2.34)`.
#[derive(Clone, Debug)]
pub struct Relation {
    pub name: String,
    bound: Option<Bound>,
}

#[derive(Clone, Debug)]
struct Bound {
    operator: &'static str,
    passes: &'static [Ordering],
    version: String,
}

/// Relations of which one must hold: `a | b`.
pub type Clause = Vec<Relation>;

impl Relation {
    /// The brackets may be left out, as in `curl=8.0-1`.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let (name, rest) =
            text.split_at(text.find([' ', '(', '<', '=', '>']).unwrap_or(text.len()));
        // There is one architecture, so a qualifier such as `:any` says nothing.
        let name = name.split(':').next().unwrap_or(name).to_owned();
        let rest = rest.trim_matches([' ', '\n', '(', ')']);
        if rest.is_empty() {
            return Ok(Self { name, bound: None });
        }

        let known = OPERATORS.into_iter().find(|it| rest.starts_with(it.0));
        let (operator, passes) =
            known.ok_or_else(|| bad_input!("`{text}` is not a package with a version"))?;
        let bound = Some(Bound {
            operator,
            passes,
            version: rest[operator.len()..].trim().into(),
        });
        Ok(Self { name, bound })
    }

    fn admits(&self, version: &str) -> bool {
        let passes = |it: &Bound| it.passes.contains(&version::compare(version, &it.version));
        self.bound.as_ref().is_none_or(passes)
    }
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        match &self.bound {
            Some(bound) => write!(f, " ({} {})", bound.operator, bound.version),
            None => Ok(()),
        }
    }
}

pub fn parse_clause(text: &str) -> Result<Clause> {
    text.split('|').map(Relation::parse).collect()
}

/// The clauses of all the given fields.
pub fn clauses_of(paragraph: &Paragraph, fields: &[&str]) -> Result<Vec<Clause>> {
    let items = fields.iter().flat_map(|it| paragraph.get(it).split(','));
    let items = items.filter(|item| !item.trim().is_empty());
    items.map(parse_clause).collect()
}

/// One version of a package, as far as other packages care.
#[derive(Debug)]
pub struct Relations {
    pub name: String,
    pub version: String,
    pub depends: Vec<Clause>,
    pub provides: Vec<Relation>,
    conflicts: Vec<Relation>,
}

impl Relations {
    pub fn of(paragraph: &Paragraph) -> Result<Self> {
        Ok(Self {
            name: paragraph.get("Package").into(),
            version: paragraph.get("Version").into(),
            depends: clauses_of(paragraph, &["Pre-Depends", "Depends"])?,
            provides: clauses_of(paragraph, &["Provides"])?.concat(),
            conflicts: clauses_of(paragraph, &["Conflicts", "Breaks"])?.concat(),
        })
    }

    /// A `Provides` with no version meets only a relation with none.
    pub fn meets(&self, wanted: &Relation) -> bool {
        if self.name == wanted.name && wanted.admits(&self.version) {
            return true;
        }
        let mut provided = self.provides.iter().filter(|it| it.name == wanted.name);
        provided.any(|it| match &it.bound {
            Some(bound) => wanted.admits(&bound.version),
            None => wanted.bound.is_none(),
        })
    }

    /// Whether either conflicts with the other, or breaks it.
    pub fn clashes_with(&self, other: &Self) -> bool {
        let objects_to = |a: &Self, b: &Self| a.conflicts.iter().any(|it| b.meets(it));
        self.name != other.name && (objects_to(self, other) || objects_to(other, self))
    }

    /// Its own name, and those that it provides.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let provided = self.provides.iter().map(|it| it.name.as_str());
        provided.chain([self.name.as_str()])
    }
}

impl fmt::Display for Relations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.version)
    }
}
