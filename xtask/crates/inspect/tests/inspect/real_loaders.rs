//! The model against glibc's and musl's own loaders, on generated graphs of libraries.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::process::Command;

use dunnage_inspect::{CheckOptions, check, closure};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use proptest::{collection::vec, option, sample::select};

use crate::support::*;

const LIBRARIES: usize = 3;
const FOLDERS: [&str; 4] = ["/a", "/b", "/app/lib", SYSTEM];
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
const MAIN: &str = r#"
    #define _GNU_SOURCE
    #include <link.h>
    #include <stdio.h>
    static int show(struct dl_phdr_info *info, size_t size, void *data) { return puts(info->dlpi_name) < 0; }
    int main() { return dl_iterate_phdr(show, 0); }"#;

/// How a file is linked.
#[derive(Clone, Debug)]
struct Links {
    needs: Vec<usize>,
    search_path: Vec<&'static str>,
    is_runpath: bool,
    shuns_defaults: bool,
}

#[derive(Clone, Debug)]
struct Library {
    number: usize,
    folder: &'static str,
    links: Links,
    flaw: Option<Flaw>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    OldVersion,
    NoSymbol,
    OtherMachine,
    NotElf,
    /// No flaw, but the file lies elsewhere, which moves no `$ORIGIN`.
    BehindLink,
}

#[derive(Clone, Debug)]
struct Graph {
    main: Links,
    libraries: Vec<Library>,
    environment: Vec<&'static str>,
    /// The folders for `ld.so.cache`, or for musl's path file.
    configured: Option<Vec<&'static str>>,
}

fn links() -> impl Strategy<Value = Links> {
    (
        vec(0..LIBRARIES, 0..3),
        vec(select(&SEARCHED[..]), 0..4),
        any::<bool>(),
        prop::bool::weighted(0.1),
    )
        .prop_map(|(needs, search_path, is_runpath, shuns_defaults)| Links {
            needs,
            search_path,
            is_runpath,
            shuns_defaults,
        })
}

fn graphs() -> impl Strategy<Value = Graph> {
    let flaws = select(
        &[
            Flaw::OldVersion,
            Flaw::NoSymbol,
            Flaw::OtherMachine,
            Flaw::NotElf,
            Flaw::BehindLink,
        ][..],
    );
    let library = (
        0..LIBRARIES,
        select(&FOLDERS[..]),
        links(),
        option::weighted(0.25, flaws),
    )
        .prop_map(|(number, folder, links, flaw)| Library {
            number,
            folder,
            links,
            flaw,
        });
    let folders = || vec(select(&FOLDERS[..]), 0..3);
    (
        links(),
        vec(library, 6..11),
        folders(),
        option::of(folders()),
    )
        .prop_map(|(main, libraries, environment, configured)| {
            let main = Links {
                needs: [vec![0], main.needs].concat(),
                shuns_defaults: false,
                ..main
            };
            Graph {
                main,
                libraries,
                environment,
                configured,
            }
        })
}

/// Makes the files of a graph. Each is linked against sound libraries, which are then left behind.
struct Workshop {
    sound: Root,
    compiler: &'static str,
}

impl Workshop {
    fn new(compiler: &'static str) -> Self {
        let sound = Root::empty();
        for n in 0..LIBRARIES {
            let versions = sound.versions(&format!("V1 {{}}; V2 {{ f{n}; }} V1;"));
            sound.library(
                &format!("/lib{n}.so"),
                &format!("void f{n}() {{}}"),
                &["-nostdlib", &versions],
            );
        }
        sound.compile(compiler, "/main.o", MAIN, &["-c"]);
        Self { sound, compiler }
    }

    fn link(&self, links: &Links, source: &str, flags: &[&str]) -> Vec<u8> {
        let uses = links
            .needs
            .iter()
            .enumerate()
            .map(|(i, n)| format!("void f{n}(); void *use{i} = f{n};"));
        let mut more: Vec<_> = links.needs.iter().map(|n| format!("/lib{n}.so")).collect();
        let tags = if links.is_runpath {
            "enable"
        } else {
            "disable"
        };
        let search_path = links.search_path.join(":");
        more.extend(
            (!search_path.is_empty())
                .then(|| format!("-Wl,--{tags}-new-dtags,-rpath,{search_path}")),
        );
        more.extend(links.shuns_defaults.then(|| "-Wl,-z,nodefaultlib".into()));
        let flags: Vec<_> = flags
            .iter()
            .copied()
            .chain(more.iter().map(String::as_str))
            .collect();
        self.sound.compile(
            self.compiler,
            "/out",
            &(uses.collect::<String>() + source),
            &flags,
        );
        self.sound.read("/out")
    }

    fn build(&self, graph: &Graph, root: &Root) {
        root.write("/app/bin/main", self.link(&graph.main, "", &["/main.o"]));
        let mut taken = BTreeSet::new();
        for Library {
            number: n,
            folder,
            links,
            flaw,
        } in &graph.libraries
        {
            let path = format!("{folder}/lib{n}.so");
            if !taken.insert(path.clone()) {
                continue;
            }
            let links = Links {
                needs: links
                    .needs
                    .iter()
                    .copied()
                    .filter(|need| need != n)
                    .collect(),
                ..links.clone()
            };
            let script = if *flaw == Some(Flaw::OldVersion) {
                "V1 { f?; };"
            } else {
                "V1 {}; V2 { f?; } V1;"
            };
            let source = if *flaw == Some(Flaw::NoSymbol) {
                String::new()
            } else {
                format!("void f{n}() {{}}")
            };
            let flags = [
                "-shared",
                "-nostdlib",
                &format!("-Wl,-soname,lib{n}.so"),
                &self.sound.versions(script),
            ];
            let bytes = self.link(&links, &source, &flags);
            match flaw {
                // musl does not look at the machine, and would run such code.
                Some(Flaw::OtherMachine) if self.compiler == "cc" => {
                    root.write(&path, for_another_machine(bytes))
                }
                Some(Flaw::NotElf) => root.write(&path, "text ".repeat(200)),
                Some(Flaw::BehindLink) => {
                    root.write(&format!("/store{path}"), bytes);
                    root.link(&path, &format!("/store{path}"));
                }
                _ => root.write(&path, bytes),
            }
        }
    }
}

/// The verdicts must agree and, where the program starts, so must the files that were loaded.
fn compare(
    compiler: &'static str,
    loader: &str,
    base: impl Fn() -> Root,
    configure: impl Fn(&Root, &[&str]),
) {
    let (workshop, started, refused) = (Workshop::new(compiler), Cell::new(0), Cell::new(0));
    let outcome = TestRunner::new(seeded(48)).run(&graphs(), |graph| {
        let root = base();
        workshop.build(&graph, &root);
        graph
            .configured
            .iter()
            .for_each(|folders| configure(&root, folders));
        let search_path = graph.environment.join(":");
        let mut command = Command::new("unshare");
        command
            .args(["--map-root-user", "--root"])
            .arg(root.path())
            .args([loader, "/app/bin/main"]);
        let real = command
            .env("LD_LIBRARY_PATH", &search_path)
            .output()
            .unwrap();

        let (tree, env) = (root.facts(), vec![format!("LD_LIBRARY_PATH={search_path}")]);
        let options = CheckOptions {
            env,
            payload: Some(strings(&["/app/bin/main"])),
            ..plain()
        };
        let report = check(&tree, &options);
        let said = String::from_utf8_lossy(&real.stderr);
        prop_assert_eq!(
            report.passed(),
            real.status.success(),
            "{}\n{}",
            said,
            report.to_text()
        );
        let count = if report.passed() { &started } else { &refused };
        count.set(count.get() + 1);
        if report.passed() {
            let generated = |paths: &mut dyn Iterator<Item = &str>| -> BTreeSet<_> {
                paths
                    .filter(|path| path.ends_with(".so"))
                    .map(|path| tree.locate(path))
                    .collect()
            };
            let modelled = closure(&tree, "/app/bin/main", &options).unwrap();
            let loaded = String::from_utf8(real.stdout).unwrap();
            prop_assert_eq!(
                generated(&mut modelled.iter().map(String::as_str)),
                generated(&mut loaded.lines())
            );
        }
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
    assert!(
        started.get() >= 5 && refused.get() >= 5,
        "{started:?} started and {refused:?} were refused"
    );
}

const IN_A_NEW_ROOT: [&str; 5] = ["unshare", "--map-root-user", "--root", "/", "true"];

#[test]
fn the_model_agrees_with_glibc() {
    if has(&IN_A_NEW_ROOT) {
        compare("cc", glibc_loader(), Root::with_glibc, |root, folders| {
            root.write("/etc/ld.so.conf", folders.join("\n"));
            run(Command::new("unshare")
                .args(["--map-root-user", "/sbin/ldconfig", "-X", "-r"])
                .arg(root.path()));
        });
    }
}

#[test]
fn the_model_agrees_with_musl() {
    if has(&IN_A_NEW_ROOT) && has(&["musl-gcc", "--version"]) {
        let name = format!("ld-musl-{}", std::env::consts::ARCH);
        let loader = format!("/lib/{name}.so.1");
        let base = || {
            let root = Root::empty();
            root.write(&loader, std::fs::read(&loader).unwrap());
            root
        };
        compare("musl-gcc", &loader, base, |root, folders| {
            root.write(&format!("/etc/{name}.path"), folders.join("\n"))
        });
    }
}
