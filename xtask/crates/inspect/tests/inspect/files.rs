//! The faults of single files: the entrypoint, links, copies and damage.

use dunnage_inspect::{Detail, Style};

use crate::support::*;

#[test]
fn the_entrypoint_must_be_able_to_start() {
    let root = Root::with_glibc();
    let failures = |name: &str| root.failures(&entrypoint(name));
    root.program("/usr/bin/main", &[]);
    root.write("/start", "#!/usr/bin/main -x\n");
    assert_eq!(failures("main"), NONE);
    assert_eq!(failures("./start"), NONE);
    assert_eq!(
        failures("start"),
        ["start is the entrypoint, but is not in the image"]
    );

    root.write("/start", "#!/usr/bin/main\r\n");
    assert_eq!(
        failures("/start"),
        ["/start has a carriage return in its #! line"]
    );

    root.write("/start", "#!/bin/sh\n");
    assert_eq!(
        failures("/start"),
        ["/start is run by /bin/sh, which is not in the image"]
    );

    root.chmod("/usr/bin/main", 0o644);
    assert_eq!(
        failures("main"),
        ["/usr/bin/main is to be started, but is not executable"]
    );
}

#[test]
fn a_broken_link_fails_only_where_it_stands_for_a_library() {
    let root = Root::empty();
    root.link("/etc/mtab", "/proc/mounts");
    root.link("/models", "/mnt/models");
    root.link("/lib/libx.so.1", "libx.so.1.2");
    assert_eq!(
        root.failures(&plain()),
        ["/lib/libx.so.1 is a link to libx.so.1.2, which is not in the image"]
    );
    assert_eq!(
        root.warnings(&plain()),
        ["/models is a link to /mnt/models, which is not in the image"]
    );
}

#[test]
fn flattened_links_are_reported_and_fail_when_both_copies_load() {
    let root = Root::with_glibc();
    root.library("/app/libx.so.1", "", &[]);
    root.write("/app/libx.so", root.read("/app/libx.so.1"));
    root.program("/app/main", &["/app/libx.so.1", RUNPATH_ORIGIN]);
    assert_eq!(
        root.warnings(&plain()),
        ["/app/libx.so.1 has the same SONAME, libx.so.1, as /app/libx.so"]
    );
    assert_eq!(
        root.failures(&main_opens("libx.so", &[])),
        ["/app/libx.so is loaded as well as /app/libx.so.1, and both are libx.so.1"]
    );
}

#[test]
fn a_library_that_was_cut_short_is_named() {
    let root = Root::with_sound_chain();
    root.write("/app/libb.so", &root.read("/app/libb.so")[..2000]);
    let failures = root.failures(&plain());
    let expected = "/app/liba.so needs libb.so, \
                    but /app/libb.so is damaged: it is cut short at 2000";
    assert!(failures[0].starts_with(expected), "{failures:?}");
}

#[test]
fn names_from_the_image_are_escaped() {
    let root = Root::empty();
    root.link("/\x1b[2J|<b>", "[x](y)\n# z");
    let report = root.check(&plain());

    let text = report.to_text();
    assert!(text.contains(r"/\u{1b}[2J|<b> is a link to [x](y)\n# z"));
    let markdown = report.render(Style::Markdown, Detail::Brief);
    assert!(markdown.contains(r"- /\\u{1b}\[2J\|\<b\> is a link to \[x\](y)\\n\# z"));
}
