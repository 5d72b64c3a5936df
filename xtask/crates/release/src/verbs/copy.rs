//! Sending an image somewhere, always with its history.

use dunnage_assemble::expand;
use dunnage_inspect::Target;
use dunnage_oci::place::Layout;
use dunnage_oci::{ImageName, Opened, Reference, Sink};
use dunnage_store::{Digest, Result};

use crate::{History, Machine, Trust, Verdict, verdict};

pub struct Copied {
    pub digest: Digest,
    pub written: Reference,
    /// It is the same at the destination, since all that it rests on went along.
    pub verdict: Verdict,
}

/// An image that failed its gate is copied too, and its failure with it.
pub fn copy(machine: &Machine, from: &Reference, to: &Reference) -> Result<Copied> {
    let opened = machine.places.open(from)?;
    let history = History::gather(&opened, machine.local(), &Trust::Anyone)?;
    let verdict = verdict(&history)?;

    let named = match from {
        Reference::Layout(folder, None) => {
            let only_tag = Layout::in_folder(folder)?.only_tag().map(str::to_owned);
            Reference::Layout(folder.clone(), only_tag)
        }
        other => other.clone(),
    };
    let written = to.named_after(&named)?;
    let carried = history.carried(machine.local())?;
    machine.places.send(&carried, &written)?;
    Ok(Copied {
        digest: opened.image.digest(),
        written,
        verdict,
    })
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
            destinations.push(destination.named_after(&in_store)?);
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

        let mut names = vec![self.name.to_string()];
        if !destinations.is_empty() {
            let carried = History::gather(opened, local, &Trust::Anyone)?.carried(local)?;
            for destination in destinations {
                machine.places.send(&carried, destination)?;
                names.push(destination.to_string());
            }
        }
        Ok(names)
    }
}
