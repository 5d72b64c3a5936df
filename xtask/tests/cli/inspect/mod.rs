//! `inspect`, of images that another tool built and of our own.

mod page;

use dunnage_testkit::have;
use serde_json::{Value, json};

use crate::support::Project;

/// Would act in a page, in Markdown or on a terminal, if it were not kept as text.
const HOSTILE_NAME: &str = "<img src=x onerror=\"document.title='ran'\"><!--<script>|\x1b[2J";

/// `oci:layout:t`, in four layers. Sizes are round, so that sums can be read.
fn with_wasteful_image() -> Project {
    let project = Project::new();
    let fill = |name: &str, size: usize, byte: u8| project.write(name, vec![byte; size]);
    let status = "Package: tools\nStatus: install ok installed\nVersion: 2.1\n";
    project.write("base/var/lib/dpkg/status", status);
    project.write("base/var/lib/dpkg/info/tools.list", "/bin/tool\n");
    fill("base/usr/bin/tool", 50_000, 1);
    fill("base/tmp/download.tgz", 70_000, 2);
    fill("base/etc/settings", 2_000, 3);
    fill("base/var/lib/apt/lists/Packages", 30_000, 4);

    project.write(
        "venv/site-packages/big-1.0.dist-info/RECORD",
        "big/core.so,,\n",
    );
    fill("venv/site-packages/big/core.so", 600_000, 5);
    fill("venv/rocblas/library/T_gfx942.dat", 40_000, 6);
    fill("venv/rocblas/library/T_gfx1151.dat", 10_000, 7);
    fill("venv/lib/libbig.a", 20_000, 8);
    fill("last/etc/settings", 1_000, 9);
    fill("last/app/copy-of-tool", 50_000, 1);
    fill(&format!("last/app/{HOSTILE_NAME}"), 100_000, 10);

    project.sh(r#"ln -s usr/bin base/bin
        mkdir -p venv/.cache/uv
        ln venv/site-packages/big/core.so venv/.cache/uv/core.so
        insert() { umoci insert --rootless --image layout:t "$@"; }
        umoci init --layout layout
        umoci new --image layout:t
        insert --history.created_by 'ADD base' base /
        umoci config --image layout:t --config.entrypoint /bin/tool --config.cmd serve \
            --config.user 1000 --config.env MODE=fast --config.label 'note=</script>'
        insert --history.created_by 'RUN uv sync' venv /opt
        insert --history.created_by 'RUN rm' --whiteout /tmp/download.tgz
        insert --history.created_by 'COPY </script><h1>/* scripts */' last /"#);
    project
}

/// The values of some fields in each item of a list.
fn columns(list: &Value, fields: &[&str]) -> Value {
    let row = |item: &Value| Value::from_iter(fields.iter().map(|field| item[field].clone()));
    list.as_array().unwrap().iter().map(row).collect()
}

#[test]
fn every_byte_is_counted_once_and_waste_has_its_reason() {
    if !have("umoci") {
        return;
    }
    let project = with_wasteful_image();
    let report = project.json("dunnage inspect oci:layout:t --arch gfx1151");
    let contents = &report["contents"];

    let unpacked = project.sh("umoci raw unpack --rootless --image layout:t unpacked
        find unpacked -type f -printf '%i %s\n' | sort -u |
            awk '{ sum += $2 } END { print NR, sum }'");
    assert_eq!(
        format!("{} {}", contents["files"], contents["bytes"]),
        unpacked
    );

    assert_eq!(
        columns(&contents["packages"], &["kind", "name", "version", "bytes"]),
        json!([
            ["python", "big", "1.0", 600_014],
            ["deb", "tools", "2.1", 50_010]
        ])
    );
    let sum = |list: &str| -> u64 {
        let items = contents[list].as_array().unwrap().iter();
        items.map(|item| item["bytes"].as_u64().unwrap()).sum()
    };
    assert_eq!(sum("packages") + sum("folders"), contents["bytes"]);
    assert_eq!(sum("by_layer") - 72_000, contents["bytes"]);

    // The file in uv's cache is a hard link to the installed one, and so costs nothing.
    assert_eq!(
        columns(&contents["could_go"], &["kind", "bytes"]),
        json!([
            ["hidden", 72_000],
            ["identical", 50_000],
            ["other-gpus", 40_000],
            ["package-cache", 30_000],
            ["static-library", 20_000]
        ])
    );
    assert_eq!(
        columns(&contents["could_go"][0]["paths"], &["path", "detail"]),
        json!([
            ["/tmp/download.tgz", "in layer 1"],
            ["/etc/settings", "in layer 1"]
        ])
    );
    assert_eq!(report["layers"][1]["created_by"], "RUN uv sync");
}

#[test]
fn the_text_fits_a_screen_and_names_stay_text() {
    if !have("umoci") {
        return;
    }
    let project = with_wasteful_image();
    let words = [
        "/bin/tool serve, as 1000, with 1 variable",
        "not gated",
        "big 1.0 (python)",
        "40.00 kB gfx942, 10.00 kB gfx1151",
        "With --arch",
        r"|\u{1b}[2J",
    ];
    let text = project.try_sh("dunnage inspect oci:layout:t");
    let text = text.expect(0, &words).stdout;
    assert!(text.lines().count() <= 50, "{text}");
    assert!(text.lines().all(|it| it.chars().count() <= 100), "{text}");

    project
        .try_sh("dunnage inspect oci:layout:t --arch gfx1151")
        .expect(0, &["50.00 kB, of which 40.00 kB cannot run on gfx1151"]);
    project
        .try_sh("dunnage inspect oci:layout:t --markdown --verbose")
        .expect(0, &[r"/app/\<img", r"\<script\>\|", "| Env MODE | fast |"]);
}

#[test]
fn a_layer_is_read_once_for_inspect_and_check_but_must_still_be_there() {
    if !have("umoci") {
        return;
    }
    let project = with_wasteful_image();
    let layer_memos = || project.sh("ls -i $DUNNAGE_CACHE/v1/memo/layer");
    let cold = project.json("dunnage inspect oci:layout:t");
    let after_inspect = layer_memos();
    assert_eq!(after_inspect.lines().count(), 4);

    // Reading a layer again would replace its memo.
    project.try_sh("dunnage check oci:layout:t").expect(1, &[]);
    let with_arch = project.json("dunnage inspect oci:layout:t --arch sm_90");
    assert_eq!(layer_memos(), after_inspect);
    assert_ne!(with_arch["contents"], cold["contents"]);
    assert_eq!(project.json("dunnage inspect oci:layout:t"), cold);

    let layer = cold["layers"][1]["digest"].as_str().unwrap();
    project.sh(&format!("rm layout/blobs/{}", layer.replace(':', "/")));
    project
        .try_sh("dunnage inspect oci:layout:t")
        .expect(2, &["is missing from"]);
}

#[test]
fn the_verdict_is_that_of_the_gates() {
    let project = Project::demo();
    project.sh("VERSION=1 dunnage image --arch cpu --to oci:out:t");
    let inspect = |words| project.try_sh("dunnage inspect oci:out:t").expect(0, words);
    inspect(&["SBOM, payload manifests, provenance", "not gated"]);

    project
        .try_sh("dunnage gate oci:out:t --exec false")
        .expect(1, &[]);
    inspect(&["gate", "FAILED", "failed its last gate"]);

    project.sh("dunnage gate oci:out:t --exec true");
    inspect(&["fit to ship", "tested on: cpu"]);
    let report = project.json("dunnage inspect oci:out:t");
    assert_eq!(report["verdict"]["status"], "fit");
    assert_eq!(report["targets"], json!(["cpu"]));
}

#[test]
fn an_index_shows_its_platforms() {
    if !have("crane") {
        return;
    }
    let Some(registry) = dunnage_testkit::registry::Registry::distribution() else {
        return;
    };
    let name = format!("{}/app", registry.host);
    let project = Project::new();
    project.sh(&format!(
        "for machine in amd64 arm64; do
            echo $machine > $machine
            tar -cf layer.tar $machine
            crane append -f layer.tar -t {name}:$machine
            crane mutate --set-platform linux/$machine {name}:$machine
        done
        crane index append -m {name}:amd64 -m {name}:arm64 -t {name}:both"
    ));
    let report = project.json(&format!(
        "dunnage inspect docker://{name}:both --platform linux/arm64"
    ));
    assert_eq!(report["platforms"], json!(["linux/amd64", "linux/arm64"]));
    assert_eq!(report["platform"], "linux/arm64");
    assert_eq!(report["contents"]["largest_files"][0]["path"], "/arm64");
}

#[test]
fn the_page_does_not_replace_the_image_or_a_folder() {
    let project = Project::demo();
    project.sh("dunnage image --arch cpu --to oci-archive:image.tar");
    let write_to = |place| format!("dunnage inspect oci-archive:image.tar --html {place}");
    project
        .try_sh(&write_to("./image.tar"))
        .expect(2, &["is both read and written"]);
    project.try_sh(&write_to("vendor")).expect(2, &["folder"]);
    assert!(project.sh(&write_to("/dev/stdout")).ends_with("</script>"));
}

#[test]
fn long_commands_and_repeated_layers_and_packages_are_told_rightly() {
    if !have("umoci") {
        return;
    }
    let project = Project::new();
    project.write("root/one/t-1.dist-info/RECORD", "");
    project.write("root/two/t-1.dist-info/RECORD", "");
    project.write("root/odd\u{9b}\u{202e}", "");
    project.write("script", "x".repeat(70_000));
    project.sh(r#"tar -C root -cf layer.tar .
        umoci init --layout layout
        umoci new --image layout:once
        umoci raw add-layer --image layout:once layer.tar
        umoci raw add-layer --image layout:once --tag twice layer.tar
        umoci config --image layout:twice --config.cmd "$(cat script)" --config.env "A=1""#);

    let to_pull = |tag| project.sh(&format!("dunnage inspect oci:layout:{tag} | grep ^size"));
    assert_eq!(to_pull("twice"), to_pull("once"));
    let brief = project
        .try_sh("dunnage inspect oci:layout:twice --html page.html")
        .expect(0, &["t 1 in /one (python)", "t 1 in /two (python)"]);
    assert!(brief.stdout.lines().all(|it| it.chars().count() <= 100));
    assert!(
        project
            .sh("dunnage inspect oci:layout:twice -v")
            .contains(&project.read("script"))
    );
    assert!(
        project
            .sh("dunnage inspect oci:layout:twice --json")
            .contains(r"/odd\u009b\u202e")
    );
}
