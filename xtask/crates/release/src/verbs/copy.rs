//! Sending an image or an index somewhere, always with its history.

use std::path::Path;
use std::sync::Arc;

use dunnage_assemble::expand;
use dunnage_inspect::Target;
use dunnage_oci::place::Layout;
use dunnage_oci::{Image, ImageName, Named, Opened, OpenedIndex, Reference, Sink};
use dunnage_store::{Digest, Result, bad_input, disk, progress};

use super::moving_tags::require_no_silent_loss;
use crate::evidence::with_stored;
use crate::{Failure, IndexVerdict, Keys, Machine, Trust, Verdict, verdict};

pub struct Copied {
    pub digest: Digest,
    pub written: Reference,
    /// From all that is known at the source, at the destination and in the store.
    pub verdict: CopyVerdict,
}

pub enum CopyVerdict {
    OfImage(Verdict),
    OfIndex(IndexVerdict),
}

/// An image that failed its gate is copied too, and its failure with it.
pub fn copy(machine: &Machine, from: &Reference, to: &Reference) -> Result<Copied> {
    let written = destination(machine, from, to)?;
    let found = open_for_destination(machine, from, to)?;
    let destinations = std::slice::from_ref(&written);
    let (digest, verdict) = match &found {
        Named::Image(opened) => {
            let history = machine.history(opened, None, destinations, &Trust::Anyone)?;
            let verdict = verdict(&history)?;
            send(machine, opened, destinations)?;
            (opened.image.digest(), CopyVerdict::OfImage(verdict))
        }
        Named::Index(index) => {
            index.require_whole().map_err(|error| error.within(from))?;
            let verdict = IndexVerdict::of(machine, index, destinations, &Trust::Anyone)?;
            send_index(machine, index, destinations)?;
            (index.digest(), CopyVerdict::OfIndex(verdict))
        }
    };
    Ok(Copied {
        digest,
        written,
        verdict,
    })
}

/// All of an index, unless `--platform` or an engine at `to` takes one of its images.
pub(super) fn open_for_destination(
    machine: &Machine,
    from: &Reference,
    to: &Reference,
) -> Result<Named> {
    Ok(match (machine.places.open_chosen_or_all(from)?, to) {
        (Named::Index(index), Reference::Daemon(_)) => {
            Named::Image(machine.places.image_for_engine(&index)?.clone())
        }
        (found, _) => found,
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

/// An image that is ready to be sent.
struct Packed {
    /// From a source that lists all of its history.
    carried: Opened,
    failure: Option<Failure>,
}

/// Also puts its failed gates at the `destinations`, ahead of anything that could be taken for fit.
fn pack(machine: &Machine, opened: &Opened, destinations: &[Reference]) -> Result<Packed> {
    let history = machine.history(opened, None, &[], &Trust::Anyone)?;
    let carried = history.carried(machine.local())?;
    // An envelope is found only from the swap, and its base may be at the destination too.
    for gate in history.gates_if_one_failed()? {
        for destination in destinations {
            machine.places.attach(&gate, destination)?;
        }
    }
    let failure = history.standing_failures().next();
    Ok(Packed { carried, failure })
}

/// Returns a failure that went along.
pub(super) fn send(
    machine: &Machine,
    opened: &Opened,
    destinations: &[Reference],
) -> Result<Option<Failure>> {
    for destination in destinations {
        require_no_silent_loss(machine, destination, &[&opened.image])?;
    }
    let packed = pack(machine, opened, destinations)?;
    for destination in destinations {
        machine.places.send(&packed.carried, destination)?;
    }
    Ok(packed.failure)
}

/// Returns the failures that went along.
pub(super) fn send_index(
    machine: &Machine,
    index: &OpenedIndex,
    destinations: &[Reference],
) -> Result<Vec<Failure>> {
    for destination in destinations {
        require_no_silent_loss(machine, destination, &images_of(index))?;
    }
    let mut carried = index.clone();
    carried.source = with_stored(&index.source, machine.local());
    let mut failures = Vec::new();
    for image in &mut carried.images {
        let packed = pack(machine, image, destinations)?;
        *image = packed.carried;
        failures.extend(packed.failure);
    }
    for destination in destinations {
        machine.places.send_index(&carried, destination)?;
    }
    Ok(failures)
}

fn images_of(index: &OpenedIndex) -> Vec<&Image> {
    index.images.iter().map(|opened| &opened.image).collect()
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
        let mut destinations = Vec::new();
        for text in to {
            let destination: Reference = self.expand(text).parse()?;
            if let Reference::Layout(folder, _) = &destination {
                machine.store().make_spares_for(folder);
            }
            let destination = destination.named_after(&self.in_store())?;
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
        require_no_silent_loss(machine, &self.in_store(), &[&opened.image])?;
        local.put_manifest(opened.image.manifest(), Some(&self.name.tagged()?))?;

        if !destinations.is_empty() {
            warn_of(send(machine, opened, destinations)?);
        }
        Ok(self.all_names(destinations))
    }

    /// [`Naming::publish`] for the index of several images in the store. Also returns its digest.
    pub(super) fn publish_index(
        &self,
        machine: &Machine,
        images: Vec<Opened>,
        keys: &Keys,
        destinations: &[Reference],
    ) -> Result<(Digest, Vec<String>)> {
        let local = machine.local();
        let index = OpenedIndex::of(images, Arc::new(local.clone()))?;
        keys.sign(local, index.document.descriptor())?;
        require_no_silent_loss(machine, &self.in_store(), &images_of(&index))?;
        local.put_index(&index.document, Some(&self.name.tagged()?))?;

        if !destinations.is_empty() {
            warn_of(send_index(machine, &index, destinations)?);
        }
        Ok((index.digest(), self.all_names(destinations)))
    }

    fn in_store(&self) -> Reference {
        Reference::Local(self.name.clone())
    }

    fn all_names(&self, destinations: &[Reference]) -> Vec<String> {
        let mut names = vec![self.name.to_string()];
        names.extend(destinations.iter().map(Reference::to_string));
        names
    }
}

fn warn_of(failures: impl IntoIterator<Item = Failure>) {
    for Failure(error) in failures {
        progress::note(format!("warning: {error}; that failure went with it"));
    }
}
