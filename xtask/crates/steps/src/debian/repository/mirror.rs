//! Where a repository is. The lock file holds no address, so each machine finds its own.

use std::fs;
use std::process::Command;

use dunnage_recipe::DebianRepository;
use dunnage_store::{Result, bad_input};

use super::super::root::os_release_field;
use crate::process;

/// The recipe's mirror or that of the host's apt, with no slash at the end.
pub fn of(repository: &DebianRepository) -> Result<String> {
    let suite = &repository.suite;
    let mirror = repository.mirror.clone().or_else(|| of_host(suite));
    let mirror = mirror.ok_or_else(|| {
        bad_input!("this host's apt knows no mirror for `{suite}`").hint("name one with `mirror`")
    })?;
    Ok(mirror.trim_end_matches('/').into())
}

fn of_host(suite: &str) -> Option<String> {
    let mut apt = Command::new("apt-get");
    apt.args(["indextargets", "--no-release-info"]);
    apt.args(["--format", "$(RELEASE) $(REPO_URI)", "Created-By: Packages"]);
    let sources = process::output(&mut apt).ok()?;
    let mirror_of = |wanted: &str| {
        let mut sources = sources.lines().filter_map(|line| line.split_once(' '));
        let found = sources.find(|(suite, mirror)| *suite == wanted && mirror.starts_with("http"));
        found.map(|(_, mirror)| mirror.to_owned())
    };
    if let Some(mirror) = mirror_of(suite) {
        return Some(mirror);
    }

    // The mirror of the host's own release has the others too, and likewise for `-security`.
    let os_release = fs::read_to_string("/etc/os-release").ok()?;
    let own = os_release_field(&os_release, "VERSION_CODENAME")?;
    let pocket = suite.find('-').map_or("", |at| &suite[at..]);
    mirror_of(&format!("{own}{pocket}")).or_else(|| mirror_of(own))
}
