//! Conda packages: their addresses, and unpacking them into a prefix.

use std::path::Path;

use dunnage_recipe::pins::Pin;
use dunnage_store::{FixedFolder, Result, disk, progress};
use rattler_conda_types::{Channel, ChannelConfig};

use crate::conda_install::{Installer, fill_text};
use crate::{BuildContext, Package, extract};

pub(crate) fn fetch(pin: &Pin, context: BuildContext) -> Result<()> {
    let channel = channel_url(&pin.channel, context.conda_mirror);
    let channel = channel.trim_end_matches('/');
    let url = format!("{channel}/{}/{}", pin.subdir, pin.file);
    context.fetch(&url, pin.content, &pin.file)
}

fn channel_url(channel: &str, mirror: Option<&str>) -> String {
    if let Some(mirror) = mirror {
        return format!("{}/{channel}", mirror.trim_end_matches('/'));
    }
    let config = ChannelConfig::default_with_root_dir("/".into());
    Channel::from_name(channel, &config).base_url.to_string()
}

/// What an SBOM can say of a package from its pin alone.
pub fn package(pin: &Pin) -> Package {
    let purl = format!(
        "pkg:conda/{}@{}?build={}&channel={}&subdir={}",
        pin.name, pin.version, pin.build, pin.channel, pin.subdir
    );
    Package {
        sha256: Some(pin.content.digest),
        ..Package::new(&pin.name, &pin.version, purl)
    }
}

/// Unpacks the package over `prefix`. Its metadata replaces the last package's in `prefix/info`.
pub(crate) fn unpack(pin: &Pin, context: BuildContext, prefix: &Path) -> Result<()> {
    fetch(pin, context)?;
    disk::remove_folder(&prefix.join("info"))?;

    // Rust's manual alone is 50,000 files.
    let is_wanted = |name: &Path| !name.starts_with("share/doc");
    extract::from_store(context.store(), pin.content, prefix, &is_wanted)
        .map_err(|error| error.within(&pin.file))
}

/// The package in a folder of its own, for every toolchain that has it to link to.
pub(crate) fn unpacked(pin: &Pin, context: BuildContext) -> Result<FixedFolder> {
    let name = format!("package-{}", pin.content.digest.short());
    let fill = |folder: &Path| unpack(pin, context, folder);
    context.store().fixed_folder(&name, fill)
}

/// Makes a toolchain in the empty `prefix`.
pub(crate) fn install_all(pins: &[Pin], context: BuildContext, prefix: &Path) -> Result<()> {
    let installer = Installer::new(context, prefix, pins)?;
    for pin in pins {
        let _spinner = progress::waiting(&format!("unpacking {}", pin.file));
        fill_text(&installer.link(pin)?.placeholders, prefix)?;
    }
    Ok(())
}
