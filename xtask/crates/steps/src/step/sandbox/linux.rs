//! Landlock and namespaces. Both are entered by the child, between `fork` and `exec`.

use std::ffi::CStr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, thread};

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, RulesetStatus, Scope, path_beneath_rules,
};
use rustix::fs::{Mode, OFlags};
use rustix::process::{getegid, geteuid};
use rustix::thread::UnshareFlags;

use super::Grants;

/// The first version refuses every rename from one folder to another, which compilers do.
const OLDEST: ABI = ABI::V2;
const FIRST_WITH_TCP: ABI = ABI::V4;
/// An older kernel enforces the part of this that it knows.
const NEWEST: ABI = ABI::V10;

pub(super) fn can_limit_files() -> bool {
    is_enforced(|ruleset| ruleset.handle_access(AccessFs::from_all(OLDEST)))
}

pub(super) fn can_deny_tcp() -> bool {
    is_enforced(|ruleset| ruleset.handle_access(AccessNet::from_all(FIRST_WITH_TCP)))
}

/// Tries a ruleset on a thread of its own, since a container may block any of Landlock's calls.
fn is_enforced(handle: fn(Ruleset) -> Result<Ruleset, RulesetError>) -> bool {
    let trial = thread::spawn(move || {
        let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        handle(strict)?.create()?.restrict_self()
    });
    matches!(trial.join(), Ok(Ok(status)) if status.ruleset == RulesetStatus::FullyEnforced)
}

/// Denies `command` all that `grants` do not give: other files, the network, and the sockets and
/// processes of the host.
pub(super) fn restrict(command: &mut Command, grants: &Grants) -> io::Result<()> {
    let mut ruleset = Some(ruleset_for(grants).map_err(io::Error::other)?);
    let enforce = move || match ruleset.take().map(RulesetCreated::restrict_self) {
        Some(Ok(status)) if status.ruleset != RulesetStatus::NotEnforced => Ok(()),
        _ => Err(io::ErrorKind::Unsupported.into()),
    };
    // SAFETY: the closure only makes system calls. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(enforce) };
    Ok(())
}

fn ruleset_for(grants: &Grants) -> Result<RulesetCreated, RulesetError> {
    // With a device of its own making, root could read the whole disk.
    let write = AccessFs::from_all(NEWEST) & !(AccessFs::MakeBlock | AccessFs::MakeChar);
    Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .handle_access(AccessNet::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?
        .add_rules(path_beneath_rules(
            &grants.readable,
            AccessFs::from_read(NEWEST),
        ))?
        .add_rules(path_beneath_rules(&grants.writable, write))
}

/// Starts `command` as the root of a new user namespace, with no network. The `unshare` program
/// cannot do this under Landlock, since it would have to write to `/proc`.
pub(super) fn enter_namespaces(command: &mut Command) {
    let user_map = format!("0 {} 1", geteuid().as_raw());
    let group_map = format!("0 {} 1", getegid().as_raw());
    let enter = move || {
        // SAFETY: the flags leave the table of file descriptors alone.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNET) }?;
        write(c"/proc/self/setgroups", "deny")?;
        write(c"/proc/self/uid_map", &user_map)?;
        write(c"/proc/self/gid_map", &group_map)
    };
    // SAFETY: the closure only makes system calls. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(enter) };
}

fn write(file: &CStr, text: &str) -> io::Result<()> {
    let file = rustix::fs::open(file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, text.as_bytes())?;
    Ok(())
}
