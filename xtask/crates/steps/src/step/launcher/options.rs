//! The options with which GCC, Clang and hipcc make the same object in every store.

use std::env;
use std::ffi::OsString;

use dunnage_store::Digest;

use super::{Family, words_of};
use crate::step::compiler_cache::sources;
use crate::step::ends_with_any;

/// The variable that holds each folder of the store, and what objects call that folder.
const FOLDERS: [(&str, &str); 2] = [("WORK", ""), ("TOOLCHAIN", "/toolchain")];

const GPU_LANGUAGES: [&str; 2] = ["cuda", "hip"];
const UNIT_ID_OPTIONS: [&str; 2] = ["-cuid=", "-fuse-cuid="];

/// They go before the command's own.
pub(super) fn to_add(family: Family, arguments: &[OsString]) -> Vec<String> {
    let words = arguments.iter().filter_map(|it| words_of(it.to_str()?));
    let words: Vec<_> = words.flatten().collect();
    let folders = FOLDERS.map(|(variable, name)| Some((env::var(variable).ok()?, name)));
    let folders: Vec<_> = folders.into_iter().flatten().collect();

    let mut options = Vec::new();
    for (folder, name) in &folders {
        let option = format!("-ffile-prefix-map={folder}={name}");
        if !words.contains(&option) {
            options.push(option);
        }
    }
    if let Some(mut unit) = gpu_unit(family, &words) {
        let working_folder = env::current_dir().unwrap_or_default();
        unit.push(working_folder.display().to_string());
        for (folder, name) in &folders {
            unit = unit.iter().map(|it| it.replace(folder, name)).collect();
        }
        options.push(format!("-cuid={}", Digest::of_value(&unit).hex()));
    }
    options
}

/// The words that tell this compile of GPU code from the others of a link.
///
/// Clang puts an ID of the compilation unit into symbols, and by default hashes the whole command
/// for it. An ID that is given would serve every source of the command, so there must be only one.
fn gpu_unit(family: Family, words: &[String]) -> Option<Vec<String>> {
    let [source] = sources(words)[..] else {
        return None;
    };
    let names_id = |word: &String| UNIT_ID_OPTIONS.iter().any(|it| word.starts_with(it));
    let is_for_gpu = match last_value("-x", words) {
        Some(language) => GPU_LANGUAGES.contains(&language),
        None if family == Family::Hipcc => !source.ends_with(".c"),
        None => ends_with_any(source, &[".cu", ".hip"]),
    };
    if family == Family::Gcc || !is_for_gpu || words.iter().any(names_id) {
        return None;
    }

    let mut unit = vec![source.to_owned()];
    unit.extend(last_value("-o", words).map(String::from));
    unit.extend(words.iter().filter(|it| it.starts_with("-D")).cloned());
    Some(unit)
}

/// The value may be glued on, or be the next word.
fn last_value<'a>(option: &str, words: &'a [String]) -> Option<&'a str> {
    let at = words.iter().rposition(|word| word.starts_with(option))?;
    match &words[at][option.len()..] {
        "" => words.get(at + 1).map(String::as_str),
        glued => Some(glued),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unit(family: Family, line: &str) -> Option<String> {
        let words = shlex::split(line).unwrap();
        gpu_unit(family, &words).map(|unit| unit.join(" "))
    }

    #[test]
    fn a_unit_is_its_source_its_output_and_its_macros() {
        let line = "-DA=1 -parallel-jobs=4 -MD -MF a.d -o a.o -x hip -c a.cpp";
        assert_eq!(unit(Family::Clang, line).unwrap(), "a.cpp a.o -DA=1");
        assert_eq!(unit(Family::Clang, "-c a.cu").unwrap(), "a.cu");
        assert_eq!(unit(Family::Hipcc, "a.cpp -oa.so").unwrap(), "a.cpp a.so");
    }

    #[test]
    fn no_id_is_given_where_it_would_be_unused_or_shared() {
        for (family, line) in [
            (Family::Clang, "-c a.cpp"),
            (Family::Clang, "-xc++ -c a.hip"),
            (Family::Clang, "-c a.hip b.hip"),
            (Family::Clang, "-c a.hip -cuid=own"),
            (Family::Clang, "-c a.hip -fuse-cuid=none"),
            (Family::Clang, "--hip-link a.o"),
            (Family::Hipcc, "-c a.c"),
            (Family::Gcc, "-c a.cu"),
        ] {
            assert_eq!(unit(family, line), None, "{line}");
        }
    }
}
