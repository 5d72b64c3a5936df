//! Conda packages: their addresses, and unpacking them into a prefix.

use std::fs;
use std::path::Path;

use dunnage_store::{Content, Context, Digest, Result, bad_input, disk, path, progress};
use rattler_conda_types::package::{FileMode, PackageFile, PathsJson};
use rattler_conda_types::{Channel, ChannelConfig};

use super::PinnedPackage;
use crate::evidence::Package;
use crate::{Site, extract};

#[derive(Clone, Debug)]
pub(crate) struct Pin {
    pub file: String,
    pub name: String,
    version: String,
    build: String,
    channel: String,
    subdir: String,
    pub content: Content,
}

impl Pin {
    pub(super) fn new(file: &str, pinned: &PinnedPackage) -> Result<Self> {
        let stem = file
            .strip_suffix(".conda")
            .or_else(|| file.strip_suffix(".tar.bz2"))
            .filter(|stem| !stem.contains('/'));
        let [build, version, name] = stem
            .unwrap_or_default()
            .rsplitn(3, '-')
            .map(str::to_owned)
            .collect::<Vec<_>>()
            .try_into()
            .map_err(|_| bad_input!("`{file}` is not the file name of a conda package"))?;
        let content = Content {
            size: pinned.size,
            digest: Digest::from_hex(&pinned.sha256).map_err(|error| error.within(file))?,
        };
        let (channel, subdir) = (pinned.channel.clone(), pinned.subdir.clone());
        Ok(Self {
            file: file.into(),
            name,
            version,
            build,
            channel,
            subdir,
            content,
        })
    }

    pub(crate) fn fetch(&self, site: Site) -> Result<()> {
        let channel = match site.conda_mirror {
            Some(mirror) => format!("{}/{}", mirror.trim_end_matches('/'), self.channel),
            None => Channel::from_name(
                &self.channel,
                &ChannelConfig::default_with_root_dir("/".into()),
            )
            .base_url
            .to_string(),
        };
        site.fetch(
            &format!(
                "{}/{}/{}",
                channel.trim_end_matches('/'),
                self.subdir,
                self.file
            ),
            self.content,
            &self.file,
        )
    }

    pub(crate) fn package(&self) -> Package {
        let Self {
            name,
            version,
            build,
            channel,
            subdir,
            ..
        } = self;
        let purl =
            format!("pkg:conda/{name}@{version}?build={build}&channel={channel}&subdir={subdir}");
        Package {
            sha256: Some(self.content.digest),
            ..Package::new(name, version, purl)
        }
    }

    /// Unpacks the package over `prefix`. Its metadata is left in `prefix/info`, in place of the last package's.
    pub(crate) fn unpack(&self, site: Site, prefix: &Path) -> Result<()> {
        self.fetch(site)?;
        disk::remove_folder(&prefix.join("info"))?;
        // Rust's manual alone is 50,000 files.
        extract::from_store(site.store(), self.content, prefix, &|name| {
            !name.starts_with("share/doc")
        })
        .map_err(|error| error.within(&self.file))
    }

    /// Makes a toolchain in the empty `prefix`. Scripts learn where they are; programs find their files by `$ORIGIN`.
    pub(crate) fn install_all(pins: &[Self], site: Site, prefix: &Path) -> Result<()> {
        for pin in pins {
            let _spinner = progress::waiting(&format!("unpacking {}", pin.file));
            pin.unpack(site, prefix)?;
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
    pub(crate) fn describe(&self, prefix: &Path) -> Result<Package> {
        let index = fs::read(prefix.join("info/index.json")).or_bad_input(&self.file)?;
        let index: serde_json::Value = serde_json::from_slice(&index).or_bad_input(&self.file)?;
        let paths = paths_in(prefix)?
            .paths
            .into_iter()
            .map(|file| format!("/{}", file.relative_path.display()))
            .collect();
        Ok(Package {
            license: index["license"].as_str().map(str::to_owned),
            paths,
            ..self.package()
        })
    }
}

fn paths_in(prefix: &Path) -> Result<PathsJson> {
    PathsJson::from_package_directory(prefix).or_bad_input("info/paths.json")
}
