//! The kernels that rocBLAS and hipBLASLt keep as data files, in the layout of AMD's Tensile.
//!
//! Each file is named after the processor that it is for.

use std::collections::BTreeSet;

use dunnage_store::{Tree, path};

use super::{Code, Coverage};
use crate::{CheckOptions, Facts, Target, lookup};

/// The libraries that keep such data: the name of the folder, and the variable that moves it.
const LIBRARIES: [(&str, &str); 2] = [
    ("rocblas", "ROCBLAS_TENSILE_LIBPATH"),
    ("hipblaslt", "HIPBLASLT_TENSILE_LIBPATH"),
];

/// The data of one library.
pub(crate) struct TensileData<'a> {
    pub library: &'static str,
    pub folder: String,
    pub files: Vec<&'a str>,
}

/// For a path in such data, the part below the `library` folder.
pub(crate) fn path_in_data(path: &str) -> Option<&str> {
    let (above, below) = path.rsplit_once("/library/")?;
    let names_a_library = |folder: &str| LIBRARIES.iter().any(|(name, _)| folder.contains(name));

    // Two folders are looked at, as Debian puts a version in between: `rocblas/2.47.0/library`.
    if above.rsplit('/').take(2).any(names_a_library) {
        Some(below)
    } else {
        None
    }
}

/// Whether `path` is rocBLAS or hipBLASLt data that none of `targets` can use.
pub fn serves_other_targets_only(path: &str, targets: &[Target]) -> bool {
    let Some(below) = path_in_data(path) else {
        return false;
    };
    let served: Vec<Target> = Code::targets_named_in(below).collect();
    !served.is_empty() && !served.iter().any(|target| targets.contains(target))
}

/// The data that the library at `library_path` will read, if it is rocBLAS or hipBLASLt.
pub(crate) fn data_of<'a>(
    tree: &'a Tree<Facts>,
    library_path: &str,
    facts: &Facts,
    options: &CheckOptions,
) -> Option<TensileData<'a>> {
    let name = facts.soname()?.strip_prefix("lib")?;
    let stem = name.split(['.', '-']).next()?;
    let (library, variable) = LIBRARIES.into_iter().find(|(name, _)| *name == stem)?;

    let folder = match options.variable(variable) {
        Some(folder) => folder.into(),
        None => default_folder(tree, library_path, library),
    };
    let files = lookup::paths_inside(tree, &folder)
        .filter(|path| tree.resolve(path).is_some_and(|(_, it)| !it.is_folder()))
        .collect();
    Some(TensileData {
        library,
        folder,
        files,
    })
}

/// Such as `rocblas/library` or `rocblas/VERSION/library`, beside the library itself.
fn default_folder(tree: &Tree<Facts>, library_path: &str, library: &str) -> String {
    let beside = path::join(path::parent(library_path), library);
    match lookup::paths_inside(tree, &beside).find(|path| path.ends_with("/library")) {
        Some(folder) => folder.into(),
        None => path::join(&beside, "library"),
    }
}

impl TensileData<'_> {
    fn names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|file| path::file_name(file))
    }

    pub fn targets(&self) -> BTreeSet<Target> {
        self.names().flat_map(Code::targets_named_in).collect()
    }

    /// hipBLASLt needs matrix instructions. On GPUs without them nothing calls it.
    pub fn matters_to(&self, target: Target) -> bool {
        match target {
            Target::Gfx(processor) => {
                self.library == "rocblas" || has_matrix_instructions(processor)
            }
            _ => false,
        }
    }

    /// What is absent, if anything: a target needs an index, and the code objects that it lists.
    pub fn lacks(&self, target: Target) -> Option<&'static str> {
        if !self.names().any(|name| is_code_object_for(name, target)) {
            Some("kernels")
        } else if !self.names().any(|name| is_index_for(name, target)) {
            Some("index")
        } else {
            None
        }
    }
}

/// They came with gfx908. The later Vega APUs and all of gfx10 lack them.
fn has_matrix_instructions(processor: u32) -> bool {
    !matches!(processor, 0..=0x907 | 0x909 | 0x90c | 0x1000..=0x10ff)
}

fn is_named_for(name: &str, target: Target) -> bool {
    Code::named_in(name).any(|code| code.coverage(target) == Some(Coverage::Native))
}

fn is_code_object_for(name: &str, target: Target) -> bool {
    (name.ends_with(".co") || name.ends_with(".hsaco")) && is_named_for(name, target)
}

/// There is either one index for all processors, or one for each.
fn is_index_for(name: &str, target: Target) -> bool {
    let is_table = name.contains(".dat") || name.ends_with(".yaml");
    let is_for_all = lookup::stem(name) == "TensileLibrary";
    let is_for_one =
        name.starts_with("TensileLibrary_lazy_gfx") || name.starts_with("TensileLibrary_gfx");
    is_table && (is_for_all || (is_for_one && is_named_for(name, target)))
}
