//! Sending an image somewhere, always with its history.

use std::path::Path;

use dunnage_assemble::expand;
use dunnage_inspect::Target;
use dunnage_oci::place::Layout;
use dunnage_oci::{ImageName, Opened, Reference, Sink};
use dunnage_store::{Digest, Result, bad_input, disk, progress};

use crate::{Failure, History, Machine, Trust, Verdict, verdict};

pub struct Copied {
    pub digest: Digest,
    pub written: Reference,
    /// From all that is known at the source, at the destination and in the store.
    pub verdict: Verdict,
}

/// An image that failed its gate is copied too, and its failure with it.
pub fn copy(machine: &Machine, from: &Reference, to: &Reference) -> Result<Copied> {
    let written = destination(machine, from, to)?;
    let opened = machine.places.open(from)?;
    let destinations = std::slice::from_ref(&written);
    let history = machine.history(&opened, None, destinations, &Trust::Anyone)?;
    let verdict = verdict(&history)?;
    send(machine, &opened, destinations)?;
    Ok(Copied {
        digest: opened.image.digest(),
        written,
        verdict,
    })
}

/// `to`, with the tag of `from` if it has none. One that is sure to fail is refused.
pub(super) fn destination(
    machine: &Machine,
    from: &Reference,
    to: &Reference,
) -> Result<Reference> {
    require_source_survives(from, to)?;
    machine.places.check_destination(to)?;
    match from {
        Reference::Layout(folder, None) => {
            let layout = Layout::in_folder(folder).map_err(|error| error.within(from))?;
            let only_tag = layout.only_tag().map(str::to_owned);
            to.named_after(&Reference::Layout(folder.clone(), only_tag))
        }
        other => to.named_after(other),
    }
}

/// An archive is replaced whole, so all else in it would be lost. A layout only gains.
pub(super) fn require_source_survives(from: &Reference, to: &Reference) -> Result<()> {
    if let (Some(source), Some(destination)) = (archive_of(from), archive_of(to)) {
        disk::Output::at(destination)?.must_not_be(source)?;
    }
    Ok(())
}

fn require_own_archive(destination: &Reference, others: &[Reference]) -> Result<()> {
    let Some(file) = archive_of(destination) else {
        return Ok(());
    };
    let mut other_files = others.iter().filter_map(archive_of);
    if other_files.any(|other| other == file || disk::is_same_file(other, file)) {
        let error = bad_input!("two destinations are the one file {}", file.display());
        return Err(error.hint("name it once: an archive serves as both kinds"));
    }
    Ok(())
}

fn archive_of(reference: &Reference) -> Option<&Path> {
    match reference {
        Reference::OciArchive(file, _) | Reference::DockerArchive(file, _) => Some(file),
        _ => None,
    }
}

/// Returns the history that went along.
pub(super) fn send(
    machine: &Machine,
    opened: &Opened,
    destinations: &[Reference],
) -> Result<History> {
    let history = machine.history(opened, None, &[], &Trust::Anyone)?;
    let carried = history.carried(machine.local())?;
    let gates = history.gates_if_one_failed()?;
    for destination in destinations {
        // An envelope is found only from the swap, and its base may be at the destination too.
        for gate in &gates {
            machine.places.attach(gate, destination)?;
        }
        machine.places.send(&carried, destination)?;
    }
    Ok(history)
}

/// What an image that is being made will be called.
pub struct Naming<'a> {
    pub name: ImageName,
    pub version: &'a str,
    pub targets: &'a [Target],
}

impl Naming<'_> {
    /// Fills in the placeholders of `--to` and `--out`.
    pub fn expand(&self, text: &str) -> String {
        let text = text
            .replace("{name}", self.name.repository().unwrap_or_default())
            .replace("{tag}", self.name.tag_or_default());
        expand(&text, self.version, self.targets)
    }

    /// Called before the work, so that a misspelt destination costs no build.
    pub(super) fn destinations(&self, machine: &Machine, to: &[String]) -> Result<Vec<Reference>> {
        let in_store = Reference::Local(self.name.clone());
        let mut destinations = Vec::new();
        for text in to {
            let destination: Reference = self.expand(text).parse()?;
            if let Reference::Layout(folder, _) = &destination {
                machine.store().make_spares_for(folder);
            }
            let destination = destination.named_after(&in_store)?;
            machine.places.check_destination(&destination)?;
            require_own_archive(&destination, &destinations)?;
            destinations.push(destination);
        }
        Ok(destinations)
    }

    /// Tags an image that has passed its checks, sends it, and returns every name that it now has.
    pub(super) fn publish(
        &self,
        machine: &Machine,
        opened: &Opened,
        destinations: &[Reference],
    ) -> Result<Vec<String>> {
        let local = machine.local();
        local.put_manifest(opened.image.manifest(), Some(&self.name.tagged()?))?;

        if !destinations.is_empty() {
            let history = send(machine, opened, destinations)?;
            if let Some(Failure(error)) = history.standing_failures().next() {
                progress::note(format!("warning: {error}; that failure went with it"));
            }
        }
        let mut names = vec![self.name.to_string()];
        names.extend(destinations.iter().map(Reference::to_string));
        Ok(names)
    }
}
