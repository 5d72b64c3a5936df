//! Root file systems in temporary folders, with libraries from the C compiler.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use dunnage_inspect::{CheckOptions, Facts, Report, Scanner, Severity, Target, check, scan_file};
use dunnage_store::{Content, FileScanner, Scanned, Tree, disk};
pub use dunnage_testkit::run;
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

/// Where the host's loader, which the tests copy, looks by default.
pub const SYSTEM: &str = "/usr/lib";

pub struct Root {
    folder: TempDir,
}

impl Root {
    pub fn empty() -> Self {
        Self {
            folder: TempDir::new().unwrap(),
        }
    }

    /// With the host's loader and C library.
    pub fn with_glibc() -> Self {
        let root = Self::empty();
        let libc = run(Command::new("cc").arg("-print-file-name=libc.so.6"));
        root.write(
            &format!("{SYSTEM}/libc.so.6"),
            fs::read(libc.trim()).unwrap(),
        );
        root.write(glibc_loader(), fs::read(glibc_loader()).unwrap());
        root
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// The place on the host of a path in the root. The folder for it is made.
    pub fn at(&self, path: &str) -> PathBuf {
        let at = self.path().join(&path[1..]);
        fs::create_dir_all(at.parent().unwrap()).unwrap();
        at
    }

    pub fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.at(path), bytes).unwrap();
        self.chmod(path, 0o755);
    }

    pub fn read(&self, path: &str) -> Vec<u8> {
        fs::read(self.at(path)).unwrap()
    }

    pub fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.at(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    pub fn link(&self, path: &str, target: &str) {
        symlink(target, self.at(path)).unwrap();
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.at(path)).unwrap();
    }

    /// Compiles C. A flag that begins with a slash is a file in the root.
    pub fn compile(&self, compiler: &str, path: &str, source: &str, flags: &[&str]) {
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        fs::write(&file, source).unwrap();
        let flags = flags.iter().map(|flag| {
            if flag.starts_with('/') {
                self.at(flag)
            } else {
                flag.into()
            }
        });
        let mut command = Command::new(compiler);
        command
            .args(["-fPIC", "-Wl,--no-as-needed,--allow-shlib-undefined", "-o"])
            .arg(self.at(path));
        run(command.arg(file.path()).args(flags));
    }

    /// Its SONAME is its file name, unless a flag says otherwise.
    pub fn library(&self, path: &str, source: &str, flags: &[&str]) {
        let soname = format!("-Wl,-soname,{}", dunnage_store::path::file_name(path));
        self.compile("cc", path, source, &[&["-shared", &soname], flags].concat());
    }

    pub fn program(&self, path: &str, flags: &[&str]) {
        self.compile("cc", path, "int main() {}", flags);
    }

    /// The linker flag for a version script.
    pub fn versions(&self, script: &str) -> String {
        let name = format!("/src/{}.map", Content::of(script.as_bytes()).digest.short());
        self.write(&name, script);
        format!("-Wl,--version-script,{}", self.at(&name).display())
    }

    /// A library with `bytes` in a section, and `host_code` beside it.
    pub fn library_with_section(&self, path: &str, section: &str, bytes: &[u8], host_code: &str) {
        let blob = tempfile::NamedTempFile::new().unwrap();
        fs::write(&blob, bytes).unwrap();
        let (alignment, blob) = (
            if section == ".hip_fatbin" { 4096 } else { 8 },
            blob.path().display(),
        );
        let assembly = format!(
            r#".pushsection {section},\"a\"\n.balign {alignment}\n.incbin \"{blob}\"\n.popsection"#
        );
        self.library(path, &format!("__asm__(\"{assembly}\");\n{host_code}"), &[]);
    }

    pub fn facts(&self) -> Tree<Facts> {
        disk::walk(self.path(), &|_| true)
            .unwrap()
            .par_try_map(scan_file)
            .unwrap()
    }

    /// As a layer would give it.
    pub fn scanned(&self) -> Tree<Scanned<Facts>> {
        let scan = |path: &str, file: &disk::HostFile| {
            fs::read(&file.path).map(|bytes| Scanned {
                content: Content::of(&bytes),
                facts: stream(path, &bytes, 70_001),
            })
        };
        disk::walk(self.path(), &|_| true)
            .unwrap()
            .par_try_map(scan)
            .unwrap()
    }

    /// Every test of `check` is also one that a stream and a map agree.
    pub fn check(&self, options: &CheckOptions) -> Report {
        let report = check(&self.facts(), options);
        let streamed = disk::walk(self.path(), &|_| true).unwrap();
        let streamed = streamed.par_try_map(|path, file| {
            fs::read(&file.path).map(|bytes| stream(path, &bytes, 70_001))
        });
        assert_eq!(report, check(&streamed.unwrap(), options));
        report
    }

    pub fn failures(&self, options: &CheckOptions) -> Vec<String> {
        findings(&self.check(options), Severity::Failure)
    }
}

pub fn findings(report: &Report, severity: Severity) -> Vec<String> {
    assert_eq!(
        report.passed(),
        report
            .findings
            .iter()
            .all(|finding| finding.severity != Severity::Failure)
    );
    report
        .findings
        .iter()
        .filter(|finding| finding.severity == severity)
        .map(ToString::to_string)
        .collect()
}

pub fn plain() -> CheckOptions {
    CheckOptions::default()
}

pub fn targets(list: &str) -> CheckOptions {
    CheckOptions {
        targets: Target::parse_list(list).unwrap(),
        ..plain()
    }
}

pub fn strings<C: FromIterator<String>>(items: &[&str]) -> C {
    items.iter().map(ToString::to_string).collect()
}

pub const NONE: [&str; 0] = [];

pub fn stream(path: &str, bytes: &[u8], piece: usize) -> Facts {
    let mut scanner = Scanner::begin(path, bytes.len() as u64);
    bytes.chunks(piece).for_each(|piece| scanner.feed(piece));
    scanner.finish()
}

pub fn glibc_loader() -> &'static str {
    if cfg!(target_arch = "aarch64") {
        "/lib/ld-linux-aarch64.so.1"
    } else {
        "/lib64/ld-linux-x86-64.so.2"
    }
}

/// Makes an ELF file one for RISC-V.
pub fn for_another_machine(mut elf: Vec<u8>) -> Vec<u8> {
    elf[18] = 243;
    elf
}

/// Whether a command works here. Without it a test is skipped, except in CI.
pub fn has(command: &[&str]) -> bool {
    let works = Command::new(command[0])
        .args(&command[1..])
        .output()
        .is_ok_and(|output| output.status.success());
    dunnage_testkit::require(&command.join(" "), works)
}

/// The same cases on every run. `PROPTEST_CASES` asks for more.
pub fn seeded(cases: u32) -> Config {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 64,
        ..Config::default()
    }
}
