//! Supplies what users expect of maintainer scripts, from the packages' files alone.

mod accounts;
mod alternatives;
mod certificates;
mod loader_cache;

use dunnage_store::{Entry, Result, Store, path, progress};

pub use certificates::armored_blocks;

use super::Installation;
use super::archive::Deb;
use super::root::Root;
use super::script::{self, UNKNOWN};
use accounts::Accounts;
use alternatives::Alternatives;

/// Files that `base-files` and `libc-bin` copy into place.
const DEFAULT_FILES: [(&str, &str); 4] = [
    ("/usr/share/base-files/profile", "/etc/profile"),
    ("/usr/share/base-files/dot.profile", "/root/.profile"),
    ("/usr/share/base-files/dot.bashrc", "/root/.bashrc"),
    ("/usr/share/libc-bin/nsswitch.conf", "/etc/nsswitch.conf"),
];
const UTC: &str = "/usr/share/zoneinfo/Etc/UTC";
/// The folders that `base-files` makes.
const STANDARD_FOLDERS: [&str; 10] = [
    "/media",
    "/mnt",
    "/opt",
    "/srv",
    "/usr/local/bin",
    "/usr/local/etc",
    "/usr/local/include",
    "/usr/local/lib",
    "/usr/local/sbin",
    "/usr/local/share",
];

pub fn all(
    root: &mut Root,
    debs: &[Deb],
    installation: &Installation,
    store: &Store,
) -> Result<()> {
    let is_installed = |name: &str| debs.iter().any(|deb| deb.name() == name);
    if is_installed("base-files") {
        for folder in STANDARD_FOLDERS {
            root.put_unless_there(folder, Entry::folder())?;
        }
    }
    if is_installed("tzdata") && root.has(UTC) {
        root.put_unless_there("/etc/localtime", Entry::link(UTC))?;
    }
    for (default, name) in DEFAULT_FILES {
        if let Some(entry) = root.added.get(default).cloned() {
            root.put_unless_there(name, entry)?;
        }
    }

    let mut accounts = Accounts::of(root, &installation.users)?;
    let mut alternatives = Alternatives::default();
    for deb in debs {
        accounts.add_declared_by(deb, root)?;
        let mut commands = script::commands(&deb.control_text("preinst", store)?, "install");
        commands.extend(script::commands(
            &deb.control_text("postinst", store)?,
            "configure",
        ));

        for command in commands {
            let program = path::file_name(&command[0]);
            let arguments = Vec::from_iter(command[1..].iter().map(String::as_str));
            let is_understood = match program {
                "update-alternatives" => alternatives.follow(&arguments, root)?,
                "adduser" | "useradd" | "addgroup" | "groupadd" => {
                    accounts.follow(program, &arguments)
                }
                _ => true,
            };
            if !is_understood {
                let command = command.join(" ").replace(UNKNOWN, "…");
                progress::note(format!(
                    "{}: a part of `{command}` is known only by running its script, \
                     and is left out",
                    deb.name()
                ));
            }
        }
    }
    accounts.write(root)?;
    alternatives.write(root)?;

    if is_installed("ca-certificates") {
        certificates::write(root)?;
    }
    // Last, since an alternative may be a library.
    loader_cache::write(root, &installation.pinned.architecture)
}
