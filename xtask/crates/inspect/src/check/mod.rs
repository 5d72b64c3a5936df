//! Will it load, and does it hold code for these GPUs?

mod apple;
mod files;
mod gpu;
mod linking;
mod report;
mod symbols;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use dunnage_store::Tree;

pub use self::report::{Finding, Report, Severity, Status};
use crate::loader::System;
use crate::{CheckOptions, Facts, Target};

// The names of the checks.
const DLOPEN: &str = "dlopen";
const DRIVER: &str = "driver";
const ENTRYPOINT: &str = "entrypoint";
const GPU: &str = "gpu";
const LIBRARIES: &str = "libraries";
const LINKS: &str = "links";
const MACOS: &str = "macos";
const SYMBOLS: &str = "symbols";

/// Every finding about a tree. It reads nothing but the tree.
pub fn check(tree: &Tree<Facts>, options: &CheckOptions) -> Report {
    let system = System::new(tree, options);
    let mut checker = Checker::new(&system);
    files::entrypoint(&mut checker);
    files::unreadable(&mut checker);
    files::links(&mut checker);
    files::copies(&mut checker);
    linking::check(&mut checker);
    apple::check(&mut checker);
    gpu::check(&mut checker);
    checker.finish()
}

/// What the checks share, and what they have found.
struct Checker<'a> {
    system: &'a System<'a>,
    /// The processor that the image is for.
    machine: &'a str,
    /// The real path of the program that the image starts.
    entrypoint: Option<&'a str>,
    /// The files that the payload loads.
    relied_on: HashSet<&'a str>,
    ran: BTreeSet<&'static str>,
    /// By path and message, as one fault is met from many programs.
    findings: BTreeMap<(String, String), Finding>,
    report: Report,
}

impl<'a> Checker<'a> {
    fn new(system: &'a System<'a>) -> Self {
        // Programs say more than libraries, which are often shipped for every processor at once.
        let mut votes: BTreeMap<&str, (usize, usize)> = BTreeMap::new();
        for (_, facts) in system.tree.files() {
            let elf = facts
                .elf()
                .map(|elf| (std::slice::from_ref(&elf.machine), elf.is_program));
            if let Some((machines, is_program)) =
                elf.or(facts.macho().map(|m| (&m.machines[..], m.is_program)))
            {
                for machine in machines {
                    let (programs, all) = votes.entry(machine).or_default();
                    (*programs, *all) = (*programs + usize::from(is_program), *all + 1);
                }
            }
        }
        let commonest = votes
            .iter()
            .max_by_key(|(_, votes)| **votes)
            .map(|(machine, _)| *machine);
        let stated = system.options.architecture.as_deref();
        let apple = system
            .options
            .targets
            .contains(&Target::Metal)
            .then_some("arm64");
        Self {
            system,
            machine: stated.or(apple).or(commonest).unwrap_or_default(),
            entrypoint: None,
            relied_on: HashSet::new(),
            ran: BTreeSet::new(),
            findings: BTreeMap::new(),
            report: Report::default(),
        }
    }

    fn add(&mut self, finding: Finding) {
        let key = (finding.path.clone(), finding.message.clone());
        let rank = |finding: &Finding| (!self.concerns_us(finding), finding.severity);
        if self
            .findings
            .get(&key)
            .is_none_or(|known| rank(&finding) < rank(known))
        {
            self.findings.insert(key, finding);
        }
    }

    fn is_ours(&self, path: &str) -> bool {
        self.system
            .options
            .payload
            .as_ref()
            .is_none_or(|payload| payload.contains(path))
            || self.is_vital(path)
    }

    /// A fault in the base is the payload's too where the payload runs into it.
    fn concerns_us(&self, finding: &Finding) -> bool {
        let path = finding.path.as_str();
        let is_met = finding.chain.iter().any(|path| self.is_ours(path))
            || (finding.chain.is_empty() && self.relied_on.contains(path));
        is_met
            || path.is_empty()
            || self.is_ours(path)
            || [ENTRYPOINT, DLOPEN, DRIVER].contains(&finding.check.as_str())
    }

    /// Whether a file is certainly meant to be loaded, so that nothing about it gets the benefit of the doubt.
    fn is_vital(&self, path: &str) -> bool {
        self.entrypoint == Some(path) || self.system.options.built.contains(path)
    }

    fn finish(mut self) -> Report {
        let mut findings: Vec<_> = std::mem::take(&mut self.findings).into_values().collect();
        findings.sort_by_key(|finding| finding.severity);

        let (findings, base): (Vec<_>, Vec<_>) = findings
            .into_iter()
            .partition(|finding| self.concerns_us(finding));

        let names = [DLOPEN, DRIVER, ENTRYPOINT, GPU, LIBRARIES, LINKS, SYMBOLS]
            .into_iter()
            .chain(self.ran.iter().copied());
        let status = |name: &str| match findings
            .iter()
            .find(|finding| finding.check == name)
            .map(|f| f.severity)
        {
            Some(Severity::Failure) => Status::Failed,
            Some(Severity::NotChecked) => Status::NotRun,
            _ if self.ran.contains(name) => Status::Passed,
            _ => Status::NotRun,
        };
        let checks = names.map(|name| (name.into(), status(name))).collect();
        let ours = self
            .system
            .elves()
            .filter(|(path, elf)| elf.machine == self.machine && self.is_ours(path));
        let floor = ours
            .filter_map(|(path, elf)| Some((elf.glibc_floor()?, std::cmp::Reverse(path))))
            .max();
        let glibc_floor = floor.map(|(version, path)| report::Floor {
            version: version.to_string(),
            set_by: path.0.into(),
        });
        let binaries = self
            .system
            .tree
            .files()
            .filter(|(_, f)| f.elf().is_some() || f.macho().is_some())
            .count();
        Report {
            checks,
            findings,
            base,
            binaries,
            glibc_floor,
            ..self.report
        }
    }
}
