//! Reads a compiler's command line: what it makes, and whether a cache can stand in for it.

use std::fs;
use std::path::Path;

use super::depfile;
use super::launcher::Reason;
use super::layout::Layout;
use crate::step::ends_with_any;

const SOURCE_ENDINGS: [&str; 8] = ["c", "cc", "cpp", "cxx", "c++", "C", "cu", "hip"];
const LANGUAGES: [&str; 5] = ["c", "c++", "cu", "cuda", "hip"];
/// With one of these, nvcc makes an object as it does with `-c`.
const COMPILE_ONLY: [&str; 4] = ["-c", "--compile", "-dc", "--device-c"];

/// Options whose value, glued on or in the next word, is a header or a place to look for them.
const HEADER_OPTIONS: [&str; 13] = [
    "-I",
    "-cxx-isystem",
    "-idirafter",
    "-imacros",
    "-include",
    "-iquote",
    "-isysroot",
    "-isystem",
    "-isystem-after",
    "-stdlib++-isystem",
    "--include-path",
    "--pre-include",
    "--sysroot",
];

/// Options whose value may look like a path, and is never opened.
const TEXT_OPTIONS: [&str; 12] = [
    "-D",
    "-L",
    "-U",
    "-Wl,",
    "-fdebug-compilation-dir",
    "-fdebug-prefix-map",
    "-ffile-compilation-dir",
    "-ffile-prefix-map",
    "-fmacro-prefix-map",
    "-frandom-seed",
    "--frandom-seed",
    "--orig_src_path_name",
];

/// Common options whose value is a keyword, without their dashes. A folder may have its name by
/// chance, as with `-compress-mode=size`. Any other option's value may be a path.
const KEYWORD_OPTIONS: &str = "arch code compress-mode driver-mode fuse-ld fvisibility gcc-triple \
    gencode generate-code march mtune offload-arch std target";

/// Options that make something else than one object, without their dashes.
const OTHER_OUTPUTS: &str = "E M MM S ### v cubin cuda dlink dryrun fatbin fsyntax-only \
    generate-dependencies help lib optix-ir ptx verbose version";

/// How the options begin that write more files, or read some that no list names.
const UNTRACKED_OPTIONS: &str = "B F MD MF MJ MMD MP MQ MT Wa,-a analyze ast- aux-info fdiagnostics-add-output \
    fdiagnostics-set-output frepo gtoggle save-stats ivfsoverlay \
    config coverage dependency- dump \
    emit-pch fauto-profile fbranch-probabilities fcallgraph-info fcoverage fcreate-profile \
    fcs-profile fdeps fdump fmodule fcxx-modules fopt-info foptimization-record fplugin \
    fprebuilt-module fproc-stat fprofile fsave-optimization-record fstack-usage ftest-coverage \
    ftime-trace fdevice-time-trace generate-dependencies- generate-nonsystem gen-cdb gsplit-dwarf \
    iframework include-pch iprefix iwith keep odir output- save-temps serialize-diagnostics specs time \
    wrapper";

/// How the options begin with which clang may ask the host for its GPU, though none says `native`.
const DETECTING_OPTIONS: [&str; 2] = ["-fopenmp-targets", "--offload-targets"];
/// Without one of these, hipcc asks the host for its GPU.
const HIPCC_TARGET_OPTIONS: [&str; 2] = ["--offload-arch=", "--amdgpu-target="];

/// The next word of each is a list of options, which nvcc hands to another tool.
const LIST_OPTIONS: [&str; 4] = [
    "-Xcompiler",
    "--compiler-options",
    "-Xptxas",
    "--ptxas-options",
];

/// Each hands its next word to another tool.
const FORWARDING_OPTIONS: [&str; 7] = [
    "-Xarch_device",
    "-Xarch_host",
    "-Xassembler",
    "-Xclang",
    "-Xlinker",
    "-Xpreprocessor",
    "-mllvm",
];

/// CMake quotes each option of a list.
const LIST_SEPARATORS: [char; 5] = [' ', ',', '"', '\'', '\\'];

const GPU_OPTIONS: [&str; 4] = ["-xcuda", "-xhip", "--offload-arch", "--cuda-gpu-arch"];
const RECORDING_OPTIONS: [&str; 2] = ["-frecord-", "-grecord-"];

/// A command that compiles one source to one object.
pub(super) struct Compile {
    pub source: String,
    pub object: String,
    pub depfile: depfile::Request,
    /// The command's arguments.
    pub given: Vec<String>,
    /// Those, less the object and the ones that ask for a depfile.
    pub arguments: Vec<String>,
    /// Likewise, with the words of response files and of variables that hold options.
    pub words: Vec<String>,
    /// The text of each response file.
    pub responses: Vec<String>,
}

impl Compile {
    /// `None` if the command does something else, such as linking.
    pub fn parse(all: &[String]) -> Option<Self> {
        let mut compile = Self {
            source: String::new(),
            object: String::new(),
            depfile: depfile::Request::default(),
            given: all.into(),
            arguments: Vec::new(),
            words: Vec::new(),
            responses: Vec::new(),
        };
        let mut rest = all.iter();
        while let Some(argument) = rest.next() {
            compile.take(argument, &mut rest)?;
        }

        let has_word = |word: &&str| compile.words.iter().any(|it| it == word);
        if !COMPILE_ONLY.iter().any(has_word) {
            return None;
        }
        let [source] = sources(&compile.words)[..] else {
            return None;
        };
        compile.source = source.into();
        if compile.object.is_empty() {
            let stem = Path::new(source).file_stem()?.to_str()?;
            compile.object = format!("{stem}.o");
        }
        Some(compile)
    }

    /// Files `argument` away, with the value that follows it.
    fn take<'a>(
        &mut self,
        argument: &str,
        rest: &mut impl Iterator<Item = &'a String>,
    ) -> Option<()> {
        match argument {
            "-MD" | "-MMD" => {
                self.depfile.is_whole = argument == "-MD" && !self.depfile.is_wanted;
                self.depfile.is_wanted = true;
            }
            "-MP" => {}
            "-MF" => self.depfile.file = Some(rest.next()?.clone()),
            "-MT" | "-MQ" => drop(rest.next()?),
            "-o" => self.object = rest.next()?.clone(),
            "--" => return None,
            _ if argument.starts_with("-MF") => self.depfile.file = Some(argument[3..].into()),
            _ if argument.starts_with("-MT") || argument.starts_with("-MQ") => {}
            _ if FORWARDING_OPTIONS.contains(&argument) || LIST_OPTIONS.contains(&argument) => {
                let both = [argument.into(), rest.next()?.clone()];
                self.words.extend(both.clone());
                self.arguments.extend(both);
            }
            "--options-file" | "-optf" => {
                let file = rest.next()?;
                self.arguments.extend([argument.into(), file.clone()]);
                self.read_response(file)?;
            }
            _ => {
                self.arguments.push(argument.into());
                match argument.strip_prefix('@') {
                    Some(file) => self.read_response(file)?,
                    None => self.words.push(argument.into()),
                }
            }
        }
        Some(())
    }

    fn read_response(&mut self, file: &str) -> Option<()> {
        let text = fs::read_to_string(file).ok()?;
        self.words.extend(shlex::split(&text)?);
        self.responses.push(text);
        Some(())
    }

    /// Refuses a command whose object its key and its [`Reads`](super::reads::Reads) do not decide.
    /// `places` are the paths that variables name. Returns the pin of each path that an option names.
    pub fn require_tracked(
        &self,
        places: &[String],
        layout: &Layout,
    ) -> Result<Vec<String>, Reason> {
        let mut pins = Vec::new();
        let words = self.words_with_lists_split(layout);
        let mut words = words.iter().chain(places);
        while let Some(word) = words.next() {
            if word == "-x" {
                let language = words.next().map_or("", String::as_str);
                if !LANGUAGES.contains(&language) {
                    return Err(format!("the language is `{language}`"));
                }
            } else if takes_next_word(word) {
                words.next();
            } else if *word != self.source {
                pins.extend(require_tracked_word(word, layout)?);
            }
        }
        Ok(pins)
    }

    /// Otherwise a harmless option at the head of a list would answer for the rest.
    fn words_with_lists_split(&self, layout: &Layout) -> Vec<String> {
        let mut words = Vec::new();
        let mut is_list = false;
        for word in &self.words {
            match is_list {
                true => words.extend(pieces(word, &LIST_SEPARATORS, layout)),
                false => words.push(word.clone()),
            }
            is_list = LIST_OPTIONS.contains(&word.as_str());
        }
        words
    }

    pub fn is_for_gpu(&self) -> bool {
        ends_with_any(&self.source, &[".cu", ".hip"])
            || matches!(self.value_of(&["-x"]), Some("cu" | "cuda" | "hip"))
            || self.has_any(&GPU_OPTIONS)
    }

    /// hipcc looks for a target in its own arguments, and not in response files.
    pub fn gives_hipcc_a_target(&self) -> bool {
        let is_target = |word: &String| starts_with_any(word, &HIPCC_TARGET_OPTIONS);
        self.given.iter().any(is_target)
    }

    /// Whether clang would put its arguments into the object. It names GPU code by their hash.
    pub fn shows_arguments(&self, is_for_gpu: bool) -> bool {
        let is_named = self.has_any(&["-cuid=", "-fuse-cuid=none"]);
        (is_for_gpu && !is_named) || self.has_any(&RECORDING_OPTIONS)
    }

    /// The compiler then looks in folders that nothing names, such as `usr/local/include`.
    pub fn has_unpinned_sysroot(&self, layout: &Layout) -> bool {
        let glued = self
            .words
            .iter()
            .filter_map(|it| it.strip_prefix("-isysroot"));
        let apart = ["--sysroot", "-isysroot"].map(|option| self.value_of(&[option]));
        let mut sysroots = glued.chain(apart.into_iter().flatten());
        sysroots.any(|at| !at.is_empty() && !layout.is_pinned(at.as_ref()))
    }

    fn has_any(&self, starts: &[&str]) -> bool {
        self.words.iter().any(|word| starts_with_any(word, starts))
    }

    /// The value of the last of `options`, given after `=` or as the next word.
    pub fn value_of(&self, options: &[&str]) -> Option<&str> {
        let mut words = self.words.iter().enumerate().rev();
        words.find_map(|(at, word)| match word.split_once('=') {
            Some((option, value)) => options.contains(&option).then_some(value),
            None if options.contains(&word.as_str()) => self.words.get(at + 1).map(String::as_str),
            None => None,
        })
    }
}

/// The path in a word such as `-Iinclude`.
pub(super) fn glued_path(word: &str) -> Option<&str> {
    let paths = HEADER_OPTIONS.iter().filter_map(|it| word.strip_prefix(it));
    // One option begins with another.
    paths.min_by_key(|path| path.len())
}

fn starts_with_any(word: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| word.starts_with(start))
}

fn takes_next_word(word: &str) -> bool {
    HEADER_OPTIONS.contains(&word) || TEXT_OPTIONS.contains(&word)
}

pub(in crate::step) fn sources(words: &[String]) -> Vec<&str> {
    let mut sources = Vec::new();
    let mut words = words.iter();
    while let Some(word) = words.next() {
        let ending = word.rsplit_once('.').map_or("", |(_, ending)| ending);
        if takes_next_word(word) {
            words.next();
        } else if !word.starts_with('-') && SOURCE_ENDINGS.contains(&ending) {
            sources.push(word.as_str());
        }
    }
    sources
}

fn require_tracked_word(word: &str, layout: &Layout) -> Result<Vec<String>, Reason> {
    let is_text = starts_with_any(word, &TEXT_OPTIONS);
    let is_one_header_option = glued_path(word).is_some() && word != "-include-pch";
    if is_text || is_one_header_option {
        return Ok(Vec::new());
    }

    // A word may hold several options for another tool, as `-Xcompiler=…` and `-Wp,…` do.
    let mut all = pieces(word, &[&LIST_SEPARATORS[..], &['=']].concat(), layout);
    all.push(word.into());
    all.extend(word.split_once('=').map(|(_, value)| value.into()));

    let may_name_path = !has_keyword_value(word);
    let mut pins = Vec::new();
    for piece in all {
        if piece == "native" {
            return Err(format!("the option `{word}` asks for `native`"));
        }
        if is_untracked_option(&piece) || piece.starts_with('@') {
            return Err(format!("the option `{word}` is given"));
        }
        if starts_with_any(&piece, &DETECTING_OPTIONS) {
            return Err(format!("the option `{word}` may ask for the host's GPU"));
        }
        let at = Path::new(&piece);
        if may_name_path && fs::metadata(at).is_ok_and(|it| it.is_file() || it.is_dir()) {
            let pin = layout.pin_of(at);
            pins.push(pin.ok_or_else(|| format!("an option names `{piece}`"))?);
        }
    }
    Ok(pins)
}

fn has_keyword_value(word: &str) -> bool {
    let Some((option, value)) = word.split_once('=') else {
        return false;
    };
    let name = option.trim_start_matches('-');
    !value.contains('/') && KEYWORD_OPTIONS.split_whitespace().any(|it| it == name)
}

/// The store's own path stays whole, whatever it holds.
fn pieces(word: &str, separators: &[char], layout: &Layout) -> Vec<String> {
    let portable = layout.portable(word);
    let pieces = portable.split(separators).filter(|it| !it.is_empty());
    pieces.map(|it| layout.local(it)).collect()
}

fn is_untracked_option(word: &str) -> bool {
    let Some(name) = word.strip_prefix('-') else {
        return false;
    };
    let name = name.trim_start_matches('-');
    let is_glued_output = word.starts_with("-o") && word.contains('.');
    let is_glued_language = word.starts_with("-x") && !LANGUAGES.contains(&&word[2..]);
    is_glued_output
        || is_glued_language
        || OTHER_OUTPUTS.split_whitespace().any(|it| it == name)
        || UNTRACKED_OPTIONS
            .split_whitespace()
            .any(|start| name.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Option<Compile> {
        Compile::parse(&shlex::split(line).unwrap())
    }

    fn refusal(line: &str) -> Option<Reason> {
        let layout = Layout {
            work: "/work".into(),
            toolchain: "/toolchain".into(),
            host_paths: Vec::new(),
            entries: "/entries".into(),
            wrappers: Default::default(),
        };
        parse(line).unwrap().require_tracked(&[], &layout).err()
    }

    #[test]
    fn only_one_source_to_one_object_is_a_compile() {
        let compile = parse("-include x.c -D A=b.c -MD -MT t -MF d -c dir/a.cpp").unwrap();
        assert_eq!((&*compile.source, &*compile.object), ("dir/a.cpp", "a.o"));
        assert_eq!(
            compile.arguments.join(" "),
            "-include x.c -D A=b.c -c dir/a.cpp"
        );
        for line in [
            "a.c -o a",
            "-c -- a.c",
            "-c a.c b.c",
            "-c a.S",
            "-c -x c -",
            "-c a.c -o",
        ] {
            assert!(parse(line).is_none(), "{line}");
        }
    }

    #[test]
    fn a_folder_is_found_behind_each_option_that_names_one() {
        for option in HEADER_OPTIONS {
            assert_eq!(glued_path(&format!("{option}own")), Some("own"), "{option}");
        }
    }

    #[test]
    fn the_options_of_real_builds_are_tracked() {
        for options in [
            "-O3 -g -fPIC -std=gnu++17 -Wall -march=x86-64-v3 -Isrc -isystem src -DA=Cargo.toml",
            "-forward-unknown-to-host-compiler --generate-code=arch=compute_90,code=[sm_90] -t 4 \
             -Xcompiler '-Wall -fPIC' -compress-mode=size -use_fast_math -x cu",
            "-Xcompiler=-fPIC -extended-lambda -Xcompiler '-Wall -Wextra' -MD -MT x.o -MF x.o.d",
            "-Xcompiler -DA=Cargo.toml,-ffile-prefix-map=./src=.,-include,Cargo.toml",
            "-x hip --offload-arch=gfx90a:xnack- -mllvm -amdgpu-early-inline-all=true",
            // Tests run beside a folder `src`.
            "-compress-mode=src -gencode arch=compute_90,code=src -fdebug-compilation-dir=.",
        ] {
            assert_eq!(refusal(&format!("{options} -c a.c")), None);
        }
    }

    #[test]
    fn an_option_that_reads_or_writes_more_is_refused() {
        for options in [
            "-march=native",
            "-arch native",
            "--coverage",
            "-gsplit-dwarf",
            "-fprofile-use",
            "-Wp,-MD,a.d",
            "-Wa,-adhln",
            "-Xclang -MT -Xclang a",
            "-Xcompiler -MMD",
            "-save-stats=obj",
            "-oa.o",
            "-S",
            "-x c++-header",
            "-xassembler",
            "-Xclang -include-pch",
            "-Xcompiler '-O2 -save-temps'",
            "-Xcompiler -DNDEBUG,-march=native",
            "--compiler-options '-Isrc --coverage'",
            r#"-Xcompiler ,\"-fPIC\",\"-march=native\""#,
            r#"-Xcompiler=\"-march=native\""#,
            "-fsanitize-ignorelist=Cargo.toml",
            "--rocm-path=./src",
            "--cuda-path=src",
            "--cuda-path=.",
            "-resource-dir src",
            "-Xcompiler=-O2,--gcc-toolchain=src",
            "-arch=native",
            "--offload-arch=gfx90a,native",
            "-fopenmp -fopenmp-targets=amdgcn-amd-amdhsa",
        ] {
            assert!(refusal(&format!("{options} -c a.c")).is_some(), "{options}");
        }
    }
}
