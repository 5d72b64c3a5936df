//! What the tests of every crate share: finding peers, and running them.

mod cosign;
pub mod cuda_project;
#[cfg(feature = "images")]
pub mod images;
pub mod registry;
mod relay;

use std::io::Write;
use std::process::Command;

/// Whether a test can go on. Without what it needs it says so and skips, but under `CI=true` it
/// fails.
pub fn require(what: &str, available: bool) -> bool {
    if !available {
        assert!(
            std::env::var("CI").as_deref() != Ok("true"),
            "this test needs {what}"
        );
        // Written past the harness, which hides what a passing test prints.
        let line = format!("skipped: needs {what}\n");
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
    available
}

/// [`require`] for a program on `PATH`.
pub fn have(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    require(
        program,
        std::env::split_paths(&path).any(|folder| folder.join(program).is_file()),
    )
}

/// Runs a command that must succeed, and returns what it printed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{command:?}: {}\n{stdout}\n{stderr}",
        output.status
    );
    stdout
}

/// A static x86-64 program that exits with 0.
pub fn smallest_program() -> Vec<u8> {
    const EM_X86_64: u16 = 62;
    // mov eax, 60; xor edi, edi; syscall
    static_program(EM_X86_64, b"\xb8\x3c\0\0\0\x31\xff\x0f\x05", 0x1000)
}

/// [`smallest_program`] for arm64.
pub fn smallest_arm64_program() -> Vec<u8> {
    const EM_AARCH64: u16 = 183;
    // mov x8, 93; mov x0, 0; svc 0
    let code = b"\xa8\x0b\x80\xd2\0\0\x80\xd2\x01\0\0\xd4";
    static_program(EM_AARCH64, code, 0x1_0000)
}

fn static_program(machine: u16, code: &[u8], alignment: u64) -> Vec<u8> {
    const LOADED_AT: u64 = 0x40_0000;
    const HEADERS_SIZE: u64 = 64 + 56;
    const READ_AND_EXECUTE: u64 = 5;
    const PT_LOAD: u64 = 1;
    let words =
        |values: &[u64]| -> Vec<u8> { values.iter().flat_map(|it| it.to_le_bytes()).collect() };

    let size = HEADERS_SIZE + code.len() as u64;
    let identity = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0";
    let version = 1u32.to_le_bytes();
    let entry_and_tables = words(&[LOADED_AT + HEADERS_SIZE, 64, 0]);
    let table_sizes = b"\0\0\0\0\x40\0\x38\0\x01\0\0\0\0\0\0\0";
    let kind = READ_AND_EXECUTE << 32 | PT_LOAD;
    let segment = words(&[kind, 0, LOADED_AT, LOADED_AT, size, size, alignment]);
    [
        &identity[..],
        &machine.to_le_bytes(),
        &version,
        &entry_and_tables,
        table_sizes,
        &segment,
        code,
    ]
    .concat()
}
