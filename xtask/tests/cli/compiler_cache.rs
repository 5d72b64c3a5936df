//! The compiler cache of `command` steps: what it saves, and that it never changes a result.

use std::os::unix::process::CommandExt;
use std::thread;
use std::time::Duration;

use dunnage_testkit::cuda_project::CudaProject;

use crate::steps::{BUILD, COMMIT, PACK, run_built};
use crate::steps_cargo::HOST_LIBRARIES;
use crate::support::{APP_IMAGE, Project, repository, unique};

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

#[test]
fn only_what_a_change_can_reach_is_compiled_again() {
    let subject = Subject::in_c(COMPILE);
    let project = &subject.project;
    assert_eq!(subject.expect_hits("0 of 2"), "1");

    project.write("src/first/new.h", "#error");
    assert_eq!(subject.expect_hits("2 of 2"), "1");

    // `-MMD` does not list a system header.
    project.write("src/second/value.h", "#define VALUE 2\n");
    assert_eq!(subject.expect_hits("1 of 2"), "2");

    project.write("src/first/value.h", "#define VALUE 3\n");
    assert_eq!(subject.expect_hits("1 of 2"), "3", "a header hides another");

    project.write("src/more.h", "#undef VALUE\n#define VALUE 4\n");
    assert_eq!(subject.expect_hits("1 of 2"), "4", "it asked for this one");

    project.sh("rm src/more.h src/first/value.h src/first/new.h");
    assert_eq!(subject.expect_hits("2 of 2"), "2", "an older state is kept");
}

#[test]
fn a_header_that_the_build_makes_and_a_variable_are_inputs_too() {
    let script = format!("sh generate; export CPATH=$(cat folder)\n{COMPILE}");
    let subject = Subject::in_c(&script);
    let project = &subject.project;
    project.write("src/folder", "a");
    project.write(
        "src/generate",
        "mkdir a b; echo '#define VALUE 5' > b/value.h\n",
    );
    assert_eq!(subject.expect_hits("0 of 2"), "1");

    project.write("src/folder", "b");
    assert_eq!(subject.expect_hits("0 of 2"), "5");
    project.append("src/generate", "echo '#define VALUE 6' > first/value.h\n");
    assert_eq!(subject.expect_hits("1 of 2"), "6");
}

#[test]
fn a_compile_gives_the_same_warnings_and_depfiles_with_a_miss_a_hit_or_no_cache() {
    let subject = Subject::in_c(
        "cc -isystem second -MD -MP -c main.c -o $OUT/main.o 2> $OUT/said
        $COMPILER_CACHE cc -Isecond -MMD -MTtarget -MF$OUT/own.d -c main.c 2> /dev/null
        cc -c -o $OUT/other.o -- other.c",
    );
    let project = &subject.project;
    project.append("src/main.c", "#warning careful\n");
    let build = |said| {
        let script = format!("{PACK}; tar -C .. -xzf ../out.tgz; sha256sum ../out.tgz");
        project.try_sh(&script).expect(0, &[said]).stdout
    };
    let cold = build("0 of 2");
    assert!(project.read("../app/said").contains("warning: careful"));
    assert!(project.read("../app/own.d").starts_with("target: main.c"));

    project.write("src/unrelated", "");
    assert_eq!(build("2 of 2"), cold);
    project.append("payloads/app.toml", "env.COMPILER_CACHE = ''\n");
    assert_eq!(build("running"), cold);
}

#[test]
fn a_header_is_noticed_even_where_nothing_spells_its_path() {
    let subject = Subject::in_c(
        "cc --sysroot=$PWD/root -Ilink/../include -c other.c -o $TMPDIR/other.o
        cc -DBOARD=board -Isecond -c main.c
        cc -o $OUT/app main.o $TMPDIR/other.o",
    );
    let project = &subject.project;
    let main = "#include <stdio.h>\nextern int value;\nint main() { printf(\"%d\", value); }";
    project.write("src/main.c", main);
    project.write("src/other.c", "#include <v.h>\nint value = V;");
    project.write("src/real/deep/unrelated", "");
    project.sh("ln -s real/deep src/link");
    for (folder, value) in [("root/usr", "1"), ("root/usr/local", "2")] {
        project.write(
            &format!("src/{folder}/include/v.h"),
            format!("#define V {value}"),
        );
        assert_eq!(run_built(project, "app/app"), value);
    }

    project.replace(
        "payloads/app.toml",
        "--sysroot=$PWD/root -Ilink/../include",
        "-Ilink/../include -Iroot/usr/include",
    );
    assert_eq!(run_built(project, "app/app"), "1");
    project.write("src/real/include/v.h", "#define V 3");
    assert_eq!(subject.expect_hits("1 of 2"), "3");

    project.append(
        "src/main.c",
        "\n#define TEXT(x) #x\n#define NAME(x) TEXT(x)\n#if __has_include(NAME(BOARD.h))\n#endif",
    );
    let reason = "`main.c` names a header by a macro";
    project.try_sh(PACK).expect(0, &[reason]);
}

#[test]
fn a_variable_that_no_compiler_reads_causes_no_miss() {
    let subject = Subject::in_c(&format!("export BUILD_ID=$(cat id)\n{COMPILE}"));
    for (id, hits) in [("1", "0 of 2"), ("2", "2 of 2")] {
        subject.project.write("src/id", id);
        subject.expect_hits(hits);
    }
}

#[test]
fn a_step_outlasts_an_upgrade_of_dunnage() {
    let subject = Subject::in_c(&format!(
        "until [ -e go ]; do touch waits; sleep 0.1; done\n{COMPILE}"
    ));
    let sources = format!("$DUNNAGE_CACHE/v1/work/command.{}-*/src/src", subject.step);
    let script = format!(
        "cp $(command -v dunnage) ../old; ../old image --arch cpu &
        until [ -e {sources}/waits ]; do kill -0 $!; sleep 0.1; done
        rm ../old; echo new > ../old; touch $(echo {sources})/go; wait $!"
    );
    subject.project.try_sh(&script).expect(0, &["0 of 2"]);
}

#[test]
fn what_cannot_be_tracked_is_compiled_each_time_and_reported() {
    let subject = Subject::in_c(COMPILE);
    let project = &subject.project;
    project.write(
        "src/other.c",
        r#"__asm__(".data\n.globl data\ndata: .incbin \"data\"");"#,
    );
    project.write(
        "src/second/value.h",
        "extern char data;\n#define VALUE data\n",
    );
    for (data, printed) in [("A", "65"), ("B", "66")] {
        project.write("src/data", data);
        let reason = "1 cannot be cached, for example as `other.c` has the assembler include";
        project.try_sh(PACK).expect(0, &[reason]);
        assert_eq!(run_built(project, "app/app"), printed);
    }
}

#[test]
fn a_tool_of_the_steps_own_that_the_compiler_may_start_rules_out_the_cache() {
    let subject = Subject::in_c(&format!("touch as; PATH=$PWD:$PATH\n{COMPILE}"));
    let said = ["2 cannot be cached", "src/as` is on PATH"];
    subject.project.try_sh(PACK).expect(0, &said);
}

#[test]
fn an_option_in_a_variable_counts_as_one_in_the_command_does() {
    let subject = Subject::with_sdk(&format!(
        "export NVCC_CCBIN=cc \"$(cat variable)\"; $COMPILER_CACHE $SDK/nvcc -c main.c; {LINK}"
    ));
    subject.write_compiler("nvcc", "cc -DVALUE=1 $SYSTEM_INCLUDES");
    for (variable, said) in [
        ("NVCC_APPEND_FLAGS=-DA -arch=native", "asks for `native`"),
        ("NVCC_PREPEND_FLAGS=-Isecond --keep", "`--keep` is given"),
        ("NVCC_PREPEND_FLAGS=-ccbin g++-9", "`g++-9` is in neither"),
        ("COMPILER_PATH=./first:./second", "names `./first`"),
        ("CCC_OVERRIDE_OPTIONS=+-g", "CCC_OVERRIDE_OPTIONS is set"),
    ] {
        subject.project.write("src/variable", variable);
        subject.project.try_sh(PACK).expect(0, &[said]);
    }

    subject
        .project
        .write("src/second/value.h", "#undef VALUE\n#define VALUE 2\n");
    subject
        .project
        .write("src/variable", "SYSTEM_INCLUDES=-Isecond");
    assert_eq!(subject.expect_hits("0 of 1"), "2");
}

#[test]
fn a_link_of_the_steps_own_counts_by_where_it_leads() {
    for command in ["link/cc", "$SDK/nvcc", "$SDK/parts-cc --parts=./link"] {
        let subject = Subject::with_sdk(&format!(
            "ln -s $SDK/$(cat version) link
            NVCC_CCBIN=link/cc $COMPILER_CACHE {command} -c main.c; {LINK}"
        ));
        subject.write_compiler("nvcc", "$NVCC_CCBIN");
        let by_option = "#!/bin/sh\nexec link/cc $(echo \"$@\" | sed 's,--parts=./link,,')";
        subject.project.write_program("../sdk/parts-cc", by_option);
        subject.write_compiler("1/cc", "cc -DVALUE=1");
        subject.write_compiler("2/cc", "cc -DVALUE=2");

        for version in ["1", "2"] {
            subject.project.write("src/version", version);
            assert_eq!(subject.expect_hits("0 of 1"), version, "{command}");
        }
    }
}

#[test]
fn a_folder_of_the_steps_own_that_a_compiler_may_read_rules_out_the_cache() {
    let subject = Subject::with_sdk(&format!(
        ". ./settings; $COMPILER_CACHE $SDK/cc $option -c main.c; {LINK}"
    ));
    let project = &subject.project;
    subject.write_compiler("cc", "cc -w -DVALUE=$(cat own/number)");
    for (settings, said) in [
        ("option=--cuda-path=own", "an option names `own`"),
        ("export ROCM_PATH=own", "an option names `own`"),
        ("option=-Fown", "the option `-Fown` is given"),
        ("export GCC_EXEC_PREFIX=own/x-", "GCC_EXEC_PREFIX is set"),
        ("export COMPILER_PATH=$SDK:", "an option names `.`"),
        ("export LD_LIBRARY_PATH=own", "leads to `own`"),
        ("export LD_LIBRARY_PATH=$SDK:", "leads to `.`"),
        ("export LD_LIBRARY_PATH='$ORIGIN'", "leads to `$ORIGIN`"),
        ("export LD_PRELOAD=own/a.so", "LD_PRELOAD is set"),
        ("export LD_AUDIT=own/a.so", "LD_AUDIT is set"),
    ] {
        project.write("src/settings", format!("option=; {settings}"));
        project.write("src/own/number", "1");
        let first = project.try_sh(PACK);
        project.write("src/own/number", "2");
        assert_eq!(run_built(project, "app/app"), "2", "{settings}");
        first.expect(0, &[said]);
    }
}

#[test]
fn a_pinned_folder_of_libraries_counts_by_where_it_leads() {
    let subject = Subject::with_sdk(&format!(
        "ln -s $SDK/$(cat version) link
        LD_LIBRARY_PATH=link:missing $COMPILER_CACHE $SDK/cc -c main.c; {LINK}"
    ));
    let project = &subject.project;
    subject.write_compiler("cc", "cc -DVALUE=$(cat link/number)");
    project.write("../sdk/1/number", "1");
    project.write("../sdk/2/number", "2");
    for (version, hits) in [("1", "0 of 1"), ("2", "0 of 1"), ("1", "1 of 1")] {
        project.write("src/version", version);
        project.append("src/first/unrelated.h", "\n");
        assert_eq!(subject.expect_hits(hits), version);
    }
}

#[test]
fn a_compiler_that_may_ask_for_the_hosts_gpu_is_not_cached() {
    let subject = Subject::with_sdk(&format!(
        "ln -s $SDK/hipcc c++; $COMPILER_CACHE $(eval echo $(cat compiler)) -MD -c main.c; {LINK}"
    ));
    let project = &subject.project;
    // The file `gpu` stands for the hardware.
    for name in ["hipcc", "nvc++"] {
        subject.write_compiler(name, "cc -w -DVALUE=$(cat gpu)");
    }
    for compiler in ["$SDK/hipcc", "./c++", "$SDK/nvc++"] {
        project.write("src/compiler", compiler);
        project.write("src/gpu", "1");
        let first = project.try_sh(PACK);
        project.write("src/gpu", "2");
        assert_eq!(run_built(project, "app/app"), "2", "{compiler}");
        first.expect(0, &["may ask for the host's"]);
    }

    project.write("src/compiler", "$SDK/hipcc --offload-arch=gfx90a");
    subject.expect_hits("0 of 1");
    project.write("src/unrelated", "");
    subject.expect_hits("1 of 1");
}

#[test]
fn what_a_script_writes_among_the_wrappers_is_not_pinned() {
    let subject = Subject::with_sdk(&format!(
        "cp own $WORK/bin/$(cat name); NVCC_CCBIN=c++ $COMPILER_CACHE $SDK/nvcc -c main.c; {LINK}"
    ));
    subject.write_compiler("nvcc", "cc -DVALUE=1");
    subject.project.write_program("src/own", "#!/bin/sh");
    for (name, said) in [
        ("c++", "c++` is in neither"),
        ("ptxas", "ptxas` is on PATH"),
    ] {
        subject.project.write("src/name", name);
        subject.project.try_sh(PACK).expect(0, &[said]);
    }
}

#[test]
fn an_object_that_another_compile_left_is_not_kept() {
    let subject = Subject::in_c(
        "cc -Isecond -c main.c; cc -Ifirst -c main.c -oresult; cc -o $OUT/app result",
    );
    subject
        .project
        .write("src/first/value.h", "#define VALUE 2");
    for hits in ["0 of 2", "1 of 2"] {
        subject.project.write("src/unrelated", hits);
        assert_eq!(subject.expect_hits(hits), "2");
    }
}

#[test]
fn a_folder_with_a_space_in_a_list_of_folders_is_searched() {
    let subject = Subject::in_c(&format!("CPATH='my code:second' cc -c main.c; {LINK}"));
    assert_eq!(subject.expect_hits("0 of 1"), "1");
    subject
        .project
        .write("src/my code/value.h", "#define VALUE 2");
    assert_eq!(subject.expect_hits("0 of 1"), "2");
}

#[test]
fn an_input_that_no_list_would_show_rules_out_the_cache() {
    let subject = Subject::with_sdk(&format!(". ./compile; {LINK}"));
    subject.write_compiler("hipcc", "cc -DVALUE=1");
    subject
        .project
        .write("src/value.h", "#define NAME <stdio.h>\n#include NAME\n");
    for (compile, said) in [
        (
            "$COMPILER_CACHE $SDK/hipcc -MD --offload-arch=gfx90a",
            "names a header by a macro",
        ),
        ("cc -Isecond -DWHEN=__TIMESTAMP__", "holds `__TIMESTAMP__`"),
        (
            "mkdir second/value.h.gch; cc -Isecond",
            "is a precompiled header",
        ),
    ] {
        subject
            .project
            .write("src/compile", format!("{compile} -c main.c"));
        subject.project.try_sh(PACK).expect(0, &[said]);
    }
}

#[test]
fn a_damaged_entry_is_a_miss() {
    let subject = Subject::in_c(COMPILE);
    subject.expect_hits("0 of 2");
    for damage in ["truncate -s -9", "sed -i 1s/stderr.:./\\&X/"] {
        let objects = subject.objects();
        let script = format!("{damage} {objects}/*; echo >> src/unrelated");
        subject.project.sh(&script);
        assert_eq!(subject.expect_hits("0 of 2"), "1", "{damage}");
    }
}

#[test]
fn another_folder_gets_the_objects_that_do_not_hold_the_path() {
    // With `cache = true`, each project's step runs in a folder of its own.
    let script = r#"cc -g -isystem "$PWD/second" -c "$PWD/main.c"
        cc -D__FILE__="\"$PWD\"" -w -c other.c
        cc -o $OUT/app main.o; grep -q "$PWD" other.o"#;
    let subject = Subject::in_c(script);
    let elsewhere = Project::with_toolchains();
    subject.write_c(&elsewhere, script);
    elsewhere.write("src/unrelated", "");

    let shared = format!("oci:{}", elsewhere.outside("shared").display());
    for project in [&subject.project, &elsewhere] {
        project.append("payloads/app.toml", "cache = true\n");
    }
    let first = format!("{PACK} --cache-to {shared}");
    subject.project.try_sh(&first).expect(0, &["0 of 2"]);

    let report = elsewhere.json(&format!("{BUILD} --cache-from {shared}"));
    let what = format!("1 of the objects of command.{}", subject.step);
    let expected = serde_json::json!({ "what": what, "from": "shared_cache" });
    assert_eq!(report["reused"][0], expected);
}

#[test]
fn a_release_takes_hits_and_has_the_digest_of_a_build_without_the_cache() {
    let subject = Subject::in_c(COMPILE);
    let project = &subject.project;
    subject.expect_hits("0 of 2");
    project.append("src/other.c", "int more;\n");
    let release = format!(
        "({COMMIT}) >&2; dunnage payload --arch cpu --release --out ../out.tgz >&2
        sha256sum ../out.tgz"
    );
    let warm = project.try_sh(&release).expect(0, &["1 of 2 objects"]);

    project.append("payloads/app.toml", "env.COMPILER_CACHE = ''\n");
    let plain = project.try_sh(&release).expect(0, &["running"]);
    assert!(!plain.stderr.contains("objects"), "{}", plain.stderr);
    assert_eq!(warm.stdout, plain.stdout);
}

#[test]
fn a_build_that_is_killed_goes_on_where_it_stopped() {
    let script = format!("cc -Ifirst -isystem second -MMD -c main.c; sh pause\n{COMPILE}");
    let subject = Subject::in_c(&script);
    let project = &subject.project;
    project.write("src/pause", "sleep 600");
    let mut shell = project.shell(&format!("exec {BUILD} 2>/dev/null"));
    let mut build = shell.process_group(0).spawn().unwrap();
    while project
        .try_sh(&format!("ls {}/*", subject.objects()))
        .status
        != 0
    {
        assert!(build.try_wait().unwrap().is_none());
        thread::sleep(Duration::from_millis(100));
    }
    build.kill().unwrap();
    build.wait().unwrap();

    project.write("src/pause", "");
    assert_eq!(subject.expect_hits("2 of 3"), "1");
}

#[test]
fn objects_travel_in_a_shared_cache_even_from_a_build_that_failed() {
    let subject = Subject::in_c(COMPILE);
    let project = &subject.project;
    let caches = "--cache-from oci:../shared --cache-to oci:../shared";
    let on_new_machine = format!("rm -rf {}; {BUILD} {caches}", subject.objects());

    project.write("src/other.c", "wrong");
    project.try_sh(&on_new_machine).expect(3, &["0 of 1"]);
    project.write("src/other.c", "int right;");
    let ran = project.try_sh(&on_new_machine).expect(0, &["1 of 2"]);
    // The image's tag is worth a note, and those of the cache's entries are not.
    let moves = ran.stderr.matches("moved the tag").count();
    assert_eq!(moves, 1, "{}", ran.stderr);

    // This one never comes to `other.c`, and must not drop it.
    project.append("src/main.c", "int more;");
    project.replace("payloads/app.toml", "$name.c;", "$name.c; false;");
    let only_writing = on_new_machine.replace("--cache-from oci:../shared", "");
    project.try_sh(&only_writing).expect(3, &["0 of 1"]);
    project.replace("payloads/app.toml", " false;", "");
    project.try_sh(&on_new_machine).expect(0, &["2 of 2"]);
}

#[test]
fn an_object_of_a_compiler_that_changed_during_the_build_is_never_a_hit() {
    let subject = Subject::with_sdk(&format!(
        ". ./before; $COMPILER_CACHE $SDK/cc -c main.c; . ./after; {LINK}"
    ));
    let project = &subject.project;
    let build = format!("{BUILD} --cache-from oci:../shared --cache-to oci:../shared");
    let sources = format!("$DUNNAGE_CACHE/v1/work/command.{}-*/src/src", subject.step);
    let kill =
        format!("until [ -e {sources}/compiled ]; do kill -0 $!; sleep 0.1; done; kill -9 $!");

    for (after, end) in [("false", ""), ("sleep 600", &kill)] {
        project.append("src/main.c", "\n");
        project.write(
            "src/before",
            "until [ -e go ]; do touch waits; sleep 0.1; done",
        );
        project.write("src/after", format!("touch compiled; {after}"));
        project.sh(&format!(
            "{build} >&2 &
            until [ -e {sources}/waits ]; do kill -0 $!; sleep 0.1; done
            sed -i s/=1/=2/ ../sdk/cc; touch $(echo {sources})/go
            {end}
            wait; sed -i s/=2/=1/ ../sdk/cc"
        ));

        project.write("src/before", "");
        project.write("src/after", "");
        project.try_sh(&build).expect(0, &["0 of 1"]);
        assert_eq!(run_built(project, "app/app"), "1", "{after}");
    }
}

#[test]
fn a_build_that_fails_keeps_what_an_earlier_one_shared() {
    let subject = Subject::in_c(". ./compile");
    let project = &subject.project;
    let caches = "--cache-from oci:../shared --cache-to oci:../shared";
    let on_new_machine = format!("rm -rf {}; {BUILD} {caches}", subject.objects());
    for (names, hits) in [
        ("main", "0 of 1"),
        ("other", "0 of 1"),
        ("main other", "2 of 2"),
    ] {
        let compile = format!("for name in {names}; do cc -Isecond -c $name.c; done; false");
        project.write("src/compile", compile);
        project.try_sh(&on_new_machine).expect(3, &[hits]);
    }
}

#[test]
fn the_name_of_a_shared_object_is_forgotten_with_the_object() {
    let subject = Subject::in_c(COMPILE);
    let objects = subject.objects();
    let share_and_fetch = format!(
        "echo >> src/main.c; echo >> src/other.c; {BUILD} --cache-to oci:../shared; rm -r {objects}
        echo >> src/unrelated; {BUILD} --cache-from oci:../shared"
    );
    let is_named = "grep -rqFf ../names $DUNNAGE_CACHE/v1/memo/objects-fetched";
    let project = &subject.project;
    project.sh(&format!(
        "{share_and_fetch}; ls {objects} > ../names; {is_named}"
    ));
    project.sh(&share_and_fetch);
    project.try_sh(is_named).expect(1, &[]);
}

/// The list that a GPU compiler writes covers only one of its passes.
#[test]
fn a_header_of_either_pass_of_a_gpu_compiler_is_an_input() {
    let script = "flags='--offload-arch=gfx90a --cuda-host-only -nogpulib -nogpuinc'
        cc -x hip $flags -MD -c kernel.hip; cp kernel.o $OUT/object";
    let subject = Subject::in_c(script);
    let project = &subject.project;
    let kernel = r#"#ifdef __HIP_DEVICE_COMPILE__
        #include "device.h"
        #else
        #include "host.h"
        #endif"#;
    project.write("src/kernel.hip", kernel);
    project.write("src/host.h", "int host = 1;");
    project.write(
        "src/device.h",
        "__attribute__((device, used)) int device = 1;",
    );

    project.try_sh(PACK).expect(0, &["0 of 1"]);
    for (file, hits) in [
        ("device.h", "0 of 1"),
        ("host.h", "0 of 1"),
        ("other.c", "1 of 1"),
    ] {
        project.append(&format!("src/{file}"), "\nstatic int more;");
        project.try_sh(PACK).expect(0, &[hits]);
    }

    // clang names GPU code by a hash of its arguments, so the cache must add none.
    let archive = format!("{PACK}; sha256sum ../out.tgz");
    let cached = project.sh(&archive);
    project.append("payloads/app.toml", "env.COMPILER_CACHE = ''\n");
    assert_eq!(project.sh(&archive), cached);
}

#[test]
fn a_patch_to_one_kernel_compiles_one_file_and_gives_the_digest_of_a_cold_build() {
    let subject = Subject::empty();
    let project = &subject.project;
    let shape = CudaProject {
        step: &subject.step,
        instances: 1,
        rounds: 4,
    };
    shape.write(&project.root());
    project.sh(&format!(
        "cp -r '{}/examples/cmake-cuda/checksums' .; dunnage lock",
        repository().display()
    ));

    let build = "VERSION=1 dunnage image --arch sm_90a,compute_120";
    project.try_sh(build).expect(0, &["0 of 4 objects"]);
    CudaProject::patch_kernel(&project.root(), 3);
    let warm = project.try_sh(build).expect(0, &["3 of 4 objects"]);

    // The targets are those of the command line, and not the preset's.
    let check = "dunnage check example/tensors:1-sm_90-sm_120";
    let report = project.json(&format!("{check} --arch sm_90a,sm_120"));
    let served = &report["gpu"]["/usr/lib/tensors"];
    assert_eq!(served["sm_90"], "native", "{report}");
    assert_eq!(served["sm_120"], "jit-only");
    project
        .try_sh(&format!("{check} --arch sm_75"))
        .expect(1, &[]);

    // A cold build in another folder, where nvcc's processes have other numbers.
    let cold = "cache = true\nenv.COMPILER_CACHE = ''\nuses =";
    project.replace("payloads/library.toml", "uses =", cold);
    let digest = warm.stdout.lines().last().unwrap();
    project.try_sh(build).expect(0, &["running", digest]);
}
