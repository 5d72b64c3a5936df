//! Linux has no Metal compiler, so this is the nearest check there is.

use std::process::Command;

#[test]
fn the_metal_dialect_is_valid_cxx14() {
    let flags = "-x c++ -std=c++14 -fsyntax-only -nostdinc -Itests/metal -D__METAL_VERSION__=310";
    let warnings = ["-Werror=c++17-extensions", "-Wno-attributes"];
    let output = Command::new("c++")
        .args(flags.split(' '))
        .args(warnings)
        .arg("../kernels/kernels.cu")
        .output();
    let output = output.expect("this test needs a C++ compiler named c++");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
