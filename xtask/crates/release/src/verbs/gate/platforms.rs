//! Which images of an index are gated. Each gets a gate of its own, from tests of its own.

use dunnage_oci::{Named, Opened, OpenedIndex, Platform};
use dunnage_store::{Result, bad_input, progress};

use super::{Checked, Gating, Recording, require_replaceable};
use crate::gate::criteria;
use crate::{IndexVerdict, Machine};

pub struct Gates {
    /// An error on one platform does not stop the next, or hide a failure on the one before.
    pub each: Vec<(Platform, Result<Checked<Recording>>)>,
    /// How the whole now stands, if an index of several images was named.
    pub index: Option<IndexVerdict>,
}

impl Gating<'_> {
    /// Of an index, it gates the images for `platforms`. The default is this machine's, since that
    /// is where the tests run.
    pub fn run(&self, machine: &Machine, platforms: &[Platform]) -> Result<Gates> {
        if let Some(script) = self.tests.exec {
            criteria::require_a_command("--exec", script)?;
        }
        match machine.places.open_all(self.image)? {
            Named::Image(opened) => self.gate_only(machine, &opened, platforms),
            Named::Index(index) if index.wraps_one_image() => {
                let gates = self.gate_only(machine, &index.images[0], platforms)?;
                self.sign_if_fit(machine, &index)?;
                Ok(gates)
            }
            Named::Index(index) => self.gate_index(machine, &index, platforms),
        }
    }

    fn gate_only(&self, machine: &Machine, opened: &Opened, wanted: &[Platform]) -> Result<Gates> {
        for platform in wanted {
            opened.require_platform(platform)?;
        }
        self.require_own_record_files(&[opened])?;
        let gated = self.gate_one(machine, opened, self.image)?;
        Ok(Gates {
            each: vec![(opened.image.platform().clone(), Ok(gated))],
            index: None,
        })
    }

    fn gate_index(
        &self,
        machine: &Machine,
        index: &OpenedIndex,
        platforms: &[Platform],
    ) -> Result<Gates> {
        if !self.tests.runs.is_empty() && platforms.len() != 1 {
            let error = bad_input!("a run does not say which image of the index it tested");
            return Err(error.hint("name that one with --platform"));
        }
        let images = chosen(index, platforms).map_err(|error| error.within(self.image))?;
        self.require_own_record_files(&images)?;

        let mut each = Vec::new();
        for opened in images {
            let platform = opened.image.platform();
            progress::note(format!("gating the image for {platform}"));
            let exact = self.image.at_digest(opened.image.digest());
            let gated = self.gate_one(machine, opened, &exact);
            let gated = gated.map_err(|error| error.within(platform));
            each.push((platform.clone(), gated));
        }
        Ok(Gates {
            each,
            index: Some(self.sign_if_fit(machine, index)?),
        })
    }

    /// As with an image, the key vouches for an index once that is fit.
    fn sign_if_fit(&self, machine: &Machine, index: &OpenedIndex) -> Result<IndexVerdict> {
        let verdict = IndexVerdict::of(machine, index, &[], &self.keys.trust)?;
        if verdict.is_fit() {
            let subject = index.document.descriptor();
            for signature in self.keys.sign(machine.local(), subject)? {
                machine.places.attach(&signature, self.image)?;
            }
        }
        Ok(verdict)
    }

    fn require_own_record_files(&self, images: &[&Opened]) -> Result<()> {
        let mut files = Vec::new();
        for Opened { image, .. } in images {
            let Some(file) = self.record_file(image.platform()) else {
                continue;
            };
            if files.contains(&file) {
                let error = bad_input!("each platform's record would go to {}", file.display());
                return Err(error.hint("put {platform} in that name"));
            }
            require_replaceable(&file)?;
            files.push(file);
        }
        Ok(())
    }
}

fn chosen<'a>(index: &'a OpenedIndex, platforms: &[Platform]) -> Result<Vec<&'a Opened>> {
    if platforms.is_empty() {
        return Ok(vec![index.image_for(Some(&Platform::host()))?]);
    }
    let mut images = Vec::new();
    for platform in platforms {
        images.push(index.image_for(Some(platform))?);
    }
    images.dedup_by_key(|opened| opened.image.digest());
    Ok(images)
}
