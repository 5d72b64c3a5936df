//! The page of `inspect --html`, in a real browser.

use dunnage_testkit::have;
use serde_json::{Value, json};

use super::{HOSTILE_NAME, with_wasteful_image};
use crate::support::Project;

const BROWSER: &str = "chromium-headless-shell";

/// Opens `page.html` with `visitor.js` after it, and returns what that script noted.
fn visit(project: &Project) -> Value {
    let script = include_str!("visitor.js");
    project.append("page.html", &format!("<script>{script}</script>"));
    // Chromium's own sandbox does not start as root, or in most containers.
    let page = project.sh(&format!(
        "{BROWSER} --no-sandbox --user-data-dir=browser --window-size=1200,800 \
            --virtual-time-budget=5000 --dump-dom \"file://$PWD/page.html\""
    ));
    let (_, rest) = page.rsplit_once("<output>").expect("the script finished");
    let (encoded, _) = rest.split_once("</output>").unwrap();
    let bytes: Vec<u8> = encoded.split(',').map(|it| it.parse().unwrap()).collect();
    serde_json::from_slice(&bytes).unwrap()
}

#[test]
fn the_map_can_be_coloured_zoomed_and_searched() {
    if !have("umoci") || !have(BROWSER) {
        return;
    }
    let project = with_wasteful_image();
    project.sh("dunnage inspect oci:layout:t --arch gfx1151 --html page.html");
    let seen = visit(&project);
    assert_eq!(seen["errors"], json!([]));
    assert_eq!(seen["start"], json!(["/", "973.08 kB in 14 files"]));

    // Of the coloured pixels, each row of the legend has its share of the bytes.
    for (mode, name, bytes) in [
        ("package", "big 1.0", 600_014.0),
        ("layer", "1: ADD base", 152_067.0),
        ("waste", "removed or replaced by a later layer", 72_000.0),
        ("waste", "only for other GPUs", 40_000.0),
    ] {
        let share = seen["shares"][mode][name].as_f64().unwrap();
        let expected = bytes / 973_081.0;
        assert!((share / expected - 1.0).abs() < 0.25, "{name}: {share}");
    }

    assert_eq!(seen["tip"][0], "/opt/site-packages/big/core.so");
    assert_eq!(seen["zoomed"][0], "/opt/site-packages/big/");
    assert_eq!(seen["escaped"][0], "/opt/site-packages/");
    assert_eq!(seen["back"], seen["zoomed"]);
    assert_eq!(seen["by_path"], json!(["/", "50.00 kB in 2 files"]));
    assert_eq!(seen["by_package"], json!(["/", "50.01 kB in 2 files"]));
    assert_eq!(seen["by_nothing"], json!(["/", "0 B in 0 files"]));
    assert_eq!(seen["by_legend"], json!(["/", "72.00 kB in 2 files"]));

    let name = HOSTILE_NAME.replace('\x1b', r"\u{1b}");
    assert_eq!(seen["hostile_tip"][0], format!("/app/{name}"));
    assert_eq!(
        seen["hostile_tip"][2],
        "layer 4: COPY </script><h1>/* scripts */"
    );
    assert_eq!(seen["title"], "oci:layout:t");
    assert_eq!(seen["made_by_names"], 0);
}
