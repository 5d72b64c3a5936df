//! Users, owners and health checks.

use serde_json::{Value, json};

use crate::support::Project;

const IMAGE: &str = "images/demo.toml";
const BUILD: &str = "dunnage image --arch cpu";

fn with_a_user() -> Project {
    let project = Project::demo();
    let keys = r#"
        user = "app"
        [config.healthcheck]
        test = ["CMD", "/usr/bin/server", "health"]
        interval = "1m30s"
        timeout = "500ms"
        retries = 2
        [users.app]
        uid = 1000
        gid = 50
    "#;
    project.append(IMAGE, keys);
    project.append("payloads/libs.toml", "owner = \"7:app\"\n");
    project.append("payloads/server.toml", "owner = \"app\"\n");
    project
}

/// The config of the image that the project builds, and the paths of its layers.
fn build(project: &Project) -> (Value, Vec<String>) {
    let digest = project.digest(&format!("{BUILD} --to oci:../out"));
    let path_of = |digest: &str| format!("../out/blobs/{}", digest.replace(':', "/"));
    let read = |digest: &str| serde_json::from_str::<Value>(&project.read(&path_of(digest)));

    let manifest = read(&digest).unwrap();
    let config = read(manifest["config"]["digest"].as_str().unwrap()).unwrap();
    let layers = manifest["layers"].as_array().unwrap().iter();
    let layers = layers.map(|layer| path_of(layer["digest"].as_str().unwrap()));
    (config["config"].clone(), layers.collect())
}

/// `UID/GID PATH` for each entry of a layer.
fn owners(project: &Project, layer: &str) -> String {
    project.sh(&format!(
        "tar --numeric-owner -tvzf {layer} | awk '{{print $2, $6}}'"
    ))
}

#[test]
fn a_declared_user_has_an_account_a_home_and_files() {
    let project = with_a_user();
    let (config, layers) = build(&project);
    let check = json!({
        "Test": ["CMD", "/usr/bin/server", "health"],
        "Interval": 90_000_000_000_u64,
        "Timeout": 500_000_000,
        "Retries": 2,
    });
    assert_eq!(config["Healthcheck"], check);
    assert_eq!(config["User"], "app");

    assert_eq!(
        project.sh(&format!("tar -xOzf {} etc/group etc/passwd", layers[0])),
        "root:x:0:\napp:x:50:\n\
         root:x:0:0:root:/root:/sbin/nologin\napp:x:1000:50::/home/app:/sbin/nologin"
    );
    assert!(owners(&project, &layers[0]).ends_with("0/0 home/\n1000/50 home/app/"));
    let libs = "0/0 usr/lib/\n7/50 usr/lib/demo/\n7/50 usr/lib/demo/a.dat";
    assert!(owners(&project, &layers[1]).contains(libs));
    assert!(owners(&project, &layers[2]).ends_with("0/0 usr/bin/\n1000/50 usr/bin/server"));
}

#[test]
fn a_swap_has_the_digest_of_a_full_build() {
    let project = with_a_user();
    let folder = "[[files]]\nto = \"/data\"\nowner = 1000\n";
    project.append("payloads/server.toml", folder);
    project.sh(&format!(
        "VERSION=1 {BUILD}; dunnage gate example/demo:1-cpu --exec true; printf two >> server"
    ));
    let full = project.digest(&format!("DUNNAGE_CACHE=../cold VERSION=2 {BUILD}"));
    let swap = "VERSION=2 dunnage swap example/demo:1-cpu";
    assert_eq!(project.digest(swap), full);
    assert_eq!(project.digest(&format!("{swap} --binary server")), full);

    project.replace("payloads/server.toml", "owner = 1000", "");
    project.try_sh(swap).expect(1, &["/data"]);
    project.replace(IMAGE, "uid = 1000", "uid = 1001");
    project.try_sh(swap).expect(1, &[IMAGE]);
}

#[test]
fn the_names_of_a_base_are_known_and_kept() {
    let base = with_a_user();
    base.sh(&format!("{BUILD} --to oci:../base:1"));

    let project = Project::demo();
    let reference = format!("oci:{}:1", base.outside("base").display());
    project.replace(
        IMAGE,
        "[config]",
        &format!("base = '{reference}'\n[config]"),
    );
    project.append(IMAGE, "[users.second]\nuid = 2000\n");
    project.append("payloads/libs.toml", "owner = \"app:second\"\n");
    project.sh("dunnage lock");
    let (_, layers) = build(&project);
    let names = format!("tar -xOzf {} etc/passwd | cut -d: -f1", layers[3]);
    assert_eq!(project.sh(&names), "root\napp\nsecond");
    let libs = "7/50 usr/lib/demo/\n1000/2000 usr/lib/demo/a.dat";
    assert!(owners(&project, &layers[4]).contains(libs));

    project.replace(IMAGE, "2000", "1000");
    project
        .try_sh(BUILD)
        .expect(2, &["`app` has that name or uid"]);
}
