//! Which changes make a miss, and that a hit has the bytes of a compile.

use super::{COMPILE, LINK, Subject};
use crate::steps::{COMMIT, PACK, run_built};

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
fn a_folder_with_a_space_in_a_list_of_folders_is_searched() {
    let subject = Subject::in_c(&format!("CPATH='my code:second' cc -c main.c; {LINK}"));
    assert_eq!(subject.expect_hits("0 of 1"), "1");
    subject
        .project
        .write("src/my code/value.h", "#define VALUE 2");
    assert_eq!(subject.expect_hits("0 of 1"), "2");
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
