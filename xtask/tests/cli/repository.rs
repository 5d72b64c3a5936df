//! This repository's own image: every target, and the real thing in Docker.

use std::path::PathBuf;
use std::sync::LazyLock;

use dunnage_testkit::registry::Registry;
use dunnage_testkit::{have, require};
use serde_json::Value;

use crate::shared_engine::{Turn, have_docker};
use crate::support::{Project, repository, unique};

/// A copy of the recipes and the runtime.
pub fn checkout(project: Project) -> Project {
    let files = "images payloads checksums runtime";
    project.sh(&format!(
        "tar -C '{}' --exclude=target -c {files} | tar -x",
        repository().display()
    ));
    project
}

/// A checkout whose cpu image is in the cache, so that tests which run side by side do not each
/// wait for the compiler's lock.
pub fn built_checkout() -> Project {
    static WARM: LazyLock<String> =
        LazyLock::new(|| checkout(Project::with_toolchains()).digest("dunnage image --arch cpu"));
    LazyLock::force(&WARM);
    checkout(Project::with_toolchains())
}

/// The Ollama model store that `cargo ci` makes.
pub fn models() -> Option<PathBuf> {
    let models = std::env::var_os("DUNNAGE_TEST_MODELS").map(PathBuf::from);
    require("DUNNAGE_TEST_MODELS", models.is_some());
    models
}

#[test]
fn every_target_builds_and_serves_what_was_asked() {
    let project = built_checkout();
    for (arch, folder) in [
        ("sm_90", "cuda"),
        ("sm_120", "cuda"),
        ("sm_90,sm_120", "cuda"),
        ("gfx1151", "rocm"),
        ("metal", "metal"),
    ] {
        let built = project.json(&format!("dunnage image --arch {arch}"));
        for target in arch.split(',') {
            assert_eq!(
                built["check"]["served_by"][target][0],
                format!("/usr/lib/ollama/{folder}"),
                "{built:#}"
            );
        }
    }
    project
        .try_sh("dunnage check maxusai/ollama:sync-0.0.0-sm_90 --arch sm_120")
        .expect(1, &["sm_120"]);

    // The first kernel refuses the original ROCr, and the second the corrected one.
    for kernel in ["6.18.4", "6.14.0"] {
        let profile = serde_json::json!({"gpus": [{"arch": "gfx1151"}], "kernel": kernel});
        project.write("../host.json", profile.to_string());
        project
            .try_sh("dunnage check maxusai/ollama:sync-0.0.0-gfx1151 --host ../host.json")
            .expect(0, &["host.json: will run"]);
    }

    let listed = project.sh("dunnage payload --arch metal --out ../mac.tgz >&2
        tar -tzf ../mac.tgz | grep -v -e /$ -e licenses");
    assert_eq!(
        listed,
        "bin/ollama\nlib/ollama/llama-server\nlib/ollama/metal/kernels.metal"
    );

    if have("skopeo") && have("umoci") {
        project.sh("dunnage copy maxusai/ollama:sync-0.0.0-gfx1151 oci:../a:t
            skopeo --insecure-policy copy -q oci:../a:t oci:../b:t");
        project.sh("umoci raw unpack --rootless --image ../b:t ../root
            test -f ../root/usr/lib/ollama/rocm/libamdhip64.so.6");
    }
}

#[test]
fn another_path_umask_core_count_and_cache_give_the_same_digest() {
    let one = built_checkout();
    let other = checkout(Project::new());
    let build = "dunnage image --arch sm_90,gfx1151";
    other.sh("chmod -R go= .
        mkdir -p '../a longer/path'
        mv ./* '../a longer/path'");
    let elsewhere = format!(
        "cd '../a longer/path'
        umask 077
        RAYON_NUM_THREADS=5 CARGO_BUILD_JOBS=3 RUSTFLAGS=-Ctarget-cpu=native {build}"
    );
    assert_eq!(one.digest(build), other.digest(&elsewhere));
}

#[test]
fn a_go_edit_is_swapped_and_a_native_edit_is_refused() {
    let project = built_checkout();
    let version = unique();
    let gated = format!("maxusai/ollama:sync-{version}-sm_90");
    project.sh(&format!(
        "VERSION={version} dunnage image --arch sm_90
        dunnage gate {gated} --no-smoke --exec true"
    ));
    project.write("runtime/kernels/README.md", "words");
    project.write("runtime/engine/tests/more.rs", "");
    project.append(
        "runtime/front/main.go",
        "\nfunc init() { println(\"edited\") }\n",
    );

    let swapped = project
        .try_sh(&format!("VERSION={version}.1 dunnage swap {gated} --json"))
        .expect(0, &["runtime/front/main.go"]);
    assert_eq!(
        swapped.stderr.matches("running").count(),
        1,
        "{}",
        swapped.stderr
    );
    let swapped: Value = serde_json::from_str(&swapped.stdout).unwrap();
    assert_eq!(
        swapped["digest"],
        project.digest(&format!("VERSION={version}.1 dunnage image --arch sm_90"))
    );
    project
        .try_sh(&format!(
            "dunnage verify {}",
            swapped["name"].as_str().unwrap()
        ))
        .expect(0, &["the proof holds"]);

    for file in ["runtime/kernels/kernels.cu", "runtime/engine/src/lib.rs"] {
        project.append(file, "// An edit.\n");
        project
            .try_sh(&format!("dunnage swap {gated}"))
            .expect(1, &["native inputs differ", file]);
    }
}

#[test]
fn the_cpu_image_answers_the_real_ollama_client() {
    let Some(models) = models().filter(|_| have_docker() && have("ollama")) else {
        return;
    };
    let project = built_checkout();
    let turn = Turn::take();
    let name = &turn.name;
    let models = models.display();
    project.sh(&format!(
        "dunnage image --arch cpu --to docker-daemon:{name}:1
        docker run -d --name {name} -p 127.0.0.1::11434 -v '{models}:/models:ro' {name}:1"
    ));

    let ollama = |arguments: &str| {
        project.sh(&format!(
            "export OLLAMA_HOST=$(docker port {name} 11434) HOME=$PWD
            for try in $(seq 100); do
                ollama list >&2 && break
                sleep 0.1
            done
            ollama {arguments}"
        ))
    };
    assert!(ollama("list").contains("smol:latest"));
    assert_ne!(ollama("run smol 'Say hello.' </dev/null").trim(), "");

    // The smallest GGUF file among the models.
    let model = project.sh(&format!(
        r#"ls -Sr '{models}'/blobs/* | while read -r blob; do
            if head -c4 "$blob" | grep -q GGUF; then echo "$blob"; fi
        done | head -1"#
    ));
    let gate = project.json(&format!(
        "dunnage gate docker-daemon:{name}:1 --model '{model}'"
    ));
    assert_eq!(gate["checks"]["smoke: prompt"], "passed");
    assert_eq!(gate["checks"]["smoke: self-test"], "not run");

    project.replace("images/ollama.toml", "\"Paris\"", "\"Lyon\"");
    let version = unique();
    project
        .try_sh(&format!(
            "VERSION={version} dunnage image --arch cpu
            dunnage gate maxusai/ollama:sync-{version}-cpu --model '{model}'"
        ))
        .expect(1, &["Paris", "lacks `Lyon`"]);
}

#[test]
fn the_gfx1151_image_loads_its_own_hip_and_finds_no_device() {
    if !have_docker() {
        return;
    }
    let project = built_checkout();
    let turn = Turn::take();
    let name = &turn.name;
    let list = format!(
        "docker run --rm --network none -e LD_DEBUG=files \
            --entrypoint /usr/lib/ollama/llama-server {name}:1 --list-devices"
    );
    let ran = project.try_sh(&format!(
        "dunnage image --arch gfx1151 --to docker-daemon:{name}:1; {list}"
    ));
    ran.expect(
        0,
        &[
            "calling init: /usr/lib/ollama/rocm/libamdhip64.so.6",
            "no device",
        ],
    );
}

#[test]
fn docker_pulls_and_runs_what_was_pushed() {
    let Some(registry) = Registry::distribution().filter(|_| have_docker()) else {
        return;
    };
    let project = built_checkout();
    let version = unique();
    let repository = format!("{}/maxusai/ollama", registry.host);
    let image = format!("{repository}:sync-{version}-cpu");
    let digest = project.digest(&format!(
        "VERSION={version} dunnage image --arch cpu --to docker://{repository}"
    ));
    let _turn = Turn::take();
    let pulled = project.try_sh(&format!(
        "docker pull {image}
        docker run --rm --network none {image} --version
        docker rmi {image}"
    ));
    pulled.expect(
        0,
        &[
            &format!("Digest: {digest}"),
            &format!("version is {version}"),
        ],
    );
}
