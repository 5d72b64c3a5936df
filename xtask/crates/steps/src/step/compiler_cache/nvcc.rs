//! When nvcc writes paths into code that it then compresses, where no search finds them.

/// Without their dashes. They ask for debug information, or for code that is optimised when linked.
const OPTIONS_WITH_PATHS: &str =
    "G device-debug lineinfo generate-line-info dlto dlink-time-opt lto ltoir gen-opt-lto";

/// What the wrapper hands to cicc. Any other option for it may ask for debug information.
const WRAPPERS_CICC_OPTION: &str = "--orig_src_path_name";

pub(super) fn compresses_paths(words: &[String]) -> bool {
    let is_listed = |word: &str| {
        let name = word.trim_start_matches('-');
        word.starts_with('-') && OPTIONS_WITH_PATHS.split_whitespace().any(|it| it == name)
    };
    words.iter().enumerate().any(|(at, word)| {
        let next = words.get(at + 1).map_or("", String::as_str);
        let instructs_cicc = word.starts_with("-Xcicc") && !next.starts_with(WRAPPERS_CICC_OPTION);
        is_listed(word) || word.contains("lto_") || instructs_cicc
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_information_and_code_for_link_time_hold_paths() {
        for (line, expected) in [
            (
                "-g -dc -arch=sm_90 -Xcicc --orig_src_path_name,/a.cu",
                false,
            ),
            ("-lineinfo", true),
            ("--device-debug", true),
            ("-dlto", true),
            ("--generate-code=arch=compute_90,code=[lto_90]", true),
            ("-Xcicc -generate-line-info", true),
            ("-Xcicc=-g", true),
        ] {
            let words = shlex::split(line).unwrap();
            assert_eq!(compresses_paths(&words), expected, "{line}");
        }
    }
}
