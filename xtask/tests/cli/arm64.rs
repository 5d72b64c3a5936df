//! Cross-builds for linux/arm64, run under qemu-user.

use std::net::TcpListener;

use dunnage_testkit::have;
use serde_json::{Value, json};

use crate::repository::{built_checkout, checkout, models};
use crate::support::{APP_IMAGE, Project};

const BOTH: &str = "--platform linux/amd64,linux/arm64";

/// Unpacks each image of the index `oci:../index:t` to `../ARCHITECTURE`.
fn unpack_both(project: &Project) {
    project.sh("for arch in amd64 arm64; do
            dunnage copy oci:../index:t oci:../images:$arch --platform linux/$arch
            umoci raw unpack --rootless --image ../images:$arch ../$arch
        done");
}

#[test]
fn cargo_and_command_steps_build_for_the_image_and_their_tools_for_the_host() {
    if !have("umoci") || !have("qemu-aarch64") {
        return;
    }
    let project = checkout(Project::with_toolchains());
    project.sh("rm images/*");
    project.write(
        "images/app.toml",
        APP_IMAGE.replace("['app']", "['glibc', 'app']"),
    );
    project.write(
        "payloads/app.toml",
        r#"
        [command.native]
        inputs = ["native"]
        run = """
        build-cc -o generate native/generate.c
        ./generate > greeting.h
        c++ -O2 -I. -static-libstdc++ -o "$OUT/native" native/main.cpp
        strip "$OUT/native"
        """
        [cargo.rusty]
        manifest = "rusty/Cargo.toml"

        [[files]]
        step = "native"
        to = "/bin"
        [[files]]
        step = "rusty"
        to = "/bin"
        "#,
    );
    project.write(
        "native/generate.c",
        "#include <stdio.h>\nint main() { puts(\"#define GREETING \\\"thrown\\\"\"); }\n",
    );
    project.write(
        "native/main.cpp",
        r#"#include <iostream>
        #include <stdexcept>
        #include "greeting.h"
        int main() {
            try { throw std::runtime_error(GREETING); }
            catch (const std::exception &error) { std::cout << error.what() << '\n'; }
        }"#,
    );
    let manifest = "[package]\nname = 'rusty'\nversion = '0.1.0'\nedition = '2024'\n[workspace]\n";
    project.write("rusty/Cargo.toml", manifest);
    project.write(
        "rusty/build.rs",
        r#"fn main() { println!("cargo::rustc-env=BUILT_ON={}", std::env::consts::ARCH); }"#,
    );
    project.write(
        "rusty/src/main.rs",
        r#"fn main() { println!("{} {}", env!("BUILT_ON"), std::env::consts::ARCH); }"#,
    );
    project.sh("cd rusty; cargo generate-lockfile --offline");

    project.sh(&format!(
        "dunnage lock; dunnage image --arch cpu {BOTH} --to oci:../index:t"
    ));
    unpack_both(&project);
    let printed = project.sh("for program in native rusty; do
            qemu-aarch64 -L ../arm64 ../arm64/bin/$program
        done");
    assert_eq!(printed, "thrown\nx86_64 aarch64");
}

/// Starts the image that is unpacked in `../FOLDER`, and returns its answer to a chat with each of
/// the `models`, and its log. The kernel cannot start an arm64 program by itself, so the runner is
/// put behind a script.
fn chats(project: &Project, folder: &str, launcher: &str, names: &[&str]) -> (Vec<Value>, String) {
    let runner = format!("../{folder}/usr/lib/ollama/llama-server");
    project.sh(&format!("mv {runner} {runner}.real"));
    let script = format!("#!/bin/sh\nexec {launcher} \"$0.real\" \"$@\"\n");
    project.write_program(&runner, script);

    let address = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
    let address = address.unwrap();
    let mut asking = String::new();
    for model in names {
        let request = json!({
            "model": model,
            "messages": [{"role": "system", "content": ""}, {"role": "user", "content": "Tell a story."}],
            "stream": false,
            "options": {"temperature": 0, "num_predict": 16, "num_ctx": 256},
        });
        asking += &format!("curl -sS http://{address}/api/chat -d '{request}'; echo\n");
    }
    let printed = project.sh(&format!(
        "OLLAMA_HOST={address} OLLAMA_MODELS=$DUNNAGE_TEST_MODELS \
            {launcher} ../{folder}/usr/bin/ollama serve > ../log 2>&1 &
        trap \"kill $!; wait\" EXIT
        curl -fs --retry 60 --retry-connrefused --retry-delay 1 http://{address}/api/version >&2
        {asking}"
    ));
    let answers = printed.lines().filter(|line| !line.is_empty());
    let answers = answers.map(|line| serde_json::from_str(line).expect(line));
    (answers.collect(), project.read("../log"))
}

/// `../mixed.gguf`, with weights of four, five, six and eight bits, and in BF16.
fn write_mixed_model(project: &Project) {
    let manifest = project.sh_json("cat $DUNNAGE_TEST_MODELS/manifests/*/library/smol-f16/latest");
    let weights = manifest["layers"][0]["digest"].as_str().unwrap();
    project.sh(&format!(
        "llama-quantize --token-embedding-type bf16 \
            $DUNNAGE_TEST_MODELS/blobs/{} ../mixed.gguf Q4_K_M >&2",
        weights.replace(':', "-")
    ));
}

/// It depends on every logit, so it shows an error that leaves the likeliest tokens as they were.
fn perplexity(project: &Project, folder: &str, launcher: &str) -> String {
    project.write(
        "../text",
        "Barges have carried grain and wine to the city since Roman times.",
    );
    project.sh(&format!(
        "{launcher} ../{folder}/usr/lib/ollama/llama-server \
            --model ../mixed.gguf --ctx-size 12 --perplexity ../text"
    ))
}

#[test]
fn the_arm64_image_answers_a_chat_with_the_tokens_of_the_amd64_one() {
    if models().is_none()
        || !["umoci", "qemu-aarch64", "curl", "llama-quantize"]
            .into_iter()
            .all(have)
    {
        return;
    }
    let project = built_checkout();
    let built = project.json(&format!(
        "dunnage image --arch sm_90 {BOTH} --to oci:../index:t"
    ));
    for image in built["images"].as_array().unwrap() {
        assert_eq!(
            image["check"]["served_by"]["sm_90"][0],
            "/usr/lib/ollama/cuda"
        );
    }
    unpack_both(&project);
    write_mixed_model(&project);

    // The emulated processor is that of Graviton 2.
    let emulator = format!(
        "qemu-aarch64 -cpu neoverse-n1 -L {}",
        project.outside("arm64").display()
    );
    let with_neon = perplexity(&project, "arm64", &emulator);
    assert!(with_neon.contains("PPL = "), "{with_neon}");
    assert_eq!(with_neon, perplexity(&project, "amd64", ""));

    let models = ["smol-f16", "smol"];
    let (on_amd64, _) = chats(&project, "amd64", "", &models);
    let (on_arm64, log) = chats(&project, "arm64", &emulator, &models);
    assert!(log.contains("NEON dot-product"), "{log}");
    assert_eq!(on_arm64.len(), models.len());
    for (ours, theirs) in on_arm64.iter().zip(&on_amd64) {
        assert_eq!(ours["eval_count"], 16, "{ours}\n{log}");
        assert_eq!(ours["message"], theirs["message"]);
    }
}
