//! Other people's builds: Dockerfiles, CMake, cgo, and a cache between machines.

use dunnage_testkit::have;
use dunnage_testkit::registry::Registry;

use crate::shared_engine::{Turn, have_docker};
use crate::support::{APP_IMAGE, EMPTY_KERNEL, Project, repository, unique};

/// Defines a shell function that copies programs of the host into a folder, with their libraries.
const WITH_LIBRARIES: &str = r#"with_libraries() {
    into=$1
    shift
    mkdir -p $into/tmp
    {
        printf '%s\n' "$@"
        ldd "$@" | grep -o '/[^ ]* (' | tr -d ' ('
    } | sort -u | xargs cp --parents -L -t $into
}"#;

/// Builds an image of the installed Ollama with `docker build`.
fn build_ollama_with_docker(project: &Project, image: &str) {
    // The installed program, and not a script that stands for it.
    let prefix = project.sh("program=$(for one in $(which -a ollama); do
            head -c4 $one | grep -q ELF && readlink -f $one
        done | head -1)
        dirname $(dirname $program)");
    project.write(
        "Dockerfile",
        "FROM scratch\nCOPY root /\nENV HOME=/tmp\nENTRYPOINT [\"/bin/ollama\"]\n",
    );
    project.sh(&format!(
        r"{WITH_LIBRARIES}
        with_libraries root /bin/true
        mkdir -p root/usr/bin root/usr/lib
        rm -r root/bin
        ln -s usr/bin root/bin
        cp {prefix}/bin/ollama root/usr/bin
        cp -a {prefix}/lib/ollama root/usr/lib
        cp -a {prefix}/lib/libstdc++.so.6* {prefix}/lib/libgcc_s.so.1 root/usr/lib
        for library in $(
            ldd root/usr/bin/ollama root/usr/lib/ollama/*.so | grep -o ' /\(usr/\)\?lib[^ ]*'
        ); do
            cp --parents -L $library root
        done
        docker build -q -t {image} .
        rm -r root"
    ));
}

#[test]
fn the_real_ollama_from_docker_build_is_adopted_swapped_and_verified() {
    if !(have_docker() && have("ollama")) {
        return;
    }
    let project = Project::with_toolchains();
    let turn = Turn::take();
    let name = &turn.name;
    build_ollama_with_docker(&project, &format!("{name}:gated"));
    project.write("go.mod", "module example.com/ollama\n\ngo 1.26\n");
    project.write(
        "main.go",
        "package main\n\nvar version string\n\nfunc main() { print(\"new front \", version) }\n",
    );
    project.write("llama/ggml.c", "int native;\n");
    project.sh(&format!(
        "git init -q
        git add .
        git commit -qm one
        dunnage init docker-daemon:{name}:gated"
    ));

    let test = "docker run --rm --network none ${DUNNAGE_IMAGE#*:} --version | grep 0.24.0";
    let gate = format!(
        "dunnage gate docker-daemon:{name}:gated --library-path /usr/lib/ollama --exec '{test}'"
    );
    let swap = format!(
        "VERSION=2 dunnage swap docker-daemon:{name}:gated --to docker-daemon:{name}:swapped"
    );
    project
        .try_sh(&format!("{gate}; {swap}"))
        .expect(1, &["--commit"]);
    project
        .try_sh(&format!("{gate} --commit HEAD; {swap}"))
        .expect(0, &["/usr/bin/ollama alone", "listed, not derived"]);
    let run = format!("docker run --rm --network none {name}:swapped 2>&1");
    assert_eq!(project.sh(&run), "new front 2");
    project
        .try_sh(&format!("dunnage verify docker-daemon:{name}:swapped"))
        .expect(0, &["2 layers", "the proof holds"]);
    project
        .try_sh(&format!("echo >> llama/ggml.c; {swap}"))
        .expect(1, &["llama/ggml.c"]);

    // The same swap by hand, and one that also leaves something behind.
    let by_hand = |tag: &str, more: &str| {
        project.write(
            "../hand/Dockerfile",
            format!("FROM {name}:gated\nCOPY ollama /usr/bin/ollama\n{more}"),
        );
        project.try_sh(&format!(
            "cp /bin/true ../hand/ollama
            docker build -q -t {name}:{tag} ../hand
            dunnage verify docker-daemon:{name}:{tag} --against docker-daemon:{name}:gated"
        ))
    };
    by_hand("clean", "").expect(0, &["only /usr/bin/ollama differs"]);
    by_hand("more", "COPY ollama /usr/lib/ollama/extra\nENV A=1")
        .expect(1, &["/usr/lib/ollama/extra: added", "config Env"]);
}

#[test]
fn the_vendor_dockerfiles_get_their_targets_and_give_normalised_files() {
    if !have_docker() {
        return;
    }
    let project = Project::new();
    let turn = Turn::take();
    let name = &turn.name;

    // A stand-in for a vendor's image: its `cmake` notes how it was called.
    project.write_program(
        "../base/usr/bin/cmake",
        r#"#!/bin/sh
        umask 077
        mkdir -p /out
        echo "$*" >> /out/calls
        cat /src/native/*.txt > /out/source
        "#,
    );
    project.sh(&format!(
        "{WITH_LIBRARIES}
        with_libraries ../base /bin/sh /bin/mkdir /bin/cat /usr/bin/nproc
        tar -C ../base -c . | docker import - {name}:base"
    ));
    project.write("native/CMakeLists.txt", "declared");
    project.write("native/left-out.txt", "undeclared");
    project.write("native/k/k.cu", EMPTY_KERNEL);
    project.write("images/app.toml", APP_IMAGE);
    let payload = format!(
        "[dockerfile.make]
        stage = 'build'
        inputs = ['native/CMakeLists.txt']
        images.BASE = 'docker-daemon:{name}:base'
        env.SOURCE = 'native'
        take = ['/out']
        [[files]]
        step = 'make'
        from = 'out'
        to = '/app'

        [kernels.code]
        source = 'native/k/k.cu'
        [[files]]
        step = 'code'
        to = '/app'"
    );
    project.write("payloads/app.toml", payload);

    for (vendor, arch, flag) in [
        (
            "cuda",
            "sm_90,sm_120",
            "-DCMAKE_CUDA_ARCHITECTURES=90-real;120-real",
        ),
        ("rocm", "gfx1151", "-DAMDGPU_TARGETS=gfx1151"),
    ] {
        let dockerfile = repository().join("Dockerfiles").join(vendor);
        project.write("Dockerfile", std::fs::read(dockerfile).unwrap());
        let cache = Project::with_toolchains().cache;
        project.sh(&format!(
            "export DUNNAGE_CACHE={}
            dunnage lock
            dunnage payload --arch {arch} --out ../out.tgz
            tar -C .. -xpzf ../out.tgz",
            cache.display()
        ));

        let calls = project.read("../app/calls");
        assert!(calls.contains(flag), "{calls}");
        assert!(calls.contains("-S /src/native"), "{calls}");
        assert_eq!(
            project.sh("stat -c %a ../app/source; cat ../app/source"),
            "644\ndeclared"
        );
    }
    project.try_sh(&format!(
        "docker images -q --filter dangling=true --filter since={name}:base | xargs -r docker rmi"
    ));
}

#[test]
fn the_builder_image_builds_a_mounted_project_as_any_user() {
    if !have_docker() {
        return;
    }
    let project = Project::demo();
    let turn = Turn::take();
    let name = &turn.name;
    let root = repository().display();

    // A stand-in for Rust's image: its `cargo` sees that the sources arrived, and installs the
    // binary under test.
    let cargo = r#"#!/bin/sh -e
        test -f /source/Cargo.lock -a -f "$4/src/main.rs"
        mkdir -p "$6/bin"
        cp /built "$6/bin/dunnage"
        "#;
    project.write_program("../base/usr/bin/cargo", cargo);
    project.sh(&format!(
        "{WITH_LIBRARIES}
        with_libraries ../base /bin/sh /bin/mkdir /bin/cp /bin/rm $(command -v dunnage)
        mv ../base$(command -v dunnage) ../base/built
        tar -C ../base -c . | docker import - {name}:base
        docker build -q --build-arg BASE={name}:base \
            -f '{root}/Dockerfiles/builder' -t {name}:builder '{root}'
        chmod 777 .
        chmod -R a+rX ."
    ));

    let not_root = "$(id -u | sed s/^0$/65534/)";
    let run =
        format!("docker run --rm --network none -u {not_root} -v \"$PWD:/project\" {name}:builder");
    assert_eq!(
        project.digest(&format!("{run} image --arch cpu")),
        project.digest("dunnage image --arch cpu")
    );
}

#[test]
fn the_example_goes_from_image_to_verify_and_a_second_cache_compiles_nothing() {
    let Some(registry) = Registry::crane() else {
        return;
    };
    let project = Project::with_toolchains();
    let version = unique();
    project.sh(&format!(
        "cp -r '{}/examples/cmake-cuda/.' .",
        repository().display()
    ));
    let cache = format!("docker://{}/cache", registry.host);
    let gated = format!("example/scale:{version}-sm_90");

    let build = format!("VERSION={version} dunnage image --arch sm_90");
    let digest = project.digest(&format!("{build} --cache-to {cache}"));
    let second = project.try_sh(&format!(
        "DUNNAGE_CACHE=../second {build} --cache-from {cache}; rm -r ../second"
    ));
    let second = second.expect(
        0,
        &[
            &digest,
            "command.library: taken from the shared cache",
            "go.scale: taken from the shared cache",
        ],
    );
    for work in [
        "command.library: running",
        "go.scale: running",
        "fetching libllvm",
        "fetching cuda-nvcc",
    ] {
        assert!(!second.stderr.contains(work), "{}", second.stderr);
    }

    let turn = have_docker().then(Turn::take);
    let evidence = if turn.is_some() {
        "--allow-untested"
    } else {
        "--no-smoke --exec true"
    };
    project.sh(&format!("dunnage gate {gated} {evidence}"));
    drop(turn);
    project.append(
        "front/main.go",
        "\nfunc init() { fmt.Println(\"edited\") }\n",
    );
    let swap = format!("VERSION={version}.1 dunnage swap {gated}");
    project
        .try_sh(&format!(
            "{swap}; dunnage verify example/scale:{version}.1-sm_90"
        ))
        .expect(0, &["the proof holds"]);

    // The new Go looks up what only a newer library has. No native file changed, so no list of
    // paths would notice.
    project.append(
        "front/main.go",
        "\nfunc init() { lookUp(\"scale_warm_up\") }\n",
    );
    project.replace(
        "payloads/front.toml",
        "symbols = [",
        "symbols = [\"scale_warm_up\", ",
    );
    project
        .try_sh(&swap)
        .expect(1, &["scale_warm_up", "libscale.so.1", "not tagged"]);

    project.replace(
        "native/patches/0001-say-patched.patch",
        "\"patched\"",
        "\"other\"",
    );
    project
        .try_sh(&swap)
        .expect(1, &["native/patches/0001-say-patched.patch"]);
}

#[test]
fn architectures_that_were_built_apart_are_assembled_without_compiling() {
    let project = Project::with_toolchains();
    project.write("images/app.toml", APP_IMAGE);
    project.write(
        "payloads/app.toml",
        "[kernels.k]\nsource = 'k/k.cu'\n[[files]]\nstep = 'k'\nto = '/app'\n",
    );
    project.write("k/k.cu", EMPTY_KERNEL);

    // One of the two is already in the local cache, and must be shared all the same.
    project.sh("dunnage lock; dunnage image --arch gfx1100");
    project.sh("for arch in gfx1100 gfx1151; do
            dunnage image --arch $arch --cache-to oci:../shared
        done");

    let both = "dunnage image --arch gfx1100,gfx1151";
    let assembled = project
        .try_sh(&format!(
            "DUNNAGE_CACHE=../assembler {both} --cache-from oci:../shared"
        ))
        .expect(0, &[&project.digest(both)]);
    assert!(!assembled.stderr.contains("k.gfx1100: running"));
    assert!(!assembled.stderr.contains("k.gfx1151: running"));

    project.damage_layers("../shared");
    project
        .try_sh(&format!(
            "DUNNAGE_CACHE=../third {both} --cache-from oci:../shared"
        ))
        .expect(2, &["digest mismatch"]);
}
