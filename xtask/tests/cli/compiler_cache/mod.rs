//! The compiler cache of `command` steps: what it saves, and that it never changes a result.

mod gpu;
mod hits;
mod keeping;
mod own_compilers;
mod uncached;

use crate::steps::{PACK, run_built};
use crate::steps_cargo::HOST_LIBRARIES;
use crate::support::{APP_IMAGE, Project, unique};

/// Compiles `main.c` and `other.c`, and links a program that prints `VALUE`.
const COMPILE: &str = "for name in main other; do cc -Ifirst -isystem second -MMD -c $name.c; done
    cc -o $OUT/app main.o other.o";

/// Makes that program of `main.o` alone.
const LINK: &str = "cc -o $OUT/app main.o";

const MAIN: &str = r#"#include <stdio.h>
#include <value.h>
#if __has_include("more.h")
#include "more.h"
#endif
int main() { printf("%d", VALUE); }
"#;

/// A project whose step has a name, and so a cache, that no other test has.
struct Subject {
    project: Project,
    step: String,
}

impl Subject {
    fn empty() -> Self {
        Self {
            project: Project::with_toolchains(),
            step: format!("s{}", unique()),
        }
    }

    fn in_c(script: &str) -> Self {
        let subject = Self::empty();
        subject.write_c(&subject.project, script);
        subject
    }

    fn write_c(&self, project: &Project, script: &str) {
        let step = &self.step;
        let payload = format!(
            "{HOST_LIBRARIES}\nfiles = [{{ step = '{step}', to = '/app' }}]
            [command.{step}]\ninputs = ['src']\nrun = '''cd src\n{script}'''\n"
        );
        project.write("images/app.toml", APP_IMAGE);
        project.write("payloads/app.toml", payload);
        project.write("src/main.c", MAIN);
        project.write("src/other.c", "const char *other = __FILE__;\n");
        project.write("src/first/unrelated.h", "");
        project.write("src/second/value.h", "#define VALUE 1\n");
        project.sh("dunnage lock");
    }

    /// Puts a folder in `host_paths`, which the script knows as `$SDK`.
    fn with_sdk(script: &str) -> Self {
        let subject = Self::in_c(script);
        let sdk = subject.project.outside("sdk");
        let sdk = sdk.display();
        let settings = format!("host_paths = ['{sdk}']\nenv.SDK = '{sdk}'\n");
        subject.project.append("payloads/app.toml", &settings);
        subject.write_compiler("cc", "cc -DVALUE=1");
        subject.project.write("src/value.h", "");
        subject
    }

    /// A compiler in `$SDK` that runs `command` with its arguments.
    fn write_compiler(&self, name: &str, command: &str) {
        let script = format!("#!/bin/sh\nexec {command} -I. \"$@\"\n");
        self.project
            .write_program(&format!("../sdk/{name}"), script);
    }

    /// The shell's pattern for the folder of its objects.
    fn objects(&self) -> String {
        format!("$DUNNAGE_CACHE/v1/work/objects.command.{}-*", self.step)
    }

    /// Builds, expects `hits` such as `1 of 2`, and returns what the program prints.
    #[track_caller]
    fn expect_hits(&self, hits: &str) -> String {
        let report = format!("{hits} objects from the compiler cache");
        self.project.try_sh(PACK).expect(0, &[&report]);
        run_built(&self.project, "app/app")
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        let folders = format!("$DUNNAGE_CACHE/v1/work/*command.{}-*", self.step);
        self.project.try_sh(&format!("rm -rf {folders}"));
    }
}
