//! The part of an image that a native install holds, and what it may do without.

use dunnage_recipe::{ImageRecipe, Omission, Owner};
use dunnage_store::{Entry, Kind, Result, bad_input, path, progress, text};

use crate::evidence::Description;
use crate::payload::{Origin, Payload};
use crate::preflight::overlap;

const OWNER_LOST: &str = "its owner would be lost";

pub struct InstallScope {
    pub(super) root: String,
    omissions: Vec<Omission>,
    /// `--root` chose the folder, which says as much as that the rest is not wanted.
    is_root_given: bool,
    /// The first release built the image, so its recipe could not say what may be lost.
    only_warns: bool,
}

impl InstallScope {
    pub fn of_recipe(recipe: &ImageRecipe) -> Result<Self> {
        Self::new(recipe.install_root.as_deref(), &recipe.install_omits)
    }

    /// What the image's recipe said, with the `root` and the further omissions of a command line.
    pub fn of_image(
        description: Option<&Description>,
        root: Option<&str>,
        more_omits: &[String],
    ) -> Result<Self> {
        let recipes_root = description.and_then(|built| built.install_root.as_deref());
        let recipes_omits = description.and_then(|built| built.install_omits.as_deref());
        let omits = [recipes_omits.unwrap_or_default(), more_omits].concat();
        Ok(Self {
            is_root_given: root.is_some(),
            only_warns: description.is_some() && recipes_omits.is_none(),
            ..Self::new(root.or(recipes_root), &omits)?
        })
    }

    fn new(root: Option<&str>, omits: &[String]) -> Result<Self> {
        Ok(Self {
            root: path::normalize(root.unwrap_or("/"))?,
            omissions: omits.iter().map(|it| it.parse()).collect::<Result<_>>()?,
            is_root_given: false,
            only_warns: false,
        })
    }

    fn omitted_paths(&self) -> impl Iterator<Item = &str> {
        self.omissions.iter().filter_map(|omission| match omission {
            Omission::Path(name) => Some(name.as_str()),
            _ => None,
        })
    }

    pub(super) fn omits(&self, name: &str) -> bool {
        self.omitted_paths()
            .any(|omitted| path::strip(name, omitted).is_some())
    }

    fn outside_root(&self) -> String {
        format!("outside {}", self.root)
    }

    /// What an install would lose of an entry that is not omitted.
    pub(super) fn loss_of<F>(&self, name: &str, entry: &Entry<F>) -> Option<String> {
        let is_inside = path::strip(name, &self.root).is_some_and(|inner| !inner.is_empty());
        if !is_inside {
            let is_no_loss = entry.is_folder() || self.is_root_given;
            return (!is_no_loss).then(|| self.outside_root());
        }

        if let Kind::Special(what) = &entry.kind {
            Some(format!("a device or pipe ({what})"))
        } else if entry.owner != (0, 0) && !self.omissions.contains(&Omission::Owners) {
            Some(OWNER_LOST.into())
        } else if !entry.xattrs.is_empty() && !self.omissions.contains(&Omission::Attributes) {
            Some("its extended attributes would be lost".into())
        } else {
            None
        }
    }

    /// Finds the losses that the rules alone show. It is for an image with no base, whose links
    /// might lead anywhere.
    pub(crate) fn check_rules(&self, payloads: &[Payload]) -> Result<()> {
        let rules = || payloads.iter().flat_map(|payload| &payload.rules);
        let mut losses = Vec::new();
        for rule in rules() {
            let to = &rule.to;
            let may_follow_link = rules().any(|other| {
                other.files.link.is_some() && path::ancestors(to).any(|above| above == other.to)
            });
            if may_follow_link || self.omitted_paths().any(|omitted| overlap(omitted, to)) {
                continue;
            }

            let is_folder = matches!(rule.origin, Origin::Recipe) && rule.files.link.is_none();
            let has_owner = rule
                .files
                .owner
                .as_ref()
                .is_some_and(|it| !Owner::is_root(it));
            let is_inside = path::strip(to, &self.root).is_some();
            if !is_folder && !overlap(to, &self.root) {
                losses.push(format!("{to}: {}", self.outside_root()));
            } else if is_inside && has_owner && !self.omissions.contains(&Omission::Owners) {
                losses.push(format!("{to}: {OWNER_LOST}"));
            }
        }
        losses.dedup();
        self.require_none(&losses)
    }

    pub(super) fn require_none(&self, losses: &[String]) -> Result<()> {
        if losses.is_empty() {
            return Ok(());
        }
        let losses = text::listing(losses);
        if self.only_warns {
            progress::note(format!("note: the native install does without:{losses}"));
            return Ok(());
        }
        let error = bad_input!("a native install would not hold all of the image:{losses}");
        Err(error.hint(
            "if that is meant, list the paths, \"owners\" or \"attributes\" in the recipe's \
             `install_omits`, or give each to `deploy --omit`",
        ))
    }
}
