//! Linux has no Metal compiler, so a C++ compiler checks the syntax of the kernels' Metal dialect.

use std::process::Command;

#[test]
fn the_metal_dialect_is_valid_cxx14() {
    let flags = "-x c++ -std=c++14 -fsyntax-only -nostdinc -Itests/metal -D__METAL_VERSION__=310";
    let warnings = ["-Werror=c++17-extensions", "-Wno-attributes"];
    let output = Command::new("c++")
        .args(flags.split(' '))
        .args(warnings)
        .arg("../kernels/kernels.cu")
        .output()
        .expect("this test needs a C++ compiler named c++");

    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{messages}");
}
