//! Where a repository is. The lock file holds no address, so each machine finds its own.

use std::fs;
use std::process::Command;

use dunnage_recipe::DebianRepository;
use dunnage_store::{Result, bad_input};

use super::super::root::os_release_field;
use crate::process;

/// For a download that failed.
pub const OF_HOST_HINT: &str =
    "with no `mirror`, that of this host's apt is used, which serves only its own distribution";

/// A suite and its mirror, as the host's apt has them.
struct Source<'a> {
    suite: &'a str,
    component: &'a str,
    mirror: String,
}

/// The recipe's mirror or that of the host's apt, with no slash at the end.
pub fn of(repository: &DebianRepository) -> Result<String> {
    let suite = &repository.suite;
    let mirror = repository.mirror.clone().or_else(|| of_host(suite));
    let mirror = mirror.ok_or_else(|| {
        bad_input!("cannot tell a mirror for `{suite}` from this host's apt")
            .hint("name one with `mirror`")
    })?;
    Ok(mirror.trim_end_matches('/').into())
}

fn of_host(suite: &str) -> Option<String> {
    let mut apt = Command::new("apt-get");
    apt.args(["indextargets", "--no-release-info", "--format"]);
    apt.args([
        "$(RELEASE) $(COMPONENT) $(REPO_URI)",
        "Created-By: Packages",
    ]);
    let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let own = os_release_field(&os_release, "VERSION_CODENAME");
    choose(&process::output(&mut apt).ok()?, suite, own)
}

/// `own` is the host's release.
fn choose(targets: &str, suite: &str, own: Option<&str>) -> Option<String> {
    let sources: Vec<_> = targets.lines().filter_map(Source::parse).collect();
    let mirror_of = |suite: &str| archive_of(&sources, suite);

    // The mirror of the host's own release has the others too, and likewise for `-security`.
    let pocket = suite.find('-').map_or("", |at| &suite[at..]);
    mirror_of(suite)
        .or_else(|| mirror_of(&format!("{}{pocket}", own?)))
        .or_else(|| mirror_of(own?))
}

/// Other people's repositories, such as PPAs, also name their suites after the release. Only the
/// distribution's archive has pockets such as `-updates`.
fn archive_of(sources: &[Source], suite: &str) -> Option<String> {
    let has_main = |it: &&Source| it.suite == suite && it.component == "main";
    let mirrors: Vec<_> = sources
        .iter()
        .filter(has_main)
        .map(|it| &it.mirror)
        .collect();
    let has_pockets = |mirror: &&&String| {
        let mut its_own = sources.iter().filter(|it| it.mirror == ***mirror);
        its_own.any(|it| it.suite.contains('-'))
    };
    let is_only_one = |first: &&&String| mirrors.iter().all(|other| other == *first);
    let found = mirrors.iter().find(has_pockets);
    found
        .or(mirrors.first().filter(is_only_one))
        .map(|it| it.to_string())
}

impl<'a> Source<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let [suite, component, uri] = Vec::from_iter(line.split(' '))[..] else {
            return None;
        };
        let mirror = match uri.strip_prefix("mirror+file:") {
            Some(list) => first_listed(list.trim_end_matches('/'))?,
            None => uri.starts_with("http").then(|| uri.to_owned())?,
        };
        Some(Self {
            suite,
            component,
            mirror,
        })
    }
}

/// Cloud images name a file that has a mirror at the start of each line.
fn first_listed(list: &str) -> Option<String> {
    let text = fs::read_to_string(list).ok()?;
    let line = text.lines().find(|line| line.starts_with("http"))?;
    line.split_whitespace().next().map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_archive_is_told_from_other_repositories_of_the_same_suite() {
        let others = "noble stable http://vendor/\nnoble main http://ppa/\n";
        let release = "noble main http://archive/\n";
        let pockets = "noble-updates main http://archive/\nnoble-security main http://security/\n";
        let all = [others, release, pockets].concat();
        for (targets, suite, mirror) in [
            (&*all, "noble", Some("http://archive/")),
            (&all, "jammy", Some("http://archive/")),
            (&all, "jammy-security", Some("http://security/")),
            (release, "noble-backports", Some("http://archive/")),
            (&[others, release].concat(), "noble", None),
        ] {
            assert_eq!(choose(targets, suite, Some("noble")).as_deref(), mirror);
        }
    }

    #[test]
    fn a_list_of_mirrors_gives_its_first() {
        let list = tempfile::NamedTempFile::new().unwrap();
        fs::write(&list, "# near\nhttp://near/\tpriority:1\nhttp://far/\n").unwrap();
        let targets = format!("noble main mirror+file:{}/", list.path().display());
        assert_eq!(choose(&targets, "noble", None).unwrap(), "http://near/");
    }
}
