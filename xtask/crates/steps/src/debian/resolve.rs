//! Chooses packages, so that every dependency is met and no two conflict.
//!
//! The search is depth first. A dead end names the choices that led to it, so the search goes
//! straight back to the last of those, past all that had no part in it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use dunnage_store::{Result, bad_input};

use super::relation::{Clause, Relation, Relations};
use super::repository::Candidate;
use super::version;

const MAX_DEAD_ENDS: usize = 2000;

pub struct Problem<'a> {
    pub wanted: &'a [Clause],
    /// Of two that would do, the earlier is taken.
    pub available: &'a [Candidate],
    /// What the base has. It stays, unless a newer version is needed.
    pub installed: &'a [Relations],
    /// Names that count as present.
    pub without: &'a [String],
}

struct Search<'a> {
    problem: &'a Problem<'a>,
    /// By every name that they have or provide.
    available: HashMap<&'a str, Vec<&'a Candidate>>,
    installed: HashMap<&'a str, Vec<&'a Relations>>,
    chosen: BTreeMap<&'a str, &'a Candidate>,
    dead_ends: usize,
}

/// A clause that is not met yet.
struct Need<'a> {
    clause: Clause,
    takes_providers: bool,
    /// Such as `curl 8.0 needs`.
    reason: String,
    /// The chosen packages without which there would be no such need.
    causes: BTreeSet<&'a str>,
}

struct DeadEnd<'a> {
    message: String,
    causes: BTreeSet<&'a str>,
}

impl<'a> Problem<'a> {
    pub fn solve(&'a self) -> Result<Vec<&'a Candidate>> {
        let mut search = Search {
            problem: self,
            available: HashMap::new(),
            installed: HashMap::new(),
            chosen: BTreeMap::new(),
            dead_ends: 0,
        };
        for candidate in self.available {
            for name in candidate.relations.names() {
                search.available.entry(name).or_default().push(candidate);
            }
        }
        for package in self.installed {
            for name in package.names() {
                search.installed.entry(name).or_default().push(package);
            }
        }

        match search.complete() {
            Ok(()) => Ok(search.chosen.into_values().collect()),
            Err(dead_end) => Err(bad_input!("{}", dead_end.message).hint(
                "check the name, `components` and `repositories`; `without` drops a dependency",
            )),
        }
    }
}

impl<'a> Search<'a> {
    fn complete(&mut self) -> Result<(), DeadEnd<'a>> {
        let Some(need) = self.next_need() else {
            return Ok(());
        };
        let mut causes = need.causes.clone();
        let mut first_message = None;
        for candidate in self.candidates(&need.clause) {
            let package = &candidate.relations;
            if !need.takes_providers && package.name != need.clause[0].name {
                continue;
            }
            if let Some(rival) = self.rival_of(package) {
                causes.insert(&rival.name);
                first_message.get_or_insert_with(|| {
                    format!("{}, and {package} cannot go with {rival}", need.describe())
                });
                continue;
            }

            self.chosen.insert(&package.name, candidate);
            let Err(mut dead_end) = self.complete() else {
                return Ok(());
            };
            self.chosen.remove(&*package.name);

            let had_a_part = dead_end.causes.remove(&*package.name);
            if !had_a_part || self.dead_ends > MAX_DEAD_ENDS {
                return Err(dead_end);
            }
            causes.extend(dead_end.causes);
            first_message.get_or_insert(dead_end.message);
        }

        self.dead_ends += 1;
        let message = first_message
            .unwrap_or_else(|| format!("{}, which no repository has", need.describe()));
        Err(DeadEnd { message, causes })
    }

    /// A need with a choice of packages waits, since one of them may yet be needed outright.
    fn next_need(&self) -> Option<Need<'a>> {
        let mut named_outright = self.problem.wanted.iter();
        if let Some(need) = named_outright.find_map(|clause| self.need_of_real_package(clause)) {
            return Some(need);
        }

        let asked = self.problem.wanted.iter().map(|clause| (None, clause));
        let of_chosen = self.chosen.values().copied().flat_map(|candidate| {
            let package = &candidate.relations;
            package.depends.iter().map(move |it| (Some(package), it))
        });

        let mut waiting = None;
        for (package, clause) in asked.chain(of_chosen) {
            if self.is_met(clause) {
                continue;
            }
            let candidates = self.candidates(clause);
            let names: BTreeSet<_> = candidates.iter().map(|it| &it.relations.name).collect();
            if names.len() <= 1 {
                return Some(self.need(package, clause));
            }
            waiting.get_or_insert((package, clause));
        }
        match waiting {
            Some((package, clause)) => Some(self.need(package, clause)),
            None => self.need_of_base(),
        }
    }

    /// A package that the recipe names is wanted itself, even if another one provides its name.
    fn need_of_real_package(&self, clause: &Clause) -> Option<Need<'a>> {
        let [wanted] = &clause[..] else {
            return None;
        };
        let is_real = |package: &Relations| package.name == wanted.name;
        let is_there = self.chosen.contains_key(&*wanted.name)
            || self.installed_that_meet(wanted).into_iter().any(is_real)
            || self.problem.without.contains(&wanted.name);
        let is_offered = || {
            self.candidates(clause)
                .iter()
                .any(|it| is_real(&it.relations))
        };
        (!is_there && is_offered()).then(|| Need {
            takes_providers: false,
            ..self.need(None, clause)
        })
    }

    fn need(&self, package: Option<&'a Relations>, clause: &Clause) -> Need<'a> {
        let mut causes = self.upgrades_that_unmet(clause);
        let mut reason = "the recipe asks for".into();
        if let Some(package) = package {
            causes.insert(&package.name);
            reason = format!("{package} needs");
        }
        Need {
            clause: clause.clone(),
            takes_providers: true,
            reason,
            causes,
        }
    }

    /// A package of the base is upgraded if a chosen one breaks it, or replaces what it needs.
    fn need_of_base(&self) -> Option<Need<'a>> {
        for package in self.problem.installed {
            if self.chosen.contains_key(&*package.name) {
                continue;
            }
            let mut causes = BTreeSet::new();
            for clause in package.depends.iter().filter(|it| !self.is_met(it)) {
                causes.extend(self.upgrades_that_unmet(clause));
            }
            causes.extend(self.rival_of(package).map(|rival| rival.name.as_str()));

            if let Some(cause) = causes.first() {
                let newer = format!("{} (>> {})", package.name, package.version);
                return Some(Need {
                    clause: Vec::from_iter(Relation::parse(&newer)),
                    takes_providers: true,
                    reason: format!("{cause} breaks the base's {package}, so it needs"),
                    causes,
                });
            }
        }
        None
    }

    /// The packages of the base that met `clause` until other versions of them were chosen.
    fn upgrades_that_unmet(&self, clause: &Clause) -> BTreeSet<&'a str> {
        let met_by = clause.iter().flat_map(|it| self.installed_that_meet(it));
        met_by.map(|package| package.name.as_str()).collect()
    }

    fn installed_that_meet(&self, wanted: &Relation) -> Vec<&'a Relations> {
        let named = self.installed.get(&*wanted.name).into_iter().flatten();
        named.copied().filter(|it| it.meets(wanted)).collect()
    }

    fn is_met(&self, clause: &Clause) -> bool {
        clause.iter().any(|wanted| {
            let is_chosen = |candidate: &&Candidate| {
                let chosen = self.chosen.get(&*candidate.relations.name);
                chosen.is_some_and(|it| it.relations.meets(wanted))
            };
            let is_kept = |package: &&Relations| !self.chosen.contains_key(&*package.name);
            let mut named = self.available.get(&*wanted.name).into_iter().flatten();
            self.problem.without.contains(&wanted.name)
                || named.any(is_chosen)
                || self.installed_that_meet(wanted).iter().any(is_kept)
        })
    }

    /// Best first: by the order of the alternatives, and a real package before its providers.
    fn candidates(&self, clause: &Clause) -> Vec<&'a Candidate> {
        let mut all = Vec::new();
        for wanted in clause {
            let mut found = self
                .available
                .get(&*wanted.name)
                .cloned()
                .unwrap_or_default();
            found.retain(|it| it.relations.meets(wanted) && !self.is_downgrade(&it.relations));
            found.sort_by_key(|it| it.relations.name != wanted.name);
            all.extend(found);
        }
        all
    }

    fn is_downgrade(&self, package: &Relations) -> bool {
        let mut named = self.installed.get(&*package.name).into_iter().flatten();
        named.any(|it| {
            it.name == package.name && version::compare(&package.version, &it.version).is_lt()
        })
    }

    /// A chosen package that rules this one out.
    fn rival_of(&self, package: &Relations) -> Option<&'a Relations> {
        let mut chosen = self.chosen.values().copied().map(|it| &it.relations);
        chosen.find(|it| it.name == package.name || it.clashes_with(package))
    }
}

impl Need<'_> {
    fn describe(&self) -> String {
        let alternatives: Vec<_> = self.clause.iter().map(Relation::to_string).collect();
        format!("{} `{}`", self.reason, alternatives.join(" | "))
    }
}

#[cfg(test)]
mod tests {
    use super::super::control::Paragraph;
    use super::super::relation::parse_clause;
    use super::*;

    /// Each package is `NAME VERSION; Field: value; …`.
    fn paragraph(package: &str) -> Paragraph {
        let text = package.replacen(' ', "\nVersion: ", 1).replace("; ", "\n");
        Paragraph::parse(&format!("Package: {text}\nSize: 1")).unwrap()
    }

    fn solve(wanted: &str, available: &[&str], installed: &[&str]) -> String {
        let wanted: Vec<_> = wanted.split(',').flat_map(parse_clause).collect();
        let candidate = |it: &&str| Candidate::of(&paragraph(it), 0).unwrap();
        let available: Vec<_> = available.iter().map(candidate).collect();
        let installed: Vec<_> = installed.iter().map(|it| candidate(it).relations).collect();
        let problem = Problem {
            wanted: &wanted,
            available: &available,
            installed: &installed,
            without: &["debconf".into()],
        };
        match problem.solve() {
            Ok(chosen) => {
                Vec::from_iter(chosen.iter().map(|it| it.relations.to_string())).join(", ")
            }
            Err(error) => error.message,
        }
    }

    #[test]
    fn alternatives_and_virtual_packages_add_nothing_that_is_not_needed() {
        let available = [
            "app 1; Pre-Depends: gawk | awk, debconf; Depends: tool:any, api (>= 2)",
            "gawk 1",
            "tool 1; Depends: mawk, app",
            "mawk 1; Provides: awk",
            "unversioned 9; Provides: api",
            "new 1; Provides: api (= 2)",
        ];
        assert_eq!(
            solve("app", &available, &[]),
            "app 1, mawk 1, new 1, tool 1"
        );
    }

    #[test]
    fn a_package_that_is_named_is_taken_although_another_provides_it() {
        let available = ["alt 1; Provides: real, virtual", "real 1"];
        assert_eq!(solve("alt,real,virtual", &available, &[]), "alt 1, real 1");
        assert_eq!(solve("real", &available, &available[..1]), "real 1");
    }

    #[test]
    fn a_dead_end_leads_back_to_its_cause_past_unrelated_choices() {
        let mut available = vec!["lib 2".to_owned(), "lib 1".into()];
        let mut wanted = "lib".to_owned();
        for number in 0..40 {
            available.extend([format!("p{number} 2"), format!("p{number} 1")]);
            wanted += &format!(",p{number}");
        }
        available.push("app 1; Depends: missing | lib (= 1)".into());
        let available: Vec<_> = available.iter().map(String::as_str).collect();
        assert!(solve(&(wanted + ",app"), &available, &[]).starts_with("app 1, lib 1, p0 2"));
    }

    #[test]
    fn conflicts_choose_another_alternative_or_are_named() {
        let available = [
            "a 1; Conflicts: b",
            "b 1",
            "c 1",
            "d 1; Depends: gone (>= 2)",
        ];
        assert_eq!(solve("a,b|c", &available, &[]), "a 1, c 1");
        assert!(solve("a,b", &available, &[]).ends_with("b 1 cannot go with a 1"));
        assert_eq!(
            solve("d", &available, &[]),
            "d 1 needs `gone (>= 2)`, which no repository has"
        );
    }

    #[test]
    fn the_base_is_upgraded_only_as_far_as_it_must_be() {
        let installed = ["lib 1", "bin 1; Depends: lib (= 1)", "old 1", "other 1"];
        let available = [
            "small 1; Depends: lib, other",
            "big 1; Depends: lib (>= 2); Breaks: old (<< 2)",
            "rude 1; Conflicts: other",
            "lib 2",
            "bin 2; Depends: lib (= 2)",
            "old 2",
        ];
        assert_eq!(solve("small", &available, &installed), "small 1");
        assert_eq!(
            solve("big", &available, &installed),
            "big 1, bin 2, lib 2, old 2"
        );
        assert!(
            solve("rude", &available, &installed).starts_with("rude breaks the base's other 1")
        );
    }
}
