//! The model against glibc's and musl's own loaders, on generated graphs of libraries.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::process::Command;

use dunnage_inspect::{CheckOptions, Facts, check, closure};
use dunnage_store::Tree;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRunner;

use crate::support::*;

const PROGRAM: &str = "/app/bin/main";

/// Library number 0 is `lib0.so` and defines `f0`, and so on. Each may be in several folders.
const LIBRARIES: usize = 3;

/// Where libraries may lie.
const FOLDERS: [&str; 4] = ["/a", "/b", "/app/lib", SYSTEM];

/// What an RPATH or RUNPATH may name.
const SEARCHED: [&str; 7] = [
    "/a",
    "/b",
    "$ORIGIN",
    "${ORIGIN}/../lib",
    "$ORIGIN/../b",
    "/none/../a",
    "/$PLATFORMS",
];

/// Prints the path of everything that is loaded.
const PROGRAM_SOURCE: &str = r#"
    #define _GNU_SOURCE
    #include <link.h>
    #include <stdio.h>
    static int show(struct dl_phdr_info *info, size_t size, void *data) {
        return puts(info->dlpi_name) < 0;
    }
    int main() { return dl_iterate_phdr(show, 0); }"#;

/// How a file is linked.
#[derive(Clone, Debug)]
struct Linkage {
    needs: Vec<usize>,
    search_path: Vec<&'static str>,
    is_runpath: bool,
    shuns_defaults: bool,
}

#[derive(Clone, Debug)]
struct Library {
    number: usize,
    folder: &'static str,
    linkage: Linkage,
    flaw: Option<Flaw>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    OldVersion,
    NoSymbol,
    OtherMachine,
    NotElf,
    /// Not a true flaw: the file lies behind a link, whose folder is still its `$ORIGIN`.
    BehindLink,
}

#[derive(Clone, Debug)]
struct Graph {
    main: Linkage,
    libraries: Vec<Library>,
    ld_library_path: Vec<&'static str>,
    /// The folders for `ld.so.cache`, or for musl's path file.
    configured: Option<Vec<&'static str>>,
}

const FLAWS: [Flaw; 5] = [
    Flaw::OldVersion,
    Flaw::NoSymbol,
    Flaw::OtherMachine,
    Flaw::NotElf,
    Flaw::BehindLink,
];

prop_compose! {
    fn linkages()(
        needs in vec(0..LIBRARIES, 0..3),
        search_path in vec(select(&SEARCHED[..]), 0..4),
        is_runpath in any::<bool>(),
        shuns_defaults in prop::bool::weighted(0.1),
    ) -> Linkage {
        Linkage { needs, search_path, is_runpath, shuns_defaults }
    }
}

prop_compose! {
    fn libraries()(
        number in 0..LIBRARIES,
        folder in select(&FOLDERS[..]),
        mut linkage in linkages(),
        flaw in option::weighted(0.25, select(&FLAWS[..])),
    ) -> Library {
        linkage.needs.retain(|need| *need != number);
        Library { number, folder, linkage, flaw }
    }
}

prop_compose! {
    fn graphs()(
        mut main in linkages(),
        libraries in vec(libraries(), 6..11),
        ld_library_path in folders(),
        configured in option::of(folders()),
    ) -> Graph {
        // The program needs at least one library, and has to find the C library.
        main.needs.insert(0, 0);
        main.shuns_defaults = false;
        Graph { main, libraries, ld_library_path, configured }
    }
}

fn folders() -> impl Strategy<Value = Vec<&'static str>> {
    vec(select(&FOLDERS[..]), 0..3)
}

/// Makes the files of a graph.
struct Toolchain {
    /// Sound libraries to link against. They are not part of any graph.
    sdk: Root,
    compiler: &'static str,
}

impl Toolchain {
    fn new(compiler: &'static str) -> Self {
        let sdk = Root::empty();
        for n in 0..LIBRARIES {
            let source = format!("void f{n}() {{}}");
            let versions = sdk.version_script(&format!("V1 {{}}; V2 {{ f{n}; }} V1;"));
            sdk.library(&format!("/lib{n}.so"), &source, &["-nostdlib", &versions]);
        }
        sdk.compile(compiler, "/main.o", PROGRAM_SOURCE, &["-c"]);
        Self { sdk, compiler }
    }

    fn write_graph(&self, graph: &Graph, root: &Root) {
        root.write(PROGRAM, self.link(&graph.main, "", &["/main.o"]));

        let mut written = BTreeSet::new();
        for library in &graph.libraries {
            let path = format!("{}/lib{}.so", library.folder, library.number);
            if written.insert(path.clone()) {
                self.write_library(library, &path, root);
            }
        }
    }

    fn write_library(&self, library: &Library, path: &str, root: &Root) {
        let n = library.number;
        let source = match library.flaw {
            Some(Flaw::NoSymbol) => String::new(),
            _ => format!("void f{n}() {{}}"),
        };
        let versions = self.sdk.version_script(match library.flaw {
            Some(Flaw::OldVersion) => "V1 { f?; };",
            _ => "V1 {}; V2 { f?; } V1;",
        });
        let soname = format!("-Wl,-soname,lib{n}.so");
        let flags = ["-shared", "-nostdlib", &soname, &versions];
        let bytes = self.link(&library.linkage, &source, &flags);

        match library.flaw {
            // Only for glibc: musl does not look at the machine, and would run such code.
            Some(Flaw::OtherMachine) if self.compiler == "cc" => {
                root.write(path, for_another_machine(bytes));
            }
            Some(Flaw::NotElf) => root.write(path, "text ".repeat(200)),
            Some(Flaw::BehindLink) => {
                let real_path = format!("/store{path}");
                root.write(&real_path, bytes);
                root.link(path, &real_path);
            }
            _ => root.write(path, bytes),
        }
    }

    /// Compiles `source` into a file that uses the function of each library that it needs.
    fn link(&self, linkage: &Linkage, source: &str, flags: &[&str]) -> Vec<u8> {
        let mut flags: Vec<String> = strings(flags);
        let mut uses = String::new();
        for (index, n) in linkage.needs.iter().enumerate() {
            uses += &format!("void f{n}(); void *use{index} = f{n};");
            flags.push(format!("/lib{n}.so"));
        }

        if !linkage.search_path.is_empty() {
            let tag = if linkage.is_runpath {
                "--enable-new-dtags"
            } else {
                "--disable-new-dtags"
            };
            let search_path = linkage.search_path.join(":");
            flags.push(format!("-Wl,{tag},-rpath,{search_path}"));
        }
        if linkage.shuns_defaults {
            flags.push("-Wl,-z,nodefaultlib".into());
        }

        let source = uses + source;
        let flags: Vec<&str> = flags.iter().map(String::as_str).collect();
        self.sdk.compile(self.compiler, "/out", &source, &flags);
        self.sdk.read("/out")
    }
}

/// Runs generated graphs under `loader`. `new_root` makes a root that has that loader, and
/// `configure` tells it of some folders.
fn compare(
    compiler: &'static str,
    loader: &str,
    new_root: impl Fn() -> Root,
    configure: impl Fn(&Root, &[&str]),
) {
    let toolchain = Toolchain::new(compiler);
    let started = Cell::new(0);
    let refused = Cell::new(0);

    let outcome = TestRunner::new(seeded(48)).run(&graphs(), |graph| {
        let root = new_root();
        toolchain.write_graph(&graph, &root);
        if let Some(folders) = &graph.configured {
            configure(&root, folders);
        }
        if compare_one(&root, loader, &graph.ld_library_path.join(":"))? {
            started.set(started.get() + 1);
        } else {
            refused.set(refused.get() + 1);
        }
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));

    // Agreement says little unless the graphs go both ways.
    assert!(started.get() >= 5, "only {} started", started.get());
    assert!(refused.get() >= 5, "only {} were refused", refused.get());
}

/// Returns whether the program starts. The model must agree on that and, where it does start, on
/// the files that are loaded.
fn compare_one(root: &Root, loader: &str, ld_library_path: &str) -> Result<bool, TestCaseError> {
    let real = Command::new("unshare")
        .args(["--map-root-user", "--root"])
        .arg(root.path())
        .args([loader, PROGRAM])
        .env("LD_LIBRARY_PATH", ld_library_path)
        .output()
        .unwrap();
    let starts = real.status.success();

    let tree = root.facts();
    let options = CheckOptions {
        env: vec![format!("LD_LIBRARY_PATH={ld_library_path}")],
        ..payload(PROGRAM)
    };
    let report = check(&tree, &options);
    let stderr = String::from_utf8_lossy(&real.stderr);
    prop_assert_eq!(report.passed(), starts, "{}\n{}", stderr, report.to_text());

    if starts {
        let modelled = closure(&tree, PROGRAM, &options).unwrap();
        let loaded = String::from_utf8(real.stdout).unwrap();
        prop_assert_eq!(
            generated_libraries(&tree, modelled.iter().map(String::as_str)),
            generated_libraries(&tree, loaded.lines())
        );
    }
    Ok(starts)
}

/// The real paths of those of `paths` that are libraries of the graph.
fn generated_libraries<'a>(
    tree: &Tree<Facts>,
    paths: impl Iterator<Item = &'a str>,
) -> BTreeSet<Option<String>> {
    paths
        .filter(|path| path.ends_with(".so"))
        .map(|path| tree.locate(path))
        .collect()
}

#[test]
fn the_model_agrees_with_glibc() {
    if !can_change_root() {
        return;
    }
    let configure = |root: &Root, folders: &[&str]| {
        root.write("/etc/ld.so.conf", folders.join("\n"));
        root.ldconfig();
    };
    compare("cc", glibc_loader(), Root::with_glibc, configure);
}

#[test]
fn the_model_agrees_with_musl() {
    if !can_change_root() || !can_run(&["musl-gcc", "--version"]) {
        return;
    }
    let name = format!("ld-musl-{}", std::env::consts::ARCH);
    let loader = format!("/lib/{name}.so.1");
    let new_root = || {
        let root = Root::empty();
        root.write(&loader, std::fs::read(&loader).unwrap());
        root
    };
    let configure = |root: &Root, folders: &[&str]| {
        root.write(&format!("/etc/{name}.path"), folders.join("\n"));
    };
    compare("musl-gcc", &loader, new_root, configure);
}
