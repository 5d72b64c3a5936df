//! Each kind of step makes on a builder what it makes here.

use super::{megabytes_sent, with_commands};
use crate::steps::{BUILD, with_command};
use crate::steps_cargo::HOST_LIBRARIES;
use crate::support::{APP_IMAGE, EMPTY_KERNEL, Project, unique};

/// A module in the layout of a Go proxy, in `../proxy`.
const PUBLISH_MODULE: &str = r#"
    at=../proxy/example.com/!greeting/@v; module=example.com/Greeting@v1.0.0
    mkdir -p $at ../module/$module
    echo 'module example.com/Greeting' | tee $at/v1.0.0.mod > ../module/$module/go.mod
    echo 'package greeting; const Text = "hello"' > ../module/$module/greeting.go
    echo '{"Version": "v1.0.0"}' > $at/v1.0.0.info
    cd ../module
    python3 -c 'import sys, zipfile
with zipfile.ZipFile(sys.argv[1], "w") as zip: [zip.write(name) for name in sys.argv[2:]]' \
        $at/v1.0.0.zip $module/*"#;
const GO_PROXY: &str = "export GOPROXY=file://$(realpath ../proxy) GOSUMDB=off GOFLAGS=-modcacherw";
const COMPILER_CACHE_HIT: &str = "1 of 1 objects from the compiler cache";

#[test]
#[ignore = "needs builders"]
fn compilers_make_the_same_image_and_toolchains_are_sent_once() {
    let project = Project::with_toolchains();
    // The steps' names are this run's own, and so are their caches.
    let id = unique();
    let rules =
        ["c", "rust", "go", "gpu"].map(|it| format!("{{ step = '{it}{id}', to = '/app' }}"));
    let payload = format!(
        "{HOST_LIBRARIES}
        files = [{}]
        command.c{id} = {{ inputs = ['nonce', 'a.c'], run = 'cc -g -c a.c; cc a.o -o $OUT/c' }}
        cargo.rust{id}.inputs = ['nonce']
        go.go{id}.inputs = ['nonce']
        kernels.gpu{id} = {{ inputs = ['nonce'], source = 'gpu/k.cu' }}",
        rules.join(", ")
    );
    project.write("images/app.toml", APP_IMAGE);
    project.write("payloads/app.toml", payload);
    project.write("a.c", "#include <stdio.h>\nint main() { puts(__FILE__); }");
    project.write("gpu/k.cu", EMPTY_KERNEL);
    project.write(
        "go.mod",
        "module example.com/app\ngo 1.26\nrequire example.com/Greeting v1.0.0",
    );
    let main =
        "package main\nimport \"example.com/Greeting\"\nfunc main() { print(greeting.Text) }";
    project.write("main.go", main);
    project.sh(PUBLISH_MODULE);
    project.sh(&format!(
        "{GO_PROXY}; GOMODCACHE=$(realpath ../modules) go mod tidy
        cargo init --quiet --name hello --vcs none; cargo generate-lockfile --quiet
        dunnage lock"
    ));

    let build = |options: &str| {
        project.write("nonce", unique());
        let arch = "--arch sm_90,gfx1151";
        let ran = project.try_sh(&format!("{GO_PROXY}; dunnage image {arch} {options}"));
        let ran = ran.expect(0, &[]);
        (ran.stdout.lines().last().unwrap().to_owned(), ran.stderr)
    };
    let forget_caches = format!("rm -rf $DUNNAGE_CACHE/v1/work/*{id}*");
    let steps = format!("*{id}*");

    let (there, notes) = build("--builder classic");
    assert_eq!(notes.matches("running on classic").count(), 5, "{notes}");
    assert!(megabytes_sent(&project, &steps) > 2000.0);

    // What is sent now is the caches that came back.
    let (again, notes) = build("--builder classic");
    assert_eq!(again, there);
    assert!(notes.contains(COMPILER_CACHE_HIT), "{notes}");
    let sent_again = megabytes_sent(&project, &steps);
    assert!(sent_again < 100.0, "{sent_again}");

    let (_, notes) = build("");
    assert!(notes.contains(COMPILER_CACHE_HIT), "{notes}");
    project.sh(&forget_caches);
    assert_eq!(build("").0, there);
    project.sh(&forget_caches);
}

#[test]
#[ignore = "needs builders"]
fn a_dockerfile_gives_the_same_files() {
    let dockerfile = "FROM scratch AS first
        ARG FOLDER
        COPY src /$FOLDER/
        COPY src /etc/app/
        FROM first
        COPY src/tool /last\n";
    for keys in [
        "take = ['/']",
        "stage = 'first'\ntake = ['/a[1]/link', '/a[1]/inner', '/etc']",
    ] {
        let project = with_commands(&format!(
            "files = [{{ step = 'make', to = '/app' }}]
            [dockerfile.make]
            inputs = ['src']
            env = {{ FOLDER = 'a[1]', UNUSED = '${{not}} %{{a}} template' }}
            {keys}"
        ));
        project.write("Dockerfile", dockerfile);
        project.write_program("src/tool", "tool");
        project.sh("mkdir src/inner; ln -s tool src/link; ln -s ../tool src/inner/link");

        let here = project.digest(BUILD);
        for builder in ["default", "classic"] {
            let there = format!("DUNNAGE_CACHE=../{builder} {BUILD} --builder {builder}");
            project.try_sh(&there).expect(0, &["running on", &here]);
        }
    }
}

#[test]
#[ignore = "needs builders"]
fn platforms_share_the_builders_and_give_the_same_index() {
    let project = with_commands(
        "files = [{ step = 'make', to = '/app' }]
        dockerfile.make = { inputs = ['src'], take = ['/out'] }",
    );
    project.write(
        "Dockerfile",
        "FROM scratch\nARG TARGETARCH\nCOPY src /out/$TARGETARCH\n",
    );
    let build = format!("{BUILD} --platform linux/amd64,linux/arm64");
    let here = project.digest(&build);

    // One after the other, both would take the first builder.
    let there = format!("DUNNAGE_CACHE=../other {build} --builder default --builder classic");
    let expected = ["running on default", "running on classic", &here];
    project.try_sh(&there).expect(0, &expected);
}

#[test]
#[ignore = "needs builders"]
fn go_steps_do_not_take_another_projects_cache_to_a_builder() {
    let id = unique();
    let [private, public] = ["private", "public"].map(|name| {
        let project = Project::with_toolchains();
        project.write("images/app.toml", APP_IMAGE);
        let payload = format!("files = [{{ step = '{id}', to = '/app' }}]\n[go.{id}]");
        project.write("payloads/app.toml", payload);
        project.write("go.mod", "module example.com/app\n");
        let main = format!("package main\nfunc main() {{ print(\"{name}{id}\") }}");
        project.write("main.go", main);
        project.sh("dunnage lock");
        project
    });
    let folder = format!("$DUNNAGE_CACHE/v1/work/go.{id}-*");
    let search = format!("grep -rq private{id} {folder}");
    private.sh(&format!("{BUILD}; {search}"));
    public.sh(&format!("{BUILD} --builder classic"));
    public.try_sh(&search).expect(1, &[]);
    public.sh(&format!("rm -r {folder}"));
}

#[test]
#[ignore = "needs builders"]
fn native_as_a_compilers_target_is_refused() {
    let project = with_command("echo 'int a;' > a.c; cc -march=native -c a.c -o $OUT/a.o");
    project
        .try_sh(&format!("{BUILD} --builder classic"))
        .expect(2, &["compiles for `native`"]);
}
