//! Conda packages: their addresses, and unpacking them into a prefix.

use std::fs;
use std::path::Path;

use dunnage_store::{Context, Result, disk, path, progress};
use rattler_conda_types::package::{FileMode, PackageFile, PathsJson};
use rattler_conda_types::{Channel, ChannelConfig};

use crate::BuildContext;
use crate::Package;
use crate::extract;
use dunnage_recipe::pins::Pin;

pub fn fetch(pin: &Pin, context: BuildContext) -> Result<()> {
    let channel = match context.conda_mirror {
        Some(mirror) => format!("{}/{}", mirror.trim_end_matches('/'), pin.channel),
        None => Channel::from_name(
            &pin.channel,
            &ChannelConfig::default_with_root_dir("/".into()),
        )
        .base_url
        .to_string(),
    };
    context.fetch(
        &format!(
            "{}/{}/{}",
            channel.trim_end_matches('/'),
            pin.subdir,
            pin.file
        ),
        pin.content,
        &pin.file,
    )
}

pub fn package(pin: &Pin) -> Package {
    let Pin {
        name,
        version,
        build,
        channel,
        subdir,
        ..
    } = pin;
    let purl =
        format!("pkg:conda/{name}@{version}?build={build}&channel={channel}&subdir={subdir}");
    Package {
        sha256: Some(pin.content.digest),
        ..Package::new(name, version, purl)
    }
}

/// Unpacks the package over `prefix`. Its metadata is left in `prefix/info`, in place of the last package's.
pub fn unpack(pin: &Pin, context: BuildContext, prefix: &Path) -> Result<()> {
    fetch(pin, context)?;
    disk::remove_folder(&prefix.join("info"))?;
    // Rust's manual alone is 50,000 files.
    extract::from_store(context.store(), pin.content, prefix, &|name| {
        !name.starts_with("share/doc")
    })
    .map_err(|error| error.within(&pin.file))
}

/// Makes a toolchain in the empty `prefix`. Scripts learn where they are; programs find their files by `$ORIGIN`.
pub fn install_all(pins: &[Pin], context: BuildContext, prefix: &Path) -> Result<()> {
    for pin in pins {
        let _spinner = progress::waiting(&format!("unpacking {}", pin.file));
        unpack(pin, context, prefix)?;
        for file in paths_in(prefix)?.paths {
            let Some(placeholder) = file
                .prefix_placeholder
                .filter(|found| found.file_mode == FileMode::Text)
            else {
                continue;
            };
            let at = prefix.join(&path::normalize(&file.relative_path.to_string_lossy())?[1..]);
            if let Ok(text) = fs::read_to_string(&at) {
                let mode = fs::metadata(&at).or_failed(at.display())?.permissions();
                disk::replace(
                    &at,
                    text.replace(&placeholder.placeholder, &prefix.to_string_lossy())
                        .as_bytes(),
                )?;
                fs::set_permissions(&at, mode).or_failed(at.display())?;
            }
        }
    }
    Ok(())
}

/// The package that was last unpacked over `prefix`, with its licence and its paths.
pub fn describe(pin: &Pin, prefix: &Path) -> Result<Package> {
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
