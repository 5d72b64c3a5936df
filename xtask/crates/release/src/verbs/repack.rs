//! `repack`.

use std::sync::Arc;

use dunnage_assemble::{self as assemble, Repacked};
use dunnage_inspect::CheckOptions;
use dunnage_oci::layer::Compression;
use dunnage_oci::{Image, Named, Opened, OpenedIndex, Reference};
use dunnage_store::{Digest, Result};

use super::build::Checked;
use super::{copy, examine};
use crate::Machine;

pub struct Repack<'a> {
    pub from: &'a Reference,
    pub to: &'a Reference,
    pub keep_base: Option<&'a Reference>,
    pub keep_times: &'a [String],
    pub declared: &'a CheckOptions,
    pub compression: Compression,
}

pub struct Written {
    /// Of the image, or of the index if there are several.
    pub digest: Digest,
    /// Each original, with what became of it.
    pub images: Vec<(Image, Repacked)>,
    pub to: Reference,
}

impl Repack<'_> {
    pub fn run(&self, machine: &Machine) -> Result<Checked<Written>> {
        let to = copy::destination(machine, self.from, self.to)?;
        if let Reference::Layout(folder, _) = &to {
            machine.store().make_spares_for(folder);
        }
        let mut images = Vec::new();
        for original in self.originals(machine)? {
            match self.repack(machine, &original)? {
                Ok(repacked) => images.push((original.image, repacked)),
                Err(report) => return Ok(Err(report)),
            }
        }

        let destinations = std::slice::from_ref(&to);
        let digest = if let [(_, only)] = &images[..] {
            copy::send(machine, &only.opened, destinations)?;
            only.opened.image.digest()
        } else {
            let all = images.iter().map(|(_, it)| it.opened.clone()).collect();
            let index = OpenedIndex::of(all, Arc::new(machine.local().clone()))?;
            copy::send_index(machine, &index, destinations)?;
            index.digest()
        };
        Ok(Ok(Written { digest, images, to }))
    }

    fn originals(&self, machine: &Machine) -> Result<Vec<Opened>> {
        match copy::open_for_destination(machine, self.from, self.to)? {
            Named::Image(only) => Ok(vec![only]),
            Named::Index(index) => index.require_sound().map(|()| index.images),
        }
    }

    fn repack(&self, machine: &Machine, original: &Opened) -> Result<Checked<Repacked>> {
        let platform = Some(original.image.platform());
        let open_base = |base| machine.places.open_for(base, platform);
        let base = self.keep_base.map(open_base).transpose()?;

        let check = examine::options_for(original, self.declared)?;
        let repack = assemble::Repack {
            original,
            base: base.as_ref().map(|base| &base.image),
            check: &check,
            keep_times: self.keep_times,
            compression: self.compression,
        };
        let local = machine.local();
        local.store().despite_damage(|| repack.run(local))
    }
}
