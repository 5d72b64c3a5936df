//! `repack`.

use dunnage_assemble::{self as assemble, Repacked, with_declared};
use dunnage_inspect::CheckOptions;
use dunnage_oci::layer::Compression;
use dunnage_oci::{Image, Reference};
use dunnage_store::Result;

use super::build::Checked;
use super::copy;
use crate::{Machine, Trust, description};

pub struct Repack<'a> {
    pub from: &'a Reference,
    pub to: &'a Reference,
    pub keep_base: Option<&'a Reference>,
    pub declared: &'a CheckOptions,
    pub compression: Compression,
}

pub struct Written {
    pub original: Image,
    pub repacked: Repacked,
    pub to: Reference,
}

impl Repack<'_> {
    pub fn run(&self, machine: &Machine) -> Result<Checked<Written>> {
        let to = copy::destination(machine, self.from, self.to)?;
        if let Reference::Layout(folder, _) = &to {
            machine.store().make_spares_for(folder);
        }
        let original = machine.places.open(self.from)?;
        let platform = Some(original.image.platform());
        let base = self
            .keep_base
            .map(|it| machine.places.open_for(it, platform));
        let base = base.transpose()?;

        let built = description(&original, &Trust::Anyone)?;
        let mut check = with_declared(&built.unwrap_or_default().check, self.declared);
        check.targets = self.declared.targets.clone();
        let repack = assemble::Repack {
            original: &original,
            base: base.as_ref().map(|base| &base.image),
            check: &check,
            compression: self.compression,
        };

        let repacked = match machine
            .store()
            .despite_damage(|| repack.run(machine.local()))?
        {
            Ok(repacked) => repacked,
            Err(report) => return Ok(Err(report)),
        };
        copy::send(machine, &repacked.opened, std::slice::from_ref(&to))?;
        Ok(Ok(Written {
            original: original.image,
            repacked,
            to,
        }))
    }
}
