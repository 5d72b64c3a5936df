//! Layers that follow packages, files by URL, and files that two payloads hold.

use dunnage_testkit::smallest_program;
use serde_json::{Value, json};

use crate::conda::{Package, Pinned, lock, with_rules};
use crate::steps::{BUILD, PACK, with_payload};
use crate::steps_source::Server;
use crate::support::Project;

fn package(project: &Project, name: &str, version: &str, size: usize) -> Pinned {
    let mut data = version.as_bytes().to_vec();
    data.resize(size, 0);
    Package::new(project, name, json!({}))
        .file(&format!("lib/{name}/data"), data)
        .file("lib/common", "all have this")
        .pack(version)
}

fn layers(built: &Value) -> &[Value] {
    built["layers"].as_array().unwrap()
}

#[test]
fn a_change_to_one_package_makes_one_layer_and_the_image_still_swaps_and_installs() {
    let project = with_rules("{ step = 'env', to = '/opt/env' }, { to = '/tmp', mode = 0o1777 }");
    project.append(
        "images/app.toml",
        "front = 'server'\nconfig.entrypoint = ['/server']",
    );
    project.write(
        "payloads/server.toml",
        "files = [{ from = 'server', to = '/server' }]",
    );
    project.write_program("server", smallest_program());
    let huge = package(&project, "huge", "1", 24_000_000);
    let large = package(&project, "large", "1", 9_000_000);
    let small = package(&project, "small", "1", 100);
    lock(&project, &[huge.clone(), large.clone(), small]);

    let first = project.json(&format!("{BUILD} --repro"));
    assert_eq!(layers(&first).len(), 5);
    assert_eq!(first["new"], Value::Null);

    let small = package(&project, "small", "2", 100);
    lock(&project, &[huge.clone(), large, small.clone()]);
    let second = project.json(BUILD);
    let size = |number: usize| layers(&second)[number]["blob"]["size"].as_u64().unwrap();
    let on_classic = size(2) + size(3) + size(4);
    let new = json!({"layers": 1, "bytes": size(2), "bytes_on_classic_store": on_classic});
    assert_eq!(second["new"], new);
    let reused = second["reused"].to_string();
    assert!(reused.contains("layer of app (huge)") && reused.contains("layer of app (large)"));

    lock(
        &project,
        &[huge, package(&project, "other", "1", 10_000_000), small],
    );
    project
        .try_sh(BUILD)
        .expect(0, &["new since the last build of app: 1 layer, "]);
    let digest = project.digest(BUILD);
    project.sh(&format!(
        "dunnage gate {digest} --exec true; dunnage verify {digest}; printf two >> server"
    ));
    assert_eq!(
        project.digest(&format!("dunnage swap {digest}")),
        project.digest(BUILD)
    );

    let listed = project.sh(&format!("{PACK}; tar -tzf ../out.tgz"));
    for name in ["huge/data", "other/data", "small/data", "common"] {
        assert!(listed.contains(&format!("opt/env/lib/{name}")), "{listed}");
    }

    project.replace(
        "payloads/app.toml",
        "'/opt/env'",
        "'/opt/env', layer = 'shared'",
    );
    assert_eq!(layers(&project.json(BUILD)).len(), 2);
}

#[test]
fn a_file_by_url_is_an_uncompressed_layer_that_a_rebuild_does_not_read() {
    let project = with_payload("");
    let weights = "weights ".repeat(375_000);
    project.write("../www/weights", &weights);
    project.write("note", "one");
    let server = Server::start(&project);
    let sha256 = dunnage_store::Digest::of(&weights).hex();
    let payload = format!(
        "files = [
            {{ step = 'model', to = '/models', layer = 'uncompressed' }},
            {{ from = 'note', to = '/models/' }},
        ]
        source.model = {{ url = '{}weights', sha256 = '{sha256}', file = 'a.gguf' }}",
        server.url
    );
    project.write("payloads/app.toml", payload);
    project.append("images/app.toml", "layer_limit = 1000000");
    project.sh("DUNNAGE_CACHE=../locker dunnage lock");

    project.write("../www/weights", vec![0; weights.len()]);
    project.try_sh(BUILD).expect(2, &["digest mismatch"]);
    project.write("../www/weights", &weights);
    let first = project.json(&format!("{BUILD} --to oci:../layout:a"));
    drop(server);
    let blob = &layers(&first)[0]["blob"];
    assert_eq!(blob["mediaType"], "application/vnd.oci.image.layer.v1.tar");
    let tar = blob["digest"].as_str().unwrap().replace(':', "/");
    let listed = project.sh(&format!("tar -tf ../layout/blobs/{tar}"));
    assert_eq!(listed, "models/\nmodels/a.gguf");
    project.sh(&format!(
        "tar -xOf ../layout/blobs/{tar} | cmp - ../www/weights"
    ));

    // Whatever read the file now would find it damaged.
    project.sh(&format!(
        "file=$(find ../cache -name {sha256} -size +1M); touch -r $file ../time
        head -c 3000000 /dev/zero > $file; touch -r ../time $file"
    ));
    project.write("note", "two");
    let second = project.json(&format!("{BUILD} --to oci:../layout:a"));
    assert_eq!(layers(&second)[0], layers(&first)[0]);
    assert_eq!(second["new"]["layers"], 1);

    project.write("folder/a", "");
    project.write("folder/b", "");
    project.replace("payloads/app.toml", "step = 'model'", "from = 'folder'");
    project.try_sh(BUILD).expect(2, &["holds exactly one file"]);
}

#[test]
fn two_payloads_may_hold_a_file_only_if_it_is_identical() {
    let project = with_rules("{ step = 'env', from = 'lib/common', to = '/same' }");
    lock(&project, &[package(&project, "small", "1", 1)]);
    project.replace("images/app.toml", "['app']", "['app', 'a', 'b']");
    for name in ["a", "b"] {
        project.write(name, "all have this");
        let rules = format!("files = [{{ from = '{name}', to = '/same' }}]");
        project.write(&format!("payloads/{name}.toml"), rules);
    }
    assert_eq!(
        project.sh(&format!("{PACK}; tar -xzOf ../out.tgz same")),
        "all have this"
    );

    project.write("b", "all have that");
    project
        .try_sh(BUILD)
        .expect(2, &["`a` and `b` both claim /same"]);
    project.write("a", "all have that");
    project
        .try_sh(BUILD)
        .expect(2, &["`app` and `a` both claim /same"]);

    project.sh("printf 'all have this' | tee a > b");
    project.replace("payloads/b.toml", "to =", "owner = 7, to =");
    project
        .try_sh(BUILD)
        .expect(2, &["`a` and `b` both claim /same"]);
}
