//! One call of a compiler: its key, and what it shows of the folder that it runs in.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use dunnage_store::Digest;

use super::arguments::Compile;
use super::launcher::Reason;
use super::layout::{Layout, WORK};
use super::nvcc;
use super::variables::Variables;

/// What a compiler may look for on `PATH`.
const HELPERS: [&str; 5] = ["as", "clang-offload-bundler", "fatbinary", "lld", "ptxas"];

/// A build system tries the compiler out under names that never come again.
const TRIAL_FOLDERS: [&str; 2] = ["CMakeFiles", "meson-private"];

const DEFINING_OPTIONS: [&str; 2] = ["-D", "--define-macro"];

/// Those of NVIDIA's HPC SDK, which by default compile for the host's processor and GPU.
const DETECTING_COMPILERS: [&str; 3] = ["nvc++", "pgc++", "pgcc"];

/// The program that the shell would start for `name`.
pub(in crate::step) fn find_program(name: &Path) -> PathBuf {
    if name.parent() != Some("".as_ref()) {
        return name.into();
    }
    let search_path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = env::split_paths(&search_path).map(|folder| folder.join(name));
    candidates.find(|it| it.is_file()).unwrap_or(name.into())
}

/// Such as `g++`, for `/usr/bin/g++-13`.
pub(in crate::step) fn name_without_version(program: &Path) -> &str {
    let name = program.file_name().and_then(OsStr::to_str).unwrap_or("");
    name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '-' || c == '.')
}

/// A link or a version's number may give hipcc another name.
fn is_hipcc(compiler: &Path) -> bool {
    let has_name = |at: &Path| {
        let name = at.file_name().unwrap_or_default();
        name.to_string_lossy().contains("hipcc")
    };
    has_name(compiler) || compiler.canonicalize().is_ok_and(|real| has_name(&real))
}

/// One call that compiles a source.
pub(super) struct Call<'a> {
    pub compiler: &'a Path,
    is_hipcc: bool,
    pub compile: Compile,
    folder: String,
    variables: Variables,
    pub layout: &'a Layout,
}

impl<'a> Call<'a> {
    /// `None` if it is no compile, or one that is not worth a cache.
    pub fn read(compiler: &'a Path, arguments: &[OsString], layout: &'a Layout) -> Option<Self> {
        let text = |word: OsString| word.into_string().ok();
        let arguments: Option<Vec<_>> = arguments.iter().cloned().map(text).collect();
        let mut compile = Compile::parse(&arguments?)?;
        let folder = text(env::current_dir().ok()?.into())?;

        let portable_folder = layout.portable(&folder);
        let mut folders = portable_folder.split('/');
        let is_trial = folders.any(|name| TRIAL_FOLDERS.contains(&name));
        let is_file = fs::symlink_metadata(&compile.object).map_or(true, |it| it.is_file());
        if is_trial || !is_file || compile.object == "-" {
            return None;
        }

        let variables = Variables::of_process()?;
        let is_hipcc = is_hipcc(compiler);
        if compiler.to_str()?.ends_with("nvcc") || is_hipcc {
            compile.words = variables.around(&compile.words)?;
        }
        Some(Self {
            compiler,
            is_hipcc,
            compile,
            folder,
            variables,
            layout,
        })
    }

    /// The digest of the command and its source. Its headers are not known until it has run.
    pub fn key(&self) -> Result<Digest, Reason> {
        let programs = self.pins_of_programs()?;
        self.variables.require_tracked()?;
        if self.shows_arguments() && !self.compile.depfile.is_whole {
            return Err("the command lacks `-MD`, and adding it would change the object".into());
        }
        let named = self
            .compile
            .require_tracked(&self.variables.places(), self.layout)?;
        let libraries = self.variables.pins_of_libraries(self.layout)?;
        self.require_named_target()?;
        let source = &self.compile.source;
        let source = fs::read(source).map_err(|error| format!("`{source}`: {error}"))?;

        let portable = |texts: &[String]| -> Vec<String> {
            texts.iter().map(|it| self.layout.portable(it)).collect()
        };
        let variables = self.variables.0.iter();
        let variables: Vec<_> = variables.map(|(name, it)| format!("{name}={it}")).collect();
        Ok(Digest::of_value(&(
            self.layout.portable(&self.compiler.to_string_lossy()),
            self.layout.portable(&self.folder),
            portable(&self.compile.given),
            portable(&self.compile.responses),
            portable(&variables),
            programs,
            named,
            libraries,
            self.helpers_of_host(),
            Digest::of(source),
        )))
    }

    /// The compiler, with the variables that are in the key.
    pub fn command(&self) -> Command {
        let mut command = Command::new(self.compiler);
        command.env_clear().envs(&self.variables.0);
        command.envs(env::var_os("TMPDIR").map(|folder| ("TMPDIR", folder)));
        command
    }

    /// The host's hardware is not in the key, so the compiler must not ask for it.
    fn require_named_target(&self) -> Result<(), Reason> {
        if self.is_hipcc && !self.compile.gives_hipcc_a_target() {
            return Err("hipcc lacks `--offload-arch=`, and may ask for the host's GPU".into());
        }
        let mut detecting = DETECTING_COMPILERS.iter();
        match detecting.find(|name| self.compiler.ends_with(name)) {
            Some(name) => Err(format!("`{name}` may ask for the host's processor and GPU")),
            None => Ok(()),
        }
    }

    /// Which programs the names of the compiler and of its helpers lead to.
    fn pins_of_programs(&self) -> Result<Vec<Option<String>>, Reason> {
        let mut compilers = vec![self.compiler.to_owned()];
        compilers.extend(self.host_compiler());
        if let Some(loose) = compilers.iter().find(|it| !self.layout.is_pinned(it)) {
            let name = loose.display();
            return Err(format!(
                "`{name}` is in neither `toolchain` nor `host_paths`"
            ));
        }
        if let Some(helper) = self.unpinned_helper() {
            return Err(format!("`{}` is on PATH", helper.display()));
        }
        let helpers = HELPERS.map(|name| find_program(name.as_ref()));
        let programs = compilers.iter().chain(&helpers);
        Ok(programs.map(|it| self.layout.pin_of(it)).collect())
    }

    /// The compiler that nvcc calls.
    fn host_compiler(&self) -> Option<PathBuf> {
        let named = self.compile.value_of(&["-ccbin", "--compiler-bindir"]);
        let named = named.or(self.variables.get("NVCC_CCBIN"));
        let is_nvcc = self.compiler.ends_with("nvcc");
        is_nvcc.then(|| find_program(named.unwrap_or("gcc").as_ref()))
    }

    /// Those that `host_tools` supplies are not pinned, so their content counts.
    fn helpers_of_host(&self) -> [Option<Digest>; HELPERS.len()] {
        let folder = self.layout.work.join("host");
        HELPERS.map(|name| fs::read(folder.join(name)).ok().map(Digest::of))
    }

    /// hipcc takes a `.cpp` file for GPU code too.
    pub fn is_for_gpu(&self) -> bool {
        self.is_hipcc || self.compile.is_for_gpu()
    }

    fn shows_arguments(&self) -> bool {
        !self.compiler.ends_with("nvcc") && self.compile.shows_arguments(self.is_for_gpu())
    }

    /// A program of the step's own that the compiler might start.
    fn unpinned_helper(&self) -> Option<PathBuf> {
        let of_host = self.layout.work.join("host");
        let mut folders: Vec<_> = env::split_paths(self.variables.get("PATH")?).collect();
        folders.retain(|folder| *folder != of_host && !self.layout.is_pinned(folder));
        let helpers_in = |folder: PathBuf| HELPERS.map(|name| folder.join(name));
        let mut helpers = folders.into_iter().flat_map(helpers_in);
        helpers.find(|helper| helper.exists() && !self.layout.is_pinned(helper))
    }

    /// All that may tell the compiler where to look for a header, in portable form.
    pub fn words_with_paths(&self) -> Vec<String> {
        let mut words = self.compile.words.clone();
        // The seed that the wrapper gives nvcc holds the name of the object.
        words.retain(|word| !word.starts_with("--frandom-seed"));
        words.push(self.folder.clone());
        words.extend(self.variables.places());
        for (name, value) in &self.variables.0 {
            if name == "CPATH" || name.contains("INCLUDE") {
                words.push(value.clone());
            }
        }
        words.iter().map(|it| self.layout.portable(it)).collect()
    }

    /// Whether the same command might make other bytes in another work folder. GPU code is
    /// compressed, so a search of the object alone would not show that.
    pub fn may_hold_path(&self, object: &[u8]) -> bool {
        let words = self.words_with_paths();
        let has_word = |word: &str| words.iter().any(|it| it == word);
        let map = format!("-ffile-prefix-map={WORK}=");
        let maps_paths = match self.host_compiler() {
            Some(host) => {
                let host_maps = self.layout.is_wrapper(&host) || has_word(&format!("\"{map}\""));
                host_maps && !nvcc::compresses_paths(&words)
            }
            None => has_word(&map),
        };
        let defines_path = words.windows(2).any(|pair| {
            let is_definition = DEFINING_OPTIONS
                .iter()
                .any(|option| pair[0] == *option || pair[1].contains(option));
            is_definition && pair[1].contains('\0')
        });
        !maps_paths || defines_path || self.shows_arguments() || self.layout.is_named_in(object)
    }
}
