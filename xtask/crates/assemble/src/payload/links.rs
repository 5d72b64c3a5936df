//! Links that lead out of the folder that a rule takes, as those of a model cache do.

use std::path::Path;

use dunnage_store::{Kind, Result, Tree, bad_input, disk, path, text};

use super::Placed;

/// A container's engine fills these, so no image has what a link into them leads to.
const SUPPLIED_AT_RUN_TIME: [&str; 4] = ["/dev", "/proc", "/sys", "/run"];

/// A link that works where it is taken from, but needs more of the image to work there.
#[derive(Clone)]
pub struct OutwardLink {
    to: String,
    target: String,
}

impl OutwardLink {
    /// Fails unless the path in the image of each link `leads_somewhere`.
    pub fn require_all<'a>(
        links: impl IntoIterator<Item = &'a Self>,
        leads_somewhere: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let dangling: Vec<_> = links
            .into_iter()
            .filter(|link| !leads_somewhere(&link.to))
            .map(|link| format!("{} -> {}", link.to, link.target))
            .collect();
        if dangling.is_empty() {
            return Ok(());
        }
        let error = bad_input!(
            "these links would dangle, since their files lie outside the folder that is taken:{}",
            text::listing(dangling)
        );
        Err(error.hint(
            "take what they lead to as well, or name each link in a `from` of its own, which \
             follows it; to ship one as it is, `exclude` it and write a `link` rule",
        ))
    }
}

/// `folder` is the real path of what the rule takes from the project at `root`.
pub(super) fn leaving_host_folder<F>(
    placed: &[Placed<F>],
    root: &Path,
    folder: &Path,
) -> Vec<OutwardLink> {
    outward(placed, |link| {
        let real = disk::host_path(root, link).canonicalize().ok()?;
        Some(real.starts_with(folder))
    })
}

pub(super) fn leaving_folder<F>(
    placed: &[Placed<F>],
    tree: &Tree<F>,
    folder: &str,
) -> Vec<OutwardLink> {
    outward(placed, |link| {
        let (real, _) = tree.resolve(link)?;
        Some(path::strip(real, folder).is_some())
    })
}

/// `stays_inside` gives `None` for a link that leads nowhere even at its source. Such a link can
/// only be meant for the image.
fn outward<F>(
    placed: &[Placed<F>],
    stays_inside: impl Fn(&str) -> Option<bool>,
) -> Vec<OutwardLink> {
    let mut links = Vec::new();
    for item in placed {
        let Kind::Link(target) = &item.entry.kind else {
            continue;
        };
        let leads_into = |folder: &&str| path::strip(target, folder).is_some();
        let only_descends = !target.starts_with('/') && !target.contains("..");
        if only_descends || SUPPLIED_AT_RUN_TIME.iter().any(leads_into) {
            continue;
        }
        let Some(is_inside) = stays_inside(&item.from) else {
            continue;
        };
        // An absolute path does not move with the folder.
        if !is_inside || target.starts_with('/') {
            links.push(OutwardLink {
                to: item.to.clone(),
                target: target.clone(),
            });
        }
    }
    links
}
