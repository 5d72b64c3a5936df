//! Compiles that the cache cannot track, and so must not serve.

use super::{COMPILE, LINK, Subject};
use crate::steps::{PACK, run_built};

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
