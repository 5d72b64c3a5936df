//! Images from plain files: one digest, the peers that read it, and bad input.

use dunnage_testkit::have;
use serde_json::json;

use crate::shared_engine::{Turn, have_docker};
use crate::support::Project;

const BUILD: &str = "dunnage image --arch cpu";

/// Stored gates and signatures are bound to digests, so a dependency that moves this one must be noticed.
#[test]
fn the_digest_is_the_same_on_every_machine() {
    let project = Project::demo();
    project.write(
        "vendor/libs/text",
        (0..400_000).map(|n| format!("{n} ")).collect::<String>(),
    );
    assert_eq!(
        project.digest(BUILD),
        "sha256:df1b0b5a76b205b921b34af5b85c83e4ff64601b6d11a1b0043a21b6c6609034"
    );
    project.replace(
        "images/demo.toml",
        "[config]",
        "compression = \"zstd\"\n[config]",
    );
    assert_eq!(
        project.digest(BUILD),
        "sha256:176b60c730351834f5e08b38fc609e18d8a9b5a6069cd7b0a32625cf54ca7a0a"
    );
}

#[test]
fn umask_order_times_threads_and_host_attributes_do_not_move_the_digest() {
    let (one, other) = (Project::demo(), Project::demo());
    other.sh("umask 077; rm -r vendor; mkdir -p vendor/libs/more; cd vendor/libs
        ln -s a.dat link; printf b > more/b.dat; printf a > a.dat; touch -d 2001-01-01 a.dat; chmod 700 ../../server
        python3 -c 'import os; os.setxattr(\"a.dat\", \"user.host\", b\"x\")' || true");
    assert_eq!(
        one.digest(BUILD),
        other.digest(&format!(
            "umask 077; RAYON_NUM_THREADS=8 TZ=Asia/Tokyo LC_ALL=tr_TR {BUILD}"
        ))
    );
}

#[test]
fn recipes_and_arguments_as_people_save_and_type_them_give_one_digest() {
    let project = Project::demo();
    let clean = project.digest(BUILD);
    for file in ["images/demo.toml", "payloads/libs.toml"] {
        project.write(
            file,
            format!("\u{feff}{}", project.read(file).replace('\n', "  \r\n")),
        );
    }
    project.replace("payloads/libs.toml", "\"vendor/libs\"", "'./vendor/libs/'");
    assert_eq!(
        project.digest("cd vendor/libs; dunnage image --arch ' CPU, cpu '"),
        clean
    );
}

#[test]
fn an_edit_that_keeps_size_and_modification_time_is_seen() {
    let project = Project::demo();
    project.sh("sleep 0.1");
    let before = project.digest(BUILD);
    assert_eq!(project.json(BUILD)["reused"][0]["what"], "the whole image");
    project.sh("cd vendor/libs; touch -r a.dat ../time; printf z > a.dat; touch -r ../time a.dat");
    assert_ne!(project.digest(BUILD), before);
}

#[test]
fn a_build_never_takes_in_its_own_output() {
    let project = Project::demo();
    let clean = project.digest(BUILD);
    for command in [
        "image --to oci:vendor/libs/out",
        "image --cache-to oci:vendor/libs/out",
        "payload --out vendor/libs/out.tgz",
    ] {
        let twice =
            format!("rm -rf vendor/libs/out*; for _ in 1 2; do dunnage {command} --arch cpu; done");
        project
            .try_sh(&twice)
            .expect(2, &["vendor/libs/out", "among its inputs"]);
    }
    project.append("payloads/libs.toml", "exclude = [\"out*\"]\n");
    assert_eq!(
        project.digest("dunnage payload --out vendor/libs/out.tgz --arch cpu"),
        clean
    );
}

#[test]
fn a_platform_that_the_recipe_does_not_make_is_refused() {
    let project = Project::demo();
    project.replace(
        "images/demo.toml",
        "payloads",
        "platform = 'linux/amd64'\npayloads",
    );
    project
        .try_sh(&format!("{BUILD} --platform linux/arm64"))
        .expect(2, &["linux/amd64, not linux/arm64"]);
    project.sh(&format!("{BUILD} --platform linux/amd64"));
}

#[test]
fn every_transport_is_read_by_skopeo_and_the_layout_by_umoci() {
    if !(have("skopeo") && have("umoci")) {
        return;
    }
    let project = Project::demo();
    let digest = project.digest(&format!(
        "{BUILD} --to oci:../layout:v1 --to oci-archive:../oci.tar --to docker-archive:../docker.tar"
    ));
    for (number, place) in [
        "oci:../layout:v1",
        "oci-archive:../oci.tar",
        "docker-archive:../docker.tar",
    ]
    .iter()
    .enumerate()
    {
        project.sh(&format!("skopeo --insecure-policy copy --quiet {place} oci:../copy{number}:v1; dunnage diff {place} oci:../copy{number}:v1"));
        assert_eq!(
            project.digest(&format!("dunnage verify --bytes-only {place}")),
            digest
        );
    }
    project.sh("umoci raw unpack --rootless --image ../layout:v1 ../root; diff -r vendor/libs ../root/usr/lib/demo; test -x ../root/usr/bin/server");

    let manifest: oci_spec::image::ImageManifest =
        serde_json::from_str(&project.sh("skopeo inspect --raw oci:../layout:v1")).unwrap();
    let config: oci_spec::image::ImageConfiguration =
        serde_json::from_str(&project.sh("skopeo inspect --raw --config oci:../layout:v1"))
            .unwrap();
    assert_eq!(
        (manifest.layers().len(), config.rootfs().diff_ids().len()),
        (2, 2)
    );
}

#[test]
fn docker_loads_an_archive_and_a_stream_of_many_gzip_members() {
    if !have_docker() {
        return;
    }
    let turn = Turn::take();
    let (project, name) = (Project::demo(), format!("{}:1", turn.name));
    project.sh("head -c 3000000 /dev/urandom > vendor/libs/noise; seq 500000 >> vendor/libs/noise");
    project.sh(&format!(
        "{BUILD} --to docker-archive:../docker.tar:{name}; docker load < ../docker.tar; docker rmi {name}"
    ));
    project.sh(&format!("{BUILD} --to docker-daemon:{name}"));
    project.sh(&format!(
        "docker cp $(docker create --name {0} {name}):/usr/lib/demo ../out; docker rm {0}; diff -r vendor/libs ../out",
        turn.name
    ));
    project.sh(&format!(
        "docker save {name} | gzip > ../saved.tgz; dunnage diff docker-archive:../saved.tgz example/demo:0.0.0-cpu"
    ));
    project.sh(&format!(
        "DUNNAGE_CACHE=../other dunnage diff docker-daemon:{name} docker-archive:../docker.tar; docker rmi {name}"
    ));

    project.replace(
        "images/demo.toml",
        "[config]",
        "compression = \"zstd\"\n[config]",
    );
    project.sh(&format!("{BUILD} --to oci:../zstd:t"));
    let zstd = project.try_sh(&format!(
        "DUNNAGE_CACHE=../other dunnage copy oci:../zstd:t docker-daemon:{name}; docker rmi {name}"
    ));
    assert!(
        zstd.status == 0 || zstd.stderr.contains("zstd layers need Docker 23"),
        "{}",
        zstd.stderr
    );
}

#[test]
fn a_base_keeps_its_layers_links_modes_and_unknown_fields() {
    if !have("umoci") {
        return;
    }
    let project = Project::demo();
    project.sh("mkdir -p ../root/tmp ../root/usr/bin; chmod 1777 ../root/tmp; ln -s usr/bin ../root/bin
        umoci init --layout ../base; umoci new --image ../base:v1; umoci insert --rootless --image ../base:v1 $PWD/../root /
        umoci config --image ../base:v1 --author someone --config.env A=base --config.env B=base --config.cmd sh");
    project.replace(
        "images/demo.toml",
        "[config]",
        "base = \"oci:../base:v1\"\n[config]\nenv = { B = \"ours\" }",
    );
    project.replace("payloads/server.toml", "/usr/bin/", "/bin/");
    project.replace("payloads/libs.toml", "/usr/lib/demo", "/tmp/x");
    project
        .try_sh(BUILD)
        .expect(2, &["not pinned", "dunnage lock"]);
    project.sh(&format!(
        "dunnage lock; {BUILD} --to oci:../out:v1; umoci raw unpack --rootless --image ../out:v1 ../after"
    ));
    assert_eq!(
        project.sh("cd ../after; stat -c %a tmp; readlink bin; tail -c3 usr/bin/server"),
        "1777\nusr/bin\none"
    );

    let blob = |layout: &str, digest: &serde_json::Value| -> serde_json::Value {
        serde_json::from_str(&project.read(&format!(
            "../{layout}/blobs/sha256/{}",
            &digest.as_str().unwrap()[7..]
        )))
        .unwrap()
    };
    let [base, out] = ["base", "out"].map(|layout| {
        let index: serde_json::Value =
            serde_json::from_str(&project.read(&format!("../{layout}/index.json"))).unwrap();
        blob(
            layout,
            &index["manifests"].as_array().unwrap().last().unwrap()["digest"],
        )
    });
    assert_eq!(out["layers"][0], base["layers"][0]);
    let config = blob("out", &out["config"]["digest"]);
    assert_eq!(
        (
            &config["author"],
            &config["config"]["Env"],
            &config["config"]["Cmd"]
        ),
        (
            &json!("someone"),
            &json!(["A=base", "B=ours"]),
            &json!(null)
        )
    );

    project.sh("umoci config --image ../base:v1 --author other");
    project.sh(&format!("echo new > vendor/libs/new; {BUILD}"));
    project
        .try_sh(&format!("DUNNAGE_CACHE=../cold {BUILD}"))
        .expect(2, &["not the pinned", "lock --update"]);
}

#[test]
fn a_payload_over_the_layer_limit_is_split_between_files() {
    let project = Project::demo();
    project.sh("for n in 1 2 3 4 5 6; do head -c 300000 /dev/urandom > vendor/libs/$n; done");
    project.sh(&format!("VERSION=whole {BUILD}"));
    project.replace(
        "images/demo.toml",
        "[config]",
        "layer_limit = 700000\n[config]",
    );
    let layers = project.json(BUILD)["layers"].as_array().unwrap().clone();
    assert!(
        layers.len() >= 4
            && layers
                .iter()
                .all(|layer| layer["blob"]["size"].as_u64().unwrap() <= 700_000)
    );
    project.sh("dunnage diff example/demo:whole-cpu example/demo:0.0.0-cpu; dunnage verify --bytes-only example/demo:0.0.0-cpu");
    project.replace("images/demo.toml", "700000", "200000");
    project
        .try_sh(BUILD)
        .expect(2, &["/usr/lib/demo/1", "over the layer limit"]);
}

#[test]
fn a_native_archive_holds_front_and_payload_and_checks_with_sha256sum() {
    let project = Project::demo();
    project.replace(
        "images/demo.toml",
        "[config]",
        "install_root = \"/usr\"\n[config]",
    );
    project.sh("dunnage payload --arch cpu --out ../dist/demo-{version}.tgz; cd ../dist; sha256sum -c demo-0.0.0.tgz.sha256; tar -xzf *.tgz");
    project.sh("cmp server ../dist/bin/server; diff -r vendor/libs ../dist/lib/demo; test -L ../dist/lib/demo/link");
    project
        .try_sh("dunnage payload --arch cpu --out demo.zip")
        .expect(2, &[".tar.zst"]);
}

#[test]
fn the_stamp_follows_git_and_a_release_needs_a_clean_tagged_tree() {
    let project = Project::demo();
    let (version, release) = (
        |before: &str| project.json(&format!("{before} {BUILD}"))["version"].clone(),
        format!("{BUILD} --release"),
    );
    assert_eq!(
        [
            version(""),
            version("VERSION=v1.2"),
            version("git init -q;")
        ],
        ["0.0.0", "1.2", "0.0.0"]
    );
    project.sh("git add .; git commit -qm one");
    project.try_sh(&release).expect(1, &["no tag"]);
    let commit = project.sh("git tag v0.34.4-dynres; git rev-parse --short=7 HEAD");
    assert_eq!(version(""), format!("0.34.4-dynres-0-g{commit}"));
    project
        .try_sh(&format!("VERSION=0.9 {release}"))
        .expect(1, &["VERSION is 0.9, but HEAD is tagged"]);
    project
        .try_sh(&format!("{release}; echo notes > notes; {release}"))
        .expect(0, &["taken from the local cache: the whole image"]);
    project
        .try_sh(&format!("echo x > vendor/libs/untracked; {release}"))
        .expect(1, &["dirty", "vendor/libs/untracked"]);
    project
        .try_sh(&format!(
            "rm vendor/libs/untracked; echo x >> server; {release}"
        ))
        .expect(1, &["dirty", "server"]);
    assert_eq!(version(""), format!("0.34.4-dynres-0-g{commit}-dirty"));
    project
        .try_sh(&format!("VERSION='1; rm x' {BUILD}"))
        .expect(2, &["cannot be a version"]);
}

#[test]
fn bad_recipes_are_refused_by_cause_and_nothing_is_tagged() {
    let cases: [(&str, &str, &str, &[&str]); 12] = [
        (
            "payloads/libs.toml",
            "to =",
            "mode = 755\nto =",
            &["`mode` is octal"],
        ),
        (
            "images/demo.toml",
            "[config]",
            "[config]\nports = [\"8080:80\"]",
            &["`8080:80` is not a port"],
        ),
        (
            "images/demo.toml",
            "[config]",
            "[config]\nenv.V = \"{version}\"",
            &["cannot hold {version}"],
        ),
        (
            "images/demo.toml",
            "front =",
            "frnot =",
            &["images/demo.toml", "line 3", "frnot"],
        ),
        (
            "images/demo.toml",
            "\"libs\"",
            "\"lbis\"",
            &["payloads/lbis.toml"],
        ),
        (
            "images/demo.toml",
            "example/demo",
            "Example Demo",
            &["not an image name"],
        ),
        (
            "payloads/libs.toml",
            "vendor/libs",
            "vendor/gone",
            &["payloads/libs.toml", "vendor/gone"],
        ),
        (
            "payloads/libs.toml",
            "vendor/libs",
            "../outside",
            &["climbs out"],
        ),
        (
            "payloads/libs.toml",
            "vendor/libs",
            "vendor/libs/*.so",
            &["matches nothing"],
        ),
        (
            "payloads/libs.toml",
            "to =",
            "arch = [\"sm90x\"]\nto =",
            &["line 3", "sm90x"],
        ),
        (
            "payloads/libs.toml",
            "to =",
            "step = \"nope\"\nto =",
            &["no step `nope`"],
        ),
        (
            "payloads/server.toml",
            "/usr/bin/",
            "/usr/lib/demo/a.dat",
            &["`libs` and `server` both claim /usr/lib/demo/a.dat"],
        ),
    ];
    for (file, old, new, words) in cases {
        let project = Project::demo();
        project.replace(file, old, new);
        project
            .try_sh(&format!("{BUILD} --to oci:../out"))
            .expect(2, words);
        assert!(
            project.json("dunnage cache")["images"] == json!({})
                && !project.outside("out").exists()
        );
    }
    Project::demo()
        .try_sh("dunnage image --arch sm90x")
        .expect(2, &["sm90x", "sm_"]);
    Project::demo()
        .try_sh("dunnage image --arch metal,cpu")
        .expect(2, &["cannot share"]);
    Project::new().try_sh(BUILD).expect(2, &["dunnage init"]);
}

#[test]
fn an_image_that_fails_its_check_is_not_tagged_or_written() {
    let project = Project::demo();
    project
        .try_sh("dunnage image --arch sm_90 --to oci:../out")
        .expect(1, &["sm_90", "not tagged"]);
    project.sh("cp /bin/true server");
    project
        .try_sh(&format!("{BUILD} --to oci:../out"))
        .expect(1, &["ld-linux"]);
    assert!(
        project.json("dunnage cache")["images"] == json!({}) && !project.outside("out").exists()
    );
}

#[test]
fn a_name_from_a_recipe_cannot_reach_the_terminal_as_an_escape() {
    let project = Project::demo();
    project.replace("payloads/libs.toml", "vendor/libs", "vendor/\\u001b[2J");
    assert!(
        !project
            .try_sh(BUILD)
            .expect(2, &["\\u{1b}[2J"])
            .stderr
            .contains('\x1b')
    );
}
