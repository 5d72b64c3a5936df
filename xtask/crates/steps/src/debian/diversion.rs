//! What `dpkg-divert` does: it moves another package's file out of the way.
//!
//! Scripts also divert paths for the sake of old upgrades. So a diversion is made only where two
//! files really meet.

use std::collections::HashMap;

use dunnage_store::{Result, Store, path};

use super::archive::Deb;
use super::root::Root;
use super::script::{self, UNKNOWN};

const RECORDS: &str = "/var/lib/dpkg/diversions";

pub struct Diversion {
    package: String,
    from: String,
    /// Where the other package's file goes.
    pub to: String,
}

impl Diversion {
    /// The diversion of the real path `place` that the package's `preinst` makes, if any.
    pub fn by(deb: &Deb, place: &str, root: &Root, store: &Store) -> Result<Option<Self>> {
        for command in script::commands(&deb.control_text("preinst", store)?, "install") {
            let [program, options @ .., from] = &command[..] else {
                continue;
            };
            let is_other_verb = |word: &String| {
                ["--remove", "--list", "--listpackage", "--truename"].contains(&word.as_str())
            };
            if path::file_name(program) != "dpkg-divert" || options.iter().any(is_other_verb) {
                continue;
            }
            let named = options.iter().skip_while(|it| *it != "--divert").nth(1);
            let to = named.cloned().unwrap_or(format!("{from}.distrib"));
            if root.place_of(from).is_ok_and(|it| it == place) && !to.contains(UNKNOWN) {
                return Ok(Some(Self {
                    package: deb.name().into(),
                    from: from.clone(),
                    to: root.place_of(&to)?,
                }));
            }
        }
        Ok(None)
    }

    /// Where the files of `deb` go that others have diverted already, by their real paths.
    pub fn recorded_against(deb: &Deb, root: &Root) -> Result<HashMap<String, String>> {
        let records = root.read(RECORDS)?;
        let lines: Vec<_> = records.lines().collect();
        let mut diverted = HashMap::new();
        for [from, to, package] in lines.as_chunks().0 {
            if *package != deb.name() {
                diverted.insert(root.place_of(from)?, root.place_of(to)?);
            }
        }
        Ok(diverted)
    }

    /// False if the base has this diversion already.
    pub fn record(&self, root: &mut Root) -> Result<bool> {
        let Self { package, from, to } = self;
        let records = root.read(RECORDS)?;
        if records.lines().step_by(3).any(|line| line == from) {
            return Ok(false);
        }
        root.write(RECORDS, format!("{records}{from}\n{to}\n{package}\n"))?;
        Ok(true)
    }
}
