//! Conda packages: their addresses, and unpacking them into a prefix.

use std::fs;
use std::path::Path;

use dunnage_recipe::pins::Pin;
use dunnage_store::{Context, Result, disk, path, progress};
use rattler_conda_types::package::{FileMode, PackageFile, PathsJson};
use rattler_conda_types::{Channel, ChannelConfig};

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

/// Makes a toolchain in the empty `prefix`.
pub(crate) fn install_all(pins: &[Pin], context: BuildContext, prefix: &Path) -> Result<()> {
    for pin in pins {
        let _spinner = progress::waiting(&format!("unpacking {}", pin.file));
        unpack(pin, context, prefix)?;
        fill_placeholders(prefix)?;
    }
    Ok(())
}

/// Writes `prefix` into the text files of the package that was last unpacked. Its programs need no
/// such edit, as they find their files by `$ORIGIN`.
fn fill_placeholders(prefix: &Path) -> Result<()> {
    for file in paths_in(prefix)?.paths {
        let Some(found) = file.prefix_placeholder else {
            continue;
        };
        if found.file_mode != FileMode::Text {
            continue;
        }
        let name = path::normalize(&file.relative_path.to_string_lossy())?;
        let at = disk::host_path(prefix, &name);
        let Ok(text) = fs::read_to_string(&at) else {
            continue;
        };

        let mode = fs::metadata(&at).or_failed(at.display())?.permissions();
        let text = text.replace(&found.placeholder, &prefix.to_string_lossy());
        disk::replace(&at, text.as_bytes())?;
        fs::set_permissions(&at, mode).or_failed(at.display())?;
    }
    Ok(())
}

/// The package that was last unpacked over `prefix`, with its licence and its paths.
pub(crate) fn describe(pin: &Pin, prefix: &Path) -> Result<Package> {
    let index = fs::read(prefix.join("info/index.json")).or_bad_input(&pin.file)?;
    let index: serde_json::Value = serde_json::from_slice(&index).or_bad_input(&pin.file)?;
    let paths = paths_in(prefix)?
        .paths
        .into_iter()
        .map(|file| format!("/{}", file.relative_path.display()))
        .collect();
    Ok(Package {
        license: index["license"].as_str().map(str::to_owned),
        paths,
        ..package(pin)
    })
}

fn paths_in(prefix: &Path) -> Result<PathsJson> {
    PathsJson::from_package_directory(prefix).or_bad_input("info/paths.json")
}
