//! The files in which package managers record what they installed.

use dunnage_store::path;
use dunnage_store::text::without_byte_order_mark;
use serde::{Deserialize, Serialize};

use crate::facts::is_default;

/// A kind of such file. Each is known by its path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Database {
    /// dpkg's `status`, or one file of `status.d` in a distroless image.
    DpkgStatus,
    /// `info/NAME.list`
    DpkgList,
    /// `status.d/NAME.md5sums`, which a distroless image has in place of a list.
    DpkgSums,
    DpkgDiversions,
    Apk,
    /// `NAME-VERSION.dist-info/RECORD`
    WheelRecord,
    /// `installed-files.txt` in an `.egg-info` folder.
    EggFiles,
    /// `top_level.txt` in an `.egg-info` folder, which names modules and not files.
    EggModules,
    Conda,
}

/// What a database says of one package. Some say only who it is, and others only what it has.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Listing {
    #[serde(skip_serializing_if = "is_default")]
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub version: String,
    #[serde(skip_serializing_if = "is_default")]
    pub architecture: String,
    /// One path a line. A single string is much quicker to cache than thousands.
    #[serde(skip_serializing_if = "is_default")]
    pub files: String,
}

/// Whether the [`Facts`](crate::Facts) of the file at `path` matter to
/// [`Packages::of`](crate::Packages::of).
pub fn is_package_database(path: &str) -> bool {
    Database::at(path).is_some()
}

impl Database {
    pub fn at(file: &str) -> Option<Self> {
        let folder = path::parent(file);
        let name = path::file_name(file);
        let database = if folder.ends_with("/var/lib/dpkg") {
            match name {
                "status" => Self::DpkgStatus,
                "diversions" => Self::DpkgDiversions,
                _ => return None,
            }
        } else if folder.ends_with("/var/lib/dpkg/status.d") {
            match name.ends_with(".md5sums") {
                true => Self::DpkgSums,
                false => Self::DpkgStatus,
            }
        } else if folder.ends_with("/var/lib/dpkg/info") && name.ends_with(".list") {
            Self::DpkgList
        } else if file.ends_with("/lib/apk/db/installed") {
            Self::Apk
        } else if folder.ends_with(".dist-info") && name == "RECORD" {
            Self::WheelRecord
        } else if folder.ends_with(".egg-info") && name == "installed-files.txt" {
            Self::EggFiles
        } else if folder.ends_with(".egg-info") && name == "top_level.txt" {
            Self::EggModules
        } else if folder.ends_with("/conda-meta") && name.ends_with(".json") {
            Self::Conda
        } else {
            return None;
        };
        Some(database)
    }

    /// What cannot be understood is passed over, so its files are left without an owner.
    pub fn read(self, bytes: &[u8]) -> Vec<Listing> {
        let text = path::from_bytes(bytes);
        let text = without_byte_order_mark(&text);
        match self {
            Self::DpkgStatus => dpkg_status(text),
            Self::Apk => apk(text),
            Self::Conda => Vec::from_iter(conda(text)),
            Self::DpkgList | Self::DpkgDiversions | Self::EggFiles | Self::EggModules => {
                vec![Listing::of_files(text.lines())]
            }
            Self::DpkgSums => {
                let files = text.lines().filter_map(|line| line.split_once("  "));
                vec![Listing::of_files(files.map(|(_, file)| file))]
            }
            Self::WheelRecord => vec![Listing::of_files(text.lines().map(first_csv_field))],
        }
    }
}

impl Listing {
    fn of_files(files: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut listing = Self::default();
        for file in files {
            listing.files.extend([file.as_ref(), "\n"]);
        }
        listing
    }
}

/// The groups of lines between blank lines.
fn paragraphs(text: &str) -> Vec<Vec<&str>> {
    let lines: Vec<&str> = text.lines().collect();
    let groups = lines.split(|line| line.is_empty());
    groups.map(<[_]>::to_vec).collect()
}

/// The value of the first line that begins with `label`. It is empty if there is none.
fn field(paragraph: &[&str], label: &str) -> String {
    let value = paragraph.iter().find_map(|line| line.strip_prefix(label));
    value.unwrap_or_default().trim().into()
}

fn dpkg_status(text: &str) -> Vec<Listing> {
    let mut listings = Vec::new();
    for paragraph in paragraphs(text) {
        let name = field(&paragraph, "Package:");
        let status = field(&paragraph, "Status:");
        let is_removed = status.ends_with(" not-installed") || status.ends_with(" config-files");
        if !name.is_empty() && !is_removed {
            listings.push(Listing {
                name,
                version: field(&paragraph, "Version:"),
                architecture: field(&paragraph, "Architecture:"),
                files: String::new(),
            });
        }
    }
    listings
}

/// `P:` is the package and `V:` its version. `F:` is a folder, and each `R:` after it a file there.
fn apk(text: &str) -> Vec<Listing> {
    let mut listings = Vec::new();
    for paragraph in paragraphs(text) {
        let mut files = Vec::new();
        let mut folder = "";
        for line in &paragraph {
            match line.split_once(':') {
                Some(("F", name)) => folder = name,
                Some(("R", name)) => files.push(path::join(folder, name)),
                _ => {}
            }
        }

        let name = field(&paragraph, "P:");
        if !name.is_empty() {
            listings.push(Listing {
                name,
                version: field(&paragraph, "V:"),
                ..Listing::of_files(files)
            });
        }
    }
    listings
}

fn conda(text: &str) -> Option<Listing> {
    #[derive(Deserialize)]
    struct Record {
        name: String,
        version: String,
        build: Option<String>,
        #[serde(default)]
        files: Vec<String>,
    }

    let record: Record = serde_json::from_str(text).ok()?;
    // The builds of one version differ as much as CPU and CUDA do.
    let version = match record.build {
        Some(build) => format!("{}-{build}", record.version),
        None => record.version,
    };
    Some(Listing {
        name: record.name,
        version,
        ..Listing::of_files(record.files)
    })
}

/// A field with a comma or a quote is in quotes, and its own quotes are doubled.
fn first_csv_field(line: &str) -> String {
    match line.strip_prefix('"') {
        // The other two fields, a hash and a size, hold no quotes.
        Some(rest) => {
            let (quoted, _) = rest.rsplit_once('"').unwrap_or((rest, ""));
            quoted.replace("\"\"", "\"")
        }
        None => line.split(',').next().unwrap_or_default().into(),
    }
}
