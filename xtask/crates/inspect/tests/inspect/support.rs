//! Root file systems in temporary folders, with libraries from the C compiler.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use dunnage_inspect::{
    CheckOptions, Dlopen, Facts, Report, Scanner, Severity, Status, Target, check, scan_file,
};
use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Content, FileScanner, Scanned, Tree};
pub use dunnage_testkit::run;
use proptest::test_runner::{Config, RngSeed};
use tempfile::{NamedTempFile, TempDir};

/// Where the host's loader, which the tests copy, looks by default.
pub const SYSTEM: &str = "/usr/lib";

/// The linker flag for a file that finds libraries in its own folder.
pub const RUNPATH_ORIGIN: &str = "-Wl,--enable-new-dtags,-rpath,$ORIGIN";

/// An empty list of findings.
pub const NONE: [&str; 0] = [];

/// A size for the pieces of a stream that lines up with nothing in a file.
const ODD_PIECE: usize = 70_001;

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
        let libc_path = run(Command::new("cc").arg("-print-file-name=libc.so.6"));
        let libc = fs::read(libc_path.trim()).unwrap();
        let loader = fs::read(glibc_loader()).unwrap();

        let root = Self::empty();
        root.write(&format!("{SYSTEM}/libc.so.6"), libc);
        root.write(glibc_loader(), loader);
        root
    }

    /// `/app/main` needs `liba.so`, which needs `libb.so`, all in one folder.
    pub fn with_chain(main_flags: &[&str], liba_flags: &[&str]) -> Self {
        let main_flags = [&["/app/liba.so"], main_flags].concat();
        let liba_flags = [&["/app/libb.so"], liba_flags].concat();

        let root = Self::with_glibc();
        root.library("/app/libb.so", "void b() {}", &[]);
        root.library("/app/liba.so", "void b(); void a() { b(); }", &liba_flags);
        root.program("/app/main", &main_flags);
        root
    }

    /// The same, and each file finds the next.
    pub fn with_sound_chain() -> Self {
        Self::with_chain(&[RUNPATH_ORIGIN], &[RUNPATH_ORIGIN])
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// The place on the host of a path in the root. The folder for it is made.
    pub fn on_host(&self, path: &str) -> PathBuf {
        let on_host = self.path().join(path.trim_start_matches('/'));
        fs::create_dir_all(on_host.parent().unwrap()).unwrap();
        on_host
    }

    /// The file is executable.
    pub fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.on_host(path), bytes).unwrap();
        self.chmod(path, 0o755);
    }

    pub fn read(&self, path: &str) -> Vec<u8> {
        fs::read(self.on_host(path)).unwrap()
    }

    pub fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.on_host(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    pub fn link(&self, path: &str, target: &str) {
        symlink(target, self.on_host(path)).unwrap();
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.on_host(path)).unwrap();
    }

    /// Compiles C. A flag that begins with a slash is a file in the root.
    pub fn compile(&self, compiler: &str, path: &str, source: &str, flags: &[&str]) {
        let source_file = NamedTempFile::with_suffix(".c").unwrap();
        fs::write(&source_file, source).unwrap();

        let mut command = Command::new(compiler);
        command.args(["-fPIC", "-Wl,--no-as-needed,--allow-shlib-undefined"]);
        command.arg("-o").arg(self.on_host(path));
        command.arg(source_file.path());
        for flag in flags {
            if flag.starts_with('/') {
                command.arg(self.on_host(flag));
            } else {
                command.arg(flag);
            }
        }
        run(&mut command);
    }

    /// Its SONAME is its file name, unless a flag says otherwise.
    pub fn library(&self, path: &str, source: &str, flags: &[&str]) {
        let soname = format!("-Wl,-soname,{}", dunnage_store::path::file_name(path));
        self.compile("cc", path, source, &[&["-shared", &soname], flags].concat());
    }

    /// A program that does nothing.
    pub fn program(&self, path: &str, flags: &[&str]) {
        self.compile("cc", path, "int main() {}", flags);
    }

    /// Writes a version script, and returns the linker flag for it.
    pub fn version_script(&self, script: &str) -> String {
        let name = format!("/src/{}.map", Content::of(script.as_bytes()).digest.short());
        self.write(&name, script);
        format!("-Wl,--version-script,{}", self.on_host(&name).display())
    }

    /// A library with `bytes` in a section.
    pub fn library_with_section(&self, path: &str, section: &str, bytes: &[u8]) {
        self.library_with_section_and_code(path, section, bytes, "", &[]);
    }

    pub fn library_with_section_and_code(
        &self,
        path: &str,
        section: &str,
        bytes: &[u8],
        host_code: &str,
        flags: &[&str],
    ) {
        let blob = NamedTempFile::new().unwrap();
        fs::write(&blob, bytes).unwrap();
        let blob_path = blob.path().display();
        let alignment = if section == ".hip_fatbin" { 4096 } else { 8 };
        let source = format!(
            r#"__asm__(".pushsection {section},\"a\"\n"
                       ".balign {alignment}\n"
                       ".incbin \"{blob_path}\"\n"
                       ".popsection");
            {host_code}"#
        );
        self.library(path, &source, flags);
    }

    /// Writes `ld.so.cache`, with the real `ldconfig`.
    pub fn ldconfig(&self) {
        run(Command::new("unshare")
            .args(["--map-root-user", "/sbin/ldconfig", "-X", "-r"])
            .arg(self.path()));
    }

    /// Runs a program in the root, with only the variables `env`, each given as `KEY=value`.
    pub fn start(&self, program: &str, env: &[String]) -> Output {
        Command::new("env")
            .arg("-i")
            .args(env)
            .args(["/usr/bin/unshare", "--map-root-user", "--root"])
            .arg(self.path())
            .arg(program)
            .output()
            .unwrap()
    }

    /// Changes the bytes of a file.
    pub fn edit(&self, path: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = self.read(path);
        change(&mut bytes);
        self.write(path, bytes);
    }

    fn files(&self) -> Tree<HostFile> {
        disk::walk(self.path(), &|_| true).unwrap()
    }

    /// Through memory maps, as a folder gives them.
    pub fn facts(&self) -> Tree<Facts> {
        self.files().par_try_map(scan_file).unwrap()
    }

    /// Through streams, as a layer gives them.
    pub fn scanned(&self) -> Tree<Scanned<Facts>> {
        let scan = |path: &str, file: &HostFile| {
            fs::read(&file.path).map(|bytes| Scanned {
                content: Content::of(&bytes),
                facts: stream(path, &bytes, ODD_PIECE),
            })
        };
        self.files().par_try_map(scan).unwrap()
    }

    /// It also asserts that streams and maps give the same report.
    pub fn check(&self, options: &CheckOptions) -> Report {
        let scan = |path: &str, file: &HostFile| {
            fs::read(&file.path).map(|bytes| stream(path, &bytes, ODD_PIECE))
        };
        let streamed = self.files().par_try_map(scan).unwrap();

        let report = check(&self.facts(), options);
        assert_eq!(report, check(&streamed, options));
        report
    }

    pub fn failures(&self, options: &CheckOptions) -> Vec<String> {
        findings(&self.check(options), Severity::Failure)
    }

    pub fn warnings(&self, options: &CheckOptions) -> Vec<String> {
        findings(&self.check(options), Severity::Warning)
    }

    pub fn status(&self, check_name: &str, options: &CheckOptions) -> Status {
        self.check(options).statuses()[check_name]
    }
}

/// It also asserts that the report passes if, and only if, it has no failure.
pub fn findings(report: &Report, severity: Severity) -> Vec<String> {
    let with_severity = |wanted| {
        report
            .findings
            .iter()
            .filter(move |it| it.severity == wanted)
    };
    let has_no_failure = with_severity(Severity::Failure).next().is_none();
    assert_eq!(report.passed(), has_no_failure);
    with_severity(severity).map(ToString::to_string).collect()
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

pub fn payload(path: &str) -> CheckOptions {
    CheckOptions {
        payload: Some(strings(&[path])),
        ..plain()
    }
}

pub fn entrypoint(name: &str) -> CheckOptions {
    CheckOptions {
        entrypoint: Some(name.into()),
        ..plain()
    }
}

pub fn host_library(soname: &str) -> CheckOptions {
    CheckOptions {
        host_libraries: strings(&[soname]),
        ..plain()
    }
}

/// Declares that `/app/main` opens a library, and looks up symbols in it.
pub fn main_opens(library: &str, symbols: &[&str]) -> CheckOptions {
    let declared = Dlopen {
        by: "/app/main".into(),
        library: library.into(),
        symbols: strings(symbols),
    };
    CheckOptions {
        dlopen: vec![declared],
        ..plain()
    }
}

pub fn strings<C: FromIterator<String>>(items: &[&str]) -> C {
    items.iter().map(ToString::to_string).collect()
}

pub fn stream(path: &str, bytes: &[u8], piece_size: usize) -> Facts {
    let mut scanner = Scanner::begin(path, bytes.len() as u64);
    for piece in bytes.chunks(piece_size) {
        scanner.feed(piece);
    }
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
    const E_MACHINE: usize = 18;
    const EM_RISCV: u8 = 243;
    elf[E_MACHINE] = EM_RISCV;
    elf
}

/// Whether a command works here. Without it a test is skipped, except in CI.
pub fn can_run(command: &[&str]) -> bool {
    let works = Command::new(command[0])
        .args(&command[1..])
        .output()
        .is_ok_and(|output| output.status.success());
    dunnage_testkit::require(&command.join(" "), works)
}

pub fn can_change_root() -> bool {
    can_run(&["unshare", "--map-root-user", "--root", "/", "true"])
}

/// Asserts that a report passes if, and only if, the real start succeeded.
#[track_caller]
pub fn assert_agrees(case: &str, report: &Report, real: &Output) {
    let stderr = String::from_utf8_lossy(&real.stderr);
    let text = report.to_text();
    assert_eq!(
        report.passed(),
        real.status.success(),
        "{case}\n{stderr}\n{text}"
    );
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
