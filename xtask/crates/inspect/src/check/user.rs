//! The image's user: whether there is one, and with which rights its program starts.

use dunnage_store::Entry;

use super::{Checker, ENTRYPOINT, Finding, USER};
use crate::Facts;
use crate::loader::Conditions;
use crate::user::{Access, Unresolved, User};

const SETUID: u32 = 0o4000;

/// Without the group's execute bit, the setgid bit means something else.
const SETGID: u32 = 0o2010;

/// `CAP_DAC_OVERRIDE` and `CAP_DAC_READ_SEARCH`.
const READS_ANY_FILE: u64 = 0b110;

/// The capabilities that Docker gives a container unless it is told otherwise.
const DEFAULT_CAPABILITIES: u64 = 0xa804_25fb;

pub(super) fn check(checker: &mut Checker) {
    check_capabilities(checker);

    let system = checker.system;
    let Some(name) = &system.options.user else {
        return;
    };
    checker.ran.insert(USER);
    match User::of_image(system.tree, system.options) {
        Ok(_) => check_libraries(checker),
        Err(Unresolved::Refused(why)) => {
            let finding = Finding::failure(
                USER,
                "unknown-user",
                "",
                format!("runs as `{name}`, but {why}"),
            )
            .about(name);
            checker.add(finding.hint("add the account, or give numbers, as in 1000:1000"));
        }
        Err(Unresolved::Unread(file)) => {
            let message = format!("was not read, so the user `{name}` is unknown");
            checker.add(Finding::not_checked(USER, "unread-accounts", file, message));
        }
    }
}

/// One warning for all the libraries that the user cannot read. Where the entrypoint needs one, the
/// check of libraries fails too.
fn check_libraries(checker: &mut Checker) {
    let system = checker.system;
    let denied: Vec<_> = system
        .binaries()
        .filter(|binary| !binary.elf.is_program && checker.is_payload(binary.path))
        .filter_map(|binary| {
            let why = system.user.denial(system, binary.path, Access::Read)?;
            Some((binary.path, why))
        })
        .collect();
    let Some(((path, why), others)) = denied.split_first() else {
        return;
    };
    let message = match others.len() {
        0 => why.clone(),
        more => format!("{why}, and neither can the user read {more} more"),
    };
    let paths = denied.iter().map(|(path, _)| path);
    checker.add(Finding::warning(USER, "unreadable-libraries", path, message).about_all(paths));
}

/// Linux refuses to start a program that counts on a capability which its container may not have.
fn check_capabilities(checker: &mut Checker) {
    for path in checker.started.clone() {
        let Some(entry) = checker.system.tree.get(path) else {
            continue;
        };
        let is_program = entry.as_file().is_some_and(|facts| facts.elf().is_some());
        if is_program
            && let Some(capabilities) = Capabilities::of(entry)
            && capabilities.are_effective
            && capabilities.permitted & !DEFAULT_CAPABILITIES != 0
        {
            let message = "has file capabilities that a container lacks by default";
            let finding = Finding::warning(ENTRYPOINT, "capabilities", path, message)
                .about(format_args!("{:x}", capabilities.permitted));
            checker.add(finding.hint("it starts only with --cap-add for each of them"));
        }
    }
}

/// How a program is loaded. Only those that the image starts are sure to run as its user.
pub(super) fn conditions_for(checker: &Checker, program: &str) -> Conditions {
    let mut conditions = Conditions::default();
    let system = checker.system;
    if !checker.started.contains(&program) {
        return conditions;
    }
    let Some(entry) = system.tree.get(program) else {
        return conditions;
    };

    let mut user = system.user.clone();
    let (owner, group) = entry.owner;
    if entry.mode & SETUID == SETUID {
        user.id = owner;
    }
    if entry.mode & SETGID == SETGID {
        user.group = group;
    }
    conditions.is_secure = user != system.user;

    if let Some(capabilities) = Capabilities::of(entry)
        && !system.user.is_root()
    {
        conditions.is_secure |= capabilities.are_effective || capabilities.permitted != 0;
        if capabilities.are_effective && capabilities.permitted & READS_ANY_FILE != 0 {
            user = User::default();
        }
    }
    conditions.user = user;
    conditions
}

/// What `setcap` gave a file.
struct Capabilities {
    permitted: u64,
    are_effective: bool,
}

impl Capabilities {
    /// The attribute is a list of little-endian words: flags, then the low halves of the permitted
    /// and the inheritable set, then their high halves.
    fn of(entry: &Entry<Facts>) -> Option<Self> {
        let hexadecimal = entry.xattrs.get("security.capability")?;
        let word = |index: usize| {
            let digits = hexadecimal.get(index * 8..)?.get(..8)?;
            let word = u32::from_str_radix(digits, 16).ok()?;
            Some(u64::from(word.swap_bytes()))
        };
        Some(Self {
            permitted: word(1)? | word(3).unwrap_or(0) << 32,
            are_effective: word(0)? & 1 != 0,
        })
    }
}
