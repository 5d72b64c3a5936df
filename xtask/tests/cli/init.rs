//! `init` on another builder's image, in a project that is shaped like a fork of Ollama.

use crate::support::Project;

const IMAGE: &str = "oci:../layout:gated";
const SWAP: &str = "VERSION=2 dunnage swap oci:../layout:gated --binary ../front";

const DOCKERFILE: &str = r#"
FROM almalinux:8 AS base
RUN dnf install -y gcc cmake

FROM base AS llama
COPY LLAMA_CPP_VERSION .
COPY llama llama
copy --chmod=644 ["docs/NOTICE.md", "./"]
RUN --mount=type=bind,source=tools/table.go,target=table.go \
    # a comment
    cmake -S llama

FROM base AS mlx
COPY MLX_VERSION \
     MLX_C_VERSION .
COPY x/mlx x/mlx
RUN <<END
from here on, no new stage
go generate ./x/mlx && cmake -S x/mlx
END

FROM base AS helper
COPY helper/main.go .
RUN go build -o /helper main.go

FROM base AS build
COPY go.mod go.sum main.go ./
COPY . .
RUN go build -o /bin/server .

FROM ubuntu:24.04
COPY --from=llama /dist /usr/lib/server
COPY --from=helper /helper /usr/lib/server/
COPY --from=build /bin/server /usr/bin/server
"#;

const NATIVE: &[&str] = &[
    "LLAMA_CPP_VERSION",
    "MLX_VERSION",
    "MLX_C_VERSION",
    "CMakePresets.json",
    "docs/NOTICE.md",
    "helper/main.go",
    "llama/compat/hooks.patch",
    "llama/kernel.cu",
    "llama/presets.json",
    "scripts/env.sh",
    "tools/table.go",
    "x/mlx/generate.go",
];
const NOT_NATIVE: &[&str] = &[
    "README.md",
    "docs/api.mdx",
    "docs/logo.png",
    "go.sum",
    "llama/README.md",
    "llama/bindings.go",
    "main.go",
    "server/routes.go",
    "server/testdata/request.json",
    "template/chat.gotmpl",
    "x/mlx/README.md",
];

/// A project beside an image whose entrypoint is `/usr/bin/server`.
fn beside_an_image() -> Project {
    let project = Project::new();
    let other = Project::demo();
    let layout = project.outside("layout");
    other.sh(&format!(
        "VERSION=1 dunnage image --arch cpu --to oci:{}:gated; printf two >> server; cp server {}",
        layout.display(),
        project.outside("front").display()
    ));
    project
}

fn fork() -> Project {
    let project = beside_an_image();
    for file in NATIVE.iter().chain(NOT_NATIVE) {
        project.write(file, "first\n");
    }
    project.write("Dockerfile", DOCKERFILE);
    project.write("go.mod", "module example.com/team/fork/v2\n\ngo 1.26\n");
    project.write("main.go", "package main\n\nfunc main() {}\n");
    project.write("version/version.go", "var Version = \"0\"\n");
    project.write("template/template.go", "//go:embed *.gotmpl\n");
    project.write("llama/bindings.go", "//go:embed *.json\n");
    project.sh("git init -q; git add .; git commit -qm one");
    project
}

#[test]
fn the_guessed_list_lets_through_the_front_and_the_documents_alone() {
    let project = fork();
    project.sh(&format!(
        "dunnage init {IMAGE}; dunnage gate {IMAGE} --commit HEAD --exec true"
    ));

    for file in NOT_NATIVE {
        project.append(file, "\n");
    }
    for file in ["new/new.go", "docs/new.png", "template/new.gotmpl"] {
        project.write(file, "new");
    }
    project.sh(SWAP);

    for file in NATIVE {
        project.write(file, "second\n");
        project.try_sh(SWAP).expect(1, &["inputs differ", file]);
        project.write(file, "first\n");
    }
    for file in [
        "NEW_VERSION",
        "new/kernel.cu",
        "template/a.h",
        "x/mlx/new.go",
    ] {
        project.write(file, "new");
        project.try_sh(SWAP).expect(1, &["inputs differ", file]);
        std::fs::remove_file(project.path(file)).unwrap();
    }
}

#[test]
fn the_program_is_named_after_its_module_and_the_next_step_is_a_gate() {
    let project = fork();
    let next = format!("next: dunnage gate {IMAGE} --commit");
    project
        .try_sh(&format!("dunnage init {IMAGE}"))
        .expect(0, &["payloads/fork.toml", "images/fork.toml", &next]);

    let payload = project.read("payloads/fork.toml");
    let stamp = "-X example.com/team/fork/v2/version.Version={version}";
    assert!(payload.contains(stamp), "{payload}");
    assert!(payload.contains("to = \"/usr/bin/server\""), "{payload}");
}

#[test]
fn with_no_program_the_recipe_is_named_after_the_entrypoint() {
    beside_an_image()
        .try_sh(&format!("dunnage init {IMAGE}"))
        .expect(0, &["images/server.toml", "--binary FILE"]);
}
