//! What container engines refuse in layers that can be read.
//!
//! Docker's classic store and Podman record each tar with tar-split, and unpack each layer into an
//! empty folder of its own. containerd takes some of what they refuse.

use std::collections::{HashMap, HashSet};

use dunnage_store::{Entry, Kind, path};

use super::Change;
use crate::{Image, media};

const MAX_LAYERS: usize = 127;
const MAX_LAYERS_IN_CLASSIC_STORE: usize = 125;

// Linux's limits, without the NUL at the end.
const MAX_NAME: usize = 255;
const MAX_PATH: usize = 4095;

/// A rootless engine maps this many users and groups unless it is set up for more.
const MAPPED_IDS: u64 = 65_536;

const XATTR_NAMESPACES: [&str; 4] = ["user.", "security.", "system.", "trusted."];

/// How the media types of layers begin.
const LAYER_TYPES: [&str; 2] = [
    "application/vnd.oci.image.layer.",
    "application/vnd.docker.image.rootfs.",
];

pub struct Refusal {
    /// The entry that it is about. It is empty for the image as a whole.
    pub path: String,
    /// The rest of a sentence that begins with the path.
    pub message: String,
    pub by_every_engine: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Twice,
    LongName,
    BadLinkTarget,
    InsideFile,
    LinkToLowerLayer,
    HighOwner,
    ForeignAttribute,
}

impl Fault {
    fn stops_every_engine(self) -> bool {
        matches!(self, Self::LongName | Self::BadLinkTarget)
    }

    fn describe(self, layer: &str) -> String {
        let (what, who) = match self {
            Self::Twice => (
                "is listed twice",
                "Podman and Docker's classic store refuse",
            ),
            Self::LongName => ("has too long a name", "Linux refuses"),
            Self::BadLinkTarget => (
                "is a link with an empty or overlong target",
                "Linux refuses",
            ),
            Self::InsideFile => ("lies inside a file", "Docker and Podman refuse"),
            Self::LinkToLowerLayer => (
                "is a hard link to a file that is not",
                "Podman and Docker's classic store refuse",
            ),
            Self::HighOwner => ("has an owner above 65535", "rootless engines refuse"),
            Self::ForeignAttribute => (
                "has an extended attribute of another system",
                "some engines refuse",
            ),
        };
        format!("{what} in layer {layer}, which {who}")
    }
}

/// `layers` holds the changes of each layer of `image`. Each kind of fault is given once a layer.
pub fn refusals<F>(image: &Image, layers: &[Vec<(String, Change<F>)>]) -> Vec<Refusal> {
    let mut refusals = Vec::new();
    if image.platform().os != "linux" {
        return refusals;
    }
    let mut add = |path: &str, message: String, by_every_engine: bool| {
        refusals.push(Refusal {
            path: path.into(),
            message,
            by_every_engine,
        });
    };

    let count = image.layers().len();
    if count > MAX_LAYERS {
        add(
            "",
            format!("has {count} layers, and engines take at most {MAX_LAYERS}"),
            true,
        );
    } else if count > MAX_LAYERS_IN_CLASSIC_STORE {
        let limit = MAX_LAYERS_IN_CLASSIC_STORE;
        add(
            "",
            format!("has {count} layers, and Docker's classic store takes {limit}"),
            false,
        );
    }

    let is_docker_manifest = image.manifest().media_type() == media::DOCKER_MANIFEST;
    for (layer, changes) in image.layers().iter().zip(layers) {
        let name = layer.blob.digest.short();
        let media_type = &layer.blob.media_type;
        if !LAYER_TYPES.iter().any(|it| media_type.starts_with(it)) {
            let message =
                format!("has layer {name} of the type {media_type}, which containerd refuses");
            add("", message, false);
        } else if is_docker_manifest && media_type.starts_with(LAYER_TYPES[0]) {
            let message =
                format!("has the OCI layer {name} in a Docker manifest, which Podman refuses");
            add("", message, false);
        }
        for (fault, path) in first_faults(changes) {
            add(path, fault.describe(&name), fault.stops_every_engine());
        }
    }
    refusals
}

/// The first entry of a layer that has each kind of fault.
fn first_faults<F>(changes: &[(String, Change<F>)]) -> Vec<(Fault, &str)> {
    let mut faults = Vec::new();
    // For each path that the layer has made so far, whether it is a regular file.
    let mut made: HashMap<&str, bool> = HashMap::with_capacity(changes.len());
    let mut whiteouts = HashSet::new();
    let mut last_folder = "/";

    for (name, change) in changes {
        let mut note = |fault: Fault| {
            if !faults.iter().any(|(known, _)| *known == fault) {
                faults.push((fault, name.as_str()));
            }
        };
        let is_file = match change {
            Change::Put(entry) => {
                faults_of_entry(entry, &mut note);
                entry.as_file().is_some()
            }
            Change::Alias(target) => {
                let original = made.get(target.as_str()).copied();
                if original.is_none() {
                    note(Fault::LinkToLowerLayer);
                }
                original == Some(true)
            }
            Change::Remove | Change::Empty => {
                if !whiteouts.insert((name, matches!(change, Change::Empty))) {
                    note(Fault::Twice);
                }
                continue;
            }
        };

        if is_too_long(name) {
            note(Fault::LongName);
        }
        // Most entries lie in the same folder as the one before, which saves looking it up.
        if path::parent(name) != last_folder {
            last_folder = path::parent(name);
            if path::ancestors(name).any(|above| made.get(above) == Some(&true)) {
                note(Fault::InsideFile);
            }
        }
        if made.insert(name, is_file).is_some() {
            note(Fault::Twice);
        }
    }
    faults
}

fn faults_of_entry<F>(entry: &Entry<F>, note: &mut impl FnMut(Fault)) {
    if let Kind::Link(target) = &entry.kind
        && (target.is_empty() || is_longer_than(MAX_PATH, target))
    {
        note(Fault::BadLinkTarget);
    }
    let (user, group) = entry.owner;
    if user.max(group) >= MAPPED_IDS {
        note(Fault::HighOwner);
    }
    let is_of_linux = |name: &String| XATTR_NAMESPACES.iter().any(|it| name.starts_with(it));
    if !entry.xattrs.keys().all(is_of_linux) {
        note(Fault::ForeignAttribute);
    }
}

fn is_too_long(name: &str) -> bool {
    name.len() > MAX_NAME
        && (is_longer_than(MAX_PATH, name)
            || path::names(name).any(|it| is_longer_than(MAX_NAME, it)))
}

/// A name is never shorter as text than as bytes.
fn is_longer_than(limit: usize, name: &str) -> bool {
    name.len() > limit && path::to_bytes(name).len() > limit
}
