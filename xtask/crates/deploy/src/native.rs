//! `deploy --dir` and `rollback --dir`.

use std::path::{Path, PathBuf};

use dunnage_assemble::evidence::Description;
use dunnage_assemble::{Install, InstallScope};
use dunnage_inspect::Host;
use dunnage_oci::Reference;
use dunnage_release::gate::criteria::require_a_command;
use dunnage_release::host::this_machine;
use dunnage_release::verbs::verify::{Admitted, admit};
use dunnage_release::{Machine, Trust, description};
use dunnage_store::{Result, disk};

use crate::folder::{Folder, VERSIONS};
use crate::{Deployed, host, release_name};

pub struct NativeInstall<'a> {
    folder: &'a Path,
    restart: Option<&'a str>,
    /// Takes the place of this machine's profile.
    pub host: Option<Host>,
}

pub enum NativeChange {
    /// A dry run.
    WouldUnpack { release: String, files: usize },
    /// The release that `current` now names.
    Installed(PathBuf),
}

impl<'a> NativeInstall<'a> {
    /// `restart` is a shell command that restarts the service, and fails if it is not well.
    pub fn new(folder: &'a Path, restart: Option<&'a str>) -> Result<Self> {
        if let Some(script) = restart {
            require_a_command("--restart", script)?;
        }
        Ok(Self {
            folder,
            restart,
            host: None,
        })
    }

    /// `root` is the folder of the image to install, in place of the recipe's `install_root`, and
    /// `omits` add to its `install_omits`.
    pub fn deploy(
        &self,
        machine: &Machine,
        image: &Reference,
        trust: &Trust,
        root: Option<&str>,
        omits: &[String],
        dry_run: bool,
    ) -> Result<Deployed<NativeChange>> {
        let profile = self.host.clone().unwrap_or_else(this_machine);
        let platform = host::platform_of(&profile)?;
        let image = admit(machine, image, platform.as_ref(), trust)?;
        // No container toolkit starts a native install.
        host::require_suitable(&image, &profile, &["NVIDIA_DISABLE_REQUIRE=1".into()])?;

        let built = trusted_description(&image, trust)?;
        let scope = InstallScope::of_image(built.as_ref(), root, omits)?;
        let install = Install::of(&image.opened, built.as_ref(), &scope, machine.store())?;
        let release = release_name(&image);
        // What a release lacks was settled when it was unpacked.
        if !self.folder.join(VERSIONS).join(&release).is_dir() {
            install.require_nothing_lost()?;
        }
        if dry_run {
            let files = install.tree.files().count();
            return Ok(Deployed::new(
                &image,
                NativeChange::WouldUnpack { release, files },
            ));
        }

        disk::make_folder(self.folder)?;
        let folder = Folder::take(self.folder, self.restart)?;
        folder.recover()?;
        let current = folder.deploy(
            &release,
            |empty| install.unpack(empty),
            |existing| install.verify(existing),
        )?;
        Ok(Deployed::new(&image, NativeChange::Installed(current)))
    }

    /// The release that is current again, or `None` if a switch that was cut short was settled
    /// instead. That may be all the going back that was wanted.
    pub fn roll_back(&self) -> Result<Option<PathBuf>> {
        let folder = Folder::take(self.folder, self.restart)?;
        if folder.recover()? {
            return Ok(None);
        }
        folder.roll_back().map(Some)
    }
}

/// It decides what is installed, so provenance that is not trusted gives way to the gate's copy.
fn trusted_description(image: &Admitted, trust: &Trust) -> Result<Option<Description>> {
    let provenance = description(&image.opened, trust)?;
    Ok(provenance.or_else(|| image.gated.gate.description().cloned()))
}
