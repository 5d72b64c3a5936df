//! Takes the place of `linux.rs` on a system that has neither Landlock nor namespaces.

use std::io;
use std::process::Command;

use super::Grants;

pub(super) fn can_limit_files() -> bool {
    false
}

pub(super) fn can_deny_tcp() -> bool {
    false
}

pub(super) fn restrict(_: &mut Command, _: &Grants) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// The trial of namespaces then fails, for want of `unshare`.
pub(super) fn enter_namespaces(_: &mut Command) {}
