//! What large native builds need of steps: exact targets, tags, and errors that can be found.

use crate::steps::{
    BUILD, PACK, assert_no_step_runs, built_file, with_command, with_payload, with_step,
};
use crate::support::{EMPTY_KERNEL, Project, repository, unique};

fn built_for(project: &Project, arch: &str, file: &str) -> String {
    project.sh(&format!(
        "dunnage payload --arch {arch} --out ../out.tgz >&2; tar -xzOf ../out.tgz app/{file}"
    ))
}

/// A step that writes down its targets. Beside it is code for them, so that the checks pass.
fn with_told_targets(keys: &str) -> Project {
    let project = with_step(&format!(
        "[command.make]\n{keys}\ninputs = ['src']
        run = 'echo $DUNNAGE_ARCH $CUDAARCHS $GPU_TARGETS > $OUT/told'\n{KERNELS}"
    ));
    project.write("gpu/k.cu", EMPTY_KERNEL);
    project
}

const KERNELS: &str = "[kernels.k]\nsource = 'gpu/k.cu'\n[[files]]\nstep = 'k'\nto = '/app'";

#[test]
fn the_command_line_names_ptx_and_features() {
    let project = with_told_targets("");
    let arch = "gfx90a:xnack-,compute_120,sm_90a";
    assert_eq!(
        built_for(&project, arch, "told"),
        "sm_90a,compute_120,gfx90a:xnack- 90a-real;120-virtual gfx90a:xnack-"
    );
    project.sh("tar -xzOf ../out.tgz app/rocm/k-gfx90a.hsaco | grep -qa gfx90a:xnack-");

    let built = project.json(&format!("dunnage image --arch {arch}"));
    let served = &built["check"]["gpu"]["/app/cuda"];
    assert_eq!(served["sm_90"], "native", "{built}");
    assert_eq!(served["sm_120"], "jit-only");

    // Code for `sm_90a` runs on no other GPU, and plain code would.
    let name = built["name"].as_str().unwrap();
    let check = format!("dunnage check {name} --arch sm_91");
    project.try_sh(&check).expect(1, &["sm_90a"]);
}

#[test]
fn a_step_names_its_own_kind_of_code() {
    let project = with_told_targets("arch = ['compute_*', 'sm_90a', 'gfx*']");
    assert_eq!(
        built_for(&project, "sm_90,sm_120,gfx90a:xnack-", "told"),
        "sm_90a,compute_90,compute_120,gfx90a:xnack- \
         90a-real;90-virtual;120-virtual gfx90a:xnack-"
    );
}

#[test]
fn a_swap_plans_the_payload_with_the_kinds_of_code_that_were_built() {
    let project = with_told_targets("");
    project.write(
        "images/app.toml",
        "name = 'app'\npayloads = ['app']\nfront = 'front'\n",
    );
    project.write(
        "payloads/front.toml",
        "files = [{ from = 'front', to = '/' }]",
    );
    project.write("front", "1");
    let version = unique();
    project.sh(&format!(
        "VERSION={version} dunnage image --arch compute_90
        dunnage gate app:{version}-sm_90 --no-smoke --exec true
        echo 2 > front
        VERSION={version}.1 dunnage swap app:{version}-sm_90"
    ));
}

#[test]
fn a_step_for_the_cpu_does_not_run_again_for_other_gpus() {
    let project = with_step(&format!(
        "[command.first]\ninputs = ['src']\nrun = 'cp src/nonce $OUT'
        [command.make]\nuses = ['first']\nrun = 'env > $OUT/variables'\n{KERNELS}"
    ));
    project.write("gpu/k.cu", EMPTY_KERNEL);
    project.write("src/CMakeLists.txt", "set(GPU_TARGETS gfx900)");
    let variables = built_for(&project, "sm_90", "variables");
    assert!(!variables.contains("sm_90"), "{variables}");
    let other = project
        .try_sh("dunnage image --arch gfx1151")
        .expect(0, &[]);
    assert!(!other.stderr.contains("command.make: running"));
    assert!(!other.stderr.contains("command.first: running"));
    assert_no_step_runs(&project, BUILD);

    // A script among the inputs may read them.
    project.write("src/build.sh", "echo $CUDAARCHS");
    let variables = built_for(&project, "sm_90", "variables");
    assert!(variables.contains("CUDAARCHS=90-real"), "{variables}");
    project.try_sh(BUILD).expect(0, &["as (targets) changed"]);
}

/// A project whose source is `../upstream`, where `v1` is a plain tag and `v2` an annotated one.
fn with_tagged_source(revision: &str) -> Project {
    let project = with_payload(&format!(
        "files = [{{ step = 'make', to = '/app' }}]\n[source.make]\ngit = '../upstream'\n{revision}"
    ));
    project.sh("mkdir ../upstream; cd ../upstream; git init -q
        echo one > text; git add .; git commit -qm one; git tag v1
        echo two > text; git commit -qam two; git tag -am two v2");
    project
}

#[test]
fn lock_pins_the_commit_of_a_tag() {
    let project = with_tagged_source("tag = 'v1'");
    project
        .try_sh(BUILD)
        .expect(2, &["v1` is not pinned", "dunnage lock"]);
    project.sh("dunnage lock; git -C ../upstream tag -f v1; dunnage lock");
    assert_eq!(built_file(&project, "text"), "one");

    project.sh("dunnage lock --update");
    assert_eq!(built_file(&project, "text"), "two");

    project.replace("payloads/app.toml", "v1", "v3");
    project
        .try_sh("dunnage lock")
        .expect(2, &["has no tag `v3`"]);
}

#[test]
fn a_file_holds_a_tag_or_a_commit() {
    let project = with_tagged_source("tag_file = 'UPSTREAM'");
    project.write("UPSTREAM", "\u{feff}v2\r\n");
    project.sh("dunnage lock; grep -q $(git -C ../upstream rev-parse HEAD) checksums/*");
    assert_eq!(built_file(&project, "text"), "two");

    project.write("UPSTREAM", "v1\n");
    project.try_sh(BUILD).expect(2, &["v1` is not pinned"]);
    project.sh("git -C ../upstream rev-parse v1 > UPSTREAM");
    assert_eq!(built_file(&project, "text"), "one");

    for (text, complaint) in [
        ("v1\nv2\n", "must hold one tag"),
        ("v*", "cannot be the name"),
    ] {
        project.write("UPSTREAM", text);
        project.try_sh("dunnage lock").expect(2, &[complaint]);
    }
}

#[test]
fn a_patch_applies_beside_the_git_file_of_a_submodule() {
    let project = with_payload(
        "files = [{ step = 'make', from = 'text', to = '/app/' }]
        [source.make]\npath = 'source.tar'\npatches = ['patch']",
    );
    project.write("../source/.git", "gitdir: ../.git/modules/source\n");
    project.write("../source/text", "old\n");
    project.write("patch", "--- a/text\n+++ b/text\n@@ -1 +1 @@\n-old\n+new\n");
    project.sh("tar -C ../source -cf source.tar .");
    assert_eq!(built_file(&project, "text"), "new");
}

fn with_cmake(script: &str) -> Project {
    let project = with_step(&format!(
        "[command.make]\ninputs = ['src']\nrun = '''\n{script}'''"
    ));
    let toolchain = "toolchain = ['@nvcc', 'cmake=4', 'ninja']\ninputs =";
    project.replace("payloads/app.toml", "inputs =", toolchain);
    let pins = repository().join("examples/cmake-cuda/checksums");
    project.sh(&format!("cp -r '{}' .; dunnage lock", pins.display()));
    project
}

#[test]
fn cmake_installs_libraries_in_one_folder_whatever_the_hosts_distribution() {
    let project = with_cmake(
        "cmake -S src -B first -G Ninja -DCMAKE_INSTALL_PREFIX=/usr
        cmake -S src -B second -G Ninja -DCMAKE_INSTALL_LIBDIR=own
        cat first/folder second/folder > $OUT/folders",
    );
    project.write(
        "src/CMakeLists.txt",
        r#"cmake_minimum_required(VERSION 3.24)
        project(app C)
        include(GNUInstallDirs)
        file(WRITE ${CMAKE_BINARY_DIR}/folder "${CMAKE_INSTALL_LIBDIR};")"#,
    );
    assert_eq!(built_file(&project, "folders"), "lib;own;");
}

#[test]
fn nvcc_takes_a_source_whose_name_has_spaces_and_signs() {
    let project = with_cmake("nvcc -arch=sm_90 -c src/*.cu -o 'a b.o'; nm 'a b.o' > $OUT/symbols");
    project.write("src/my kernel (2); v1.cu", EMPTY_KERNEL);
    assert!(built_file(&project, "symbols").contains("T nothing"));
}

/// CMake blanks the build's run path when it installs, which would leave that path's length.
#[test]
fn what_cmake_installs_does_not_depend_on_the_builds_folder() {
    let project = with_cmake(
        "for options in -DAS_CUDA=ON -DCMAKE_NINJA_FORCE_RESPONSE_FILE=1 '-DCMAKE_INSTALL_RPATH=$ORIGIN'; do
            rm -rf short a-much-longer-name-than-that
            for folder in short a-much-longer-name-than-that; do
                cmake -S src -B $folder -G Ninja $options
                cmake --build $folder
                $folder/app
                cmake --install $folder --prefix $folder/installed
            done
            test \"$(cat short/installed/* | sha256sum)\" = \"$(cat a-much*/installed/* | sha256sum)\"
        done
        short/installed/app
        readelf -d short/installed/app | grep -o 'runpath.*' > $OUT/path",
    );
    project.write(
        "src/CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.24)
        project(app C)
        add_link_options(-Wl,--build-id)
        add_library(inner SHARED inner.c)
        add_library(outer SHARED outer.c)
        add_executable(app app.c)
        target_link_libraries(outer PRIVATE inner)
        target_link_libraries(app PRIVATE outer -Wl,-rpath,/own)
        if(AS_CUDA)
            enable_language(CUDA)
            set_target_properties(outer PROPERTIES LINKER_LANGUAGE CUDA CUDA_ARCHITECTURES 90)
        endif()
        install(TARGETS app outer inner DESTINATION .)",
    );
    project.write("src/inner.c", "int inner(void) { return 0; }");
    project.write(
        "src/outer.c",
        "int inner(void); int outer(void) { return inner(); }",
    );
    project.write(
        "src/app.c",
        "int outer(void); int main(void) { return outer(); }",
    );
    assert_eq!(built_file(&project, "path"), "runpath: [$ORIGIN:/own]");
}

#[test]
fn what_cmake_lacked_gets_a_hint() {
    let fetching = "error: could not find git for clone of zlib-populate\n  FetchContent.cmake:1";
    let finding = "-- Could NOT find OpenMP\nCMake Error:\n  Could NOT find Git (missing: X)";
    for (said, hint) in [
        (fetching, "the name that FetchContent_Declare has"),
        (finding, "the package that has Git to `toolchain`"),
    ] {
        let project = with_command("cat src/said; exit 1");
        project.write("src/said", said);
        project.try_sh(BUILD).expect(3, &[hint]);
    }
}

#[test]
fn the_compilers_error_is_shown_when_cmake_finds_it_broken() {
    let project = with_cmake(
        "cmake -S src -B build -G Ninja -DCMAKE_C_FLAGS=-includelost.h || { seq 40; exit 1; }",
    );
    project.write(
        "src/CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.24)\nproject(app C)",
    );
    let error = "fatal error: 'lost.h' file not found";
    project.try_sh(BUILD).expect(3, &[error]);
}

#[test]
fn the_error_is_shown_however_many_warnings_follow_it() {
    for warnings in [40, 20_000] {
        let project = with_command(&format!(
            "cc -c src/main.c || seq -f 'other.c:%g: warning: an unused variable' {warnings}; exit 1"
        ));
        project.write("src/main.c", "#include \"../include/value.h\"\n");
        project.write("include/value.h", "");
        let hint = "`include/value.h` is in the project, but is not an input";
        let last = format!("other.c:{warnings}: warning");
        project
            .try_sh(PACK)
            .expect(3, &["fatal error: '../include/value.h'", &last, hint]);
    }
}
