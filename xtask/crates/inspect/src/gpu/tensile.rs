//! The kernels that rocBLAS and hipBLASLt keep as data files, named after the processor that they are for.

use std::collections::BTreeSet;

use dunnage_store::{Tree, path};

use super::{Code, Coverage};
use crate::{Facts, Target};

/// A library that keeps such data: the name of its folder, and the variable that moves it.
const LIBRARIES: [(&str, &str); 2] = [
    ("rocblas", "ROCBLAS_TENSILE_LIBPATH"),
    ("hipblaslt", "HIPBLASLT_TENSILE_LIBPATH"),
];

/// The data of one library.
pub(crate) struct Data<'a> {
    pub library: &'static str,
    pub folder: String,
    pub files: Vec<&'a str>,
}

/// For a path in such data: the library's name, and the path below its `library` folder.
pub(crate) fn data_folder(path: &str) -> Option<(&'static str, &str)> {
    let (above, below) = path.rsplit_once("/library/")?;
    // Debian puts a version in between.
    let owners = || above.rsplit('/').take(2);
    let (library, _) = LIBRARIES
        .iter()
        .find(|(library, _)| owners().any(|name| name.contains(library)))?;
    Some((library, below))
}

/// Whether `path` is rocBLAS or hipBLASLt data that none of `targets` can use.
pub fn serves_other_targets_only(path: &str, targets: &[Target]) -> bool {
    let codes: Vec<_> = data_folder(path)
        .into_iter()
        .flat_map(|(_, below)| Code::named_in(below))
        .collect();
    !codes.is_empty()
        && !codes
            .iter()
            .flat_map(Code::targets)
            .any(|served| targets.contains(&served))
}

/// The data that the library at `at` will read, if it is one of the two. `variable` looks in the environment.
pub(crate) fn data_of<'a, 'e>(
    tree: &'a Tree<Facts>,
    at: &str,
    facts: &Facts,
    variable: impl Fn(&str) -> Option<&'e str>,
) -> Option<Data<'a>> {
    let stem = facts
        .soname()?
        .strip_prefix("lib")?
        .split(['.', '-'])
        .next()?;
    let (library, override_name) = LIBRARIES
        .into_iter()
        .find(|(library, _)| *library == stem)?;
    let files_in = |folder: &str| {
        let inside = tree
            .resolve(folder)
            .into_iter()
            .flat_map(|(real, _)| tree.inside(real));
        inside
            .map(|(path, _)| path)
            .filter(|path| {
                tree.resolve(path)
                    .is_some_and(|(_, entry)| !entry.is_folder())
            })
            .collect()
    };
    let beside = path::join(path::parent(at), library);
    let folder = match variable(override_name) {
        Some(folder) => folder.into(),
        None => {
            let versioned = tree
                .resolve(&beside)
                .into_iter()
                .flat_map(|(real, _)| tree.inside(real));
            let found = versioned
                .map(|(path, _)| path)
                .find(|path| path.ends_with("/library"));
            found.map_or_else(|| path::join(&beside, "library"), String::from)
        }
    };
    Some(Data {
        library,
        files: files_in(&folder),
        folder,
    })
}

impl Data<'_> {
    fn names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|file| path::file_name(file))
    }

    pub fn targets(&self) -> BTreeSet<Target> {
        self.names()
            .flat_map(Code::named_in)
            .flat_map(|code| code.targets())
            .collect()
    }

    /// hipBLASLt needs matrix instructions. On GPUs without them nothing calls it.
    pub fn matters_to(&self, target: Target) -> bool {
        matches!(target, Target::Gfx(n) if self.library == "rocblas" || !matches!(n, 0..=0x907 | 0x909 | 0x90c | 0x1000..=0x10ff))
    }

    /// What is absent, if anything: a target needs an index, and the code objects that it lists.
    pub fn lacks(&self, target: Target) -> Option<&'static str> {
        let serves = |name: &&str| {
            Code::named_in(name).any(|code| code.coverage(target) == Some(Coverage::Native))
        };
        let is_index = |name: &str| {
            let stem = name.split('.').next().unwrap_or_default();
            let is_table = name.contains(".dat") || name.ends_with(".yaml");
            let is_for_target = ["TensileLibrary_lazy_gfx", "TensileLibrary_gfx"]
                .iter()
                .any(|s| stem.starts_with(s));
            is_table && (stem == "TensileLibrary" || (is_for_target && serves(&name)))
        };
        if !self
            .names()
            .filter(serves)
            .any(|name| name.ends_with(".co") || name.ends_with(".hsaco"))
        {
            Some("kernels")
        } else if !self.names().any(is_index) {
            Some("index")
        } else {
            None
        }
    }
}
