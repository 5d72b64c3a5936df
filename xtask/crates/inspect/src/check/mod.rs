//! Will it load, and does it hold code for these GPUs?

mod accept;
mod apple;
mod driver;
mod entrypoint;
mod files;
mod finding;
mod floors;
mod gpu;
mod host;
mod linking;
mod plugins;
mod render;
mod report;
mod symbols;
mod unloadable;
mod user;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use dunnage_store::Tree;

pub use self::accept::{Acceptance, Accepted};
pub use self::finding::{Finding, Normal, Severity};
pub use self::floors::{
    CudaCause, CudaFloor, DriverCopy, Floors, MachineFloors, RocmRuntime, SaveArea,
};
pub use self::host::{HostVerdict, check_host};
pub use self::render::Detail;
pub use self::report::{Floor, LayerFault, Report, Status};
use crate::facts::Format;
use crate::gpu::cuda::Driver;
use crate::gpu::{Folders, Unloadable};
use crate::loader::System;
use crate::{CheckOptions, Facts, Target};

// The names of the checks.
const DLOPEN: &str = "dlopen";
const DRIVER: &str = "driver";
const ENTRYPOINT: &str = "entrypoint";
const GPU: &str = "gpu";
const HOST: &str = "host";
const LAYERS: &str = "layers";
const LIBRARIES: &str = "libraries";
const LINKS: &str = "links";
const MACOS: &str = "macos";
const SYMBOLS: &str = "symbols";
const USER: &str = "user";

/// The kind of a finding that has no name, and so cannot be accepted. What is wrong on one host
/// says nothing of the next.
const UNNAMED: &str = "";

/// The checks that every report lists. The others are listed only where they ran.
const ALWAYS_LISTED: [&str; 7] = [DLOPEN, DRIVER, ENTRYPOINT, GPU, LIBRARIES, LINKS, SYMBOLS];

/// Every finding about a tree. It reads nothing but the tree.
pub fn check(tree: &Tree<Facts>, options: &CheckOptions) -> Report {
    let system = System::new(tree, options);
    let mut checker = Checker::new(&system);
    checker.run(&mut Folders::of(tree, options), None);
    checker.finish()
}

/// What the checks share, and what they have found.
struct Checker<'a> {
    system: &'a System<'a>,
    /// The processor that the image is for.
    machine: &'a str,
    /// The real paths of the program that the image starts, and of each interpreter that runs it.
    started: Vec<&'a str>,
    loaded_by_payload: HashSet<&'a str>,
    /// What the entrypoint and the declared `dlopen`s load on the oldest processor that will do.
    loaded_at_start: HashSet<&'a str>,
    /// The same without the `dlopen`s, which a program may do without.
    loaded_by_entrypoint: HashSet<&'a str>,
    /// The files with GPU code that cannot be loaded.
    unloadable: HashMap<&'a str, Unloadable>,
    ran: BTreeSet<&'static str>,
    /// By path, message and name, as many programs can run into one fault.
    findings: BTreeMap<(String, String, String), Finding>,
    report: Report,
}

impl<'a> Checker<'a> {
    fn new(system: &'a System<'a>) -> Self {
        let options = system.options;
        let machine = match &options.architecture {
            Some(stated) => stated,
            None if options.targets.contains(&Target::Metal) => "arm64",
            None => commonest_machine(system.tree).unwrap_or_default(),
        };
        Self {
            system,
            machine,
            started: Vec::new(),
            loaded_at_start: HashSet::new(),
            loaded_by_entrypoint: HashSet::new(),
            unloadable: HashMap::new(),
            loaded_by_payload: HashSet::new(),
            ran: BTreeSet::new(),
            findings: BTreeMap::new(),
            report: Report::default(),
        }
    }

    /// `driver` is that of the host, if one was named. What cannot be loaded is marked in `folders`.
    fn run(&mut self, folders: &mut Folders<'a>, driver: Option<&Driver>) {
        // This goes first, as the others are stricter with the program that it finds.
        entrypoint::check(self);
        user::check(self);
        files::check_lookalikes(self);
        files::check_damage(self);
        files::check_links(self);
        files::check_copies(self);
        linking::check(self);
        apple::check(self);
        if let Some(driver) = driver {
            host::mark_too_new(self, folders, driver);
        }
        folders.mark_unloadable(&self.unloadable);
        gpu::check(self, folders);
        driver::check_settings(self);
        floors::state(self);
    }

    /// Of two findings about one fault, it keeps the one that concerns the payload, or else the
    /// graver, or else the first.
    fn add(&mut self, finding: Finding) {
        let key = (
            finding.path.clone(),
            finding.message.clone(),
            finding.name.clone(),
        );
        let weight = |it: &Finding| {
            (
                self.concerns_payload(it),
                Reverse(it.severity),
                it.normal.is_none(),
            )
        };
        if let Some(known) = self.findings.get(&key)
            && weight(known) >= weight(&finding)
        {
            return;
        }
        self.findings.insert(key, finding);
    }

    /// Whether a file is certainly meant to be loaded, so that a doubt about it is a failure.
    fn must_load(&self, path: &str) -> bool {
        self.started.contains(&path) || self.system.options.built.contains(path)
    }

    /// Whether a file belongs to the payload, and not to the base image.
    fn is_payload(&self, path: &str) -> bool {
        match &self.system.options.payload {
            Some(payload) => payload.contains(path) || self.must_load(path),
            None => true,
        }
    }

    /// A fault in the base image concerns the payload too where the payload runs into it.
    fn concerns_payload(&self, finding: &Finding) -> bool {
        let path = finding.path.as_str();
        let is_about_whole_image = path.is_empty()
            || [ENTRYPOINT, DLOPEN, DRIVER, HOST, USER].contains(&finding.check.as_str());
        if is_about_whole_image || self.is_payload(path) {
            true
        } else if finding.chain.is_empty() {
            self.loaded_by_payload.contains(path)
        } else {
            finding.chain.iter().any(|file| self.is_payload(file))
        }
    }

    fn finish(mut self) -> Report {
        let mut all = Vec::new();
        for finding in std::mem::take(&mut self.findings).into_values() {
            let path = finding.path.as_str();
            let is_at_start = self.started.contains(&path) || self.loaded_at_start.contains(path);
            all.push(finding.graded(is_at_start));
        }
        all.sort_by_key(|finding| finding.severity);
        let (findings, base): (Vec<_>, Vec<_>) = all
            .into_iter()
            .partition(|finding| self.concerns_payload(finding));

        let mut checks = BTreeMap::new();
        for &name in ALWAYS_LISTED.iter().chain(&self.ran) {
            checks.insert(name.into(), self.status(name, &findings));
        }

        let is_binary = |facts: &Facts| facts.elf().is_some() || facts.macho().is_some();
        let files = self.system.tree.files();
        let options = self.system.options;
        let mut unmatched = options.accept.clone();
        unmatched.retain(|it| !it.is_for_other_target(&options.targets));
        let mut report = Report {
            checks,
            findings,
            base,
            unmatched,
            binaries: files.filter(|(_, facts)| is_binary(facts)).count(),
            glibc_floor: self.glibc_floor(),
            ..self.report
        };
        report.apply_acceptances();
        report.unmatched.retain(|it| !it.is_about_a_host());
        report
    }

    fn status(&self, check: &str, findings: &[Finding]) -> Status {
        let gravest = findings
            .iter()
            .filter(|finding| finding.check == check)
            .map(|finding| finding.severity)
            .min();
        match gravest {
            Some(Severity::Failure) => Status::Failed,
            Some(Severity::NotChecked) => Status::NotRun,
            _ if self.ran.contains(check) => Status::Passed,
            _ => Status::NotRun,
        }
    }

    /// The newest glibc that a file of the payload requires.
    fn glibc_floor(&self) -> Option<Floor> {
        let floors = self
            .system
            .binaries()
            .filter(|binary| binary.elf.machine == self.machine && self.is_payload(binary.path))
            .filter_map(|binary| Some((binary.path, binary.elf.glibc_floor()?)));
        Floor::highest(floors)
    }
}

/// The processor that most programs are for. Libraries only break a tie, as they are often shipped
/// for every processor at once.
fn commonest_machine(tree: &Tree<Facts>) -> Option<&str> {
    #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
    struct Votes {
        programs: usize,
        binaries: usize,
    }

    let mut votes: BTreeMap<&str, Votes> = BTreeMap::new();
    for (_, facts) in tree.files() {
        let (machines, is_program) = match facts.format() {
            Some(Format::Elf(elf)) => (std::slice::from_ref(&elf.machine), elf.is_program),
            Some(Format::MachO(macho)) => (macho.machines.as_slice(), macho.is_program),
            _ => continue,
        };
        for machine in machines {
            let votes = votes.entry(machine).or_default();
            votes.programs += usize::from(is_program);
            votes.binaries += 1;
        }
    }
    let (machine, _) = votes.into_iter().max_by_key(|(_, votes)| *votes)?;
    Some(machine)
}
