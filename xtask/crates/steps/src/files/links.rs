//! Makes each link among a step's inputs count by what it leads to.
//!
//! A link to another input stays a link. Any other would dangle in the step's folder, or lead out
//! of it, so it is replaced by what it leads to.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Kind, Result, Tree, bad_input, path};

use super::{Patterns, ProjectFiles, Selector, merge};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AbsoluteLinks {
    Follow,
    /// For a step that only passes links on, so that an absolute one is meant for the image.
    Keep,
}

impl ProjectFiles<'_> {
    pub(crate) fn follow_links(
        &self,
        tree: &mut Tree<HostFile>,
        excluded: &Patterns,
        absolute: AbsoluteLinks,
    ) -> Result<()> {
        // A folder that a link leads to may hold more links.
        let mut seen = HashSet::new();
        loop {
            let mut links = Vec::new();
            for (name, entry) in tree.iter() {
                if let Kind::Link(target) = &entry.kind
                    && (absolute == AbsoluteLinks::Follow || !target.starts_with('/'))
                    && seen.insert(name.to_owned())
                {
                    links.push((name.to_owned(), target.clone()));
                }
            }
            if links.is_empty() {
                return Ok(());
            }
            for (link, target) in links {
                self.follow(tree, &link, &target, excluded)?;
            }
        }
    }

    fn follow(
        &self,
        tree: &mut Tree<HostFile>,
        link: &str,
        target: &str,
        excluded: &Patterns,
    ) -> Result<()> {
        // One that dangles, or leads to a device, has only its text.
        let Some(real) = self
            .real_path(link)
            .filter(|real| real.is_file() || real.is_dir())
        else {
            return Ok(());
        };
        let select = |name: &str| {
            self.select(&Selector::exactly(name.into()), &|name| {
                !excluded.matches(name)
            })
        };

        let Some(input) = self.input_behind(tree, link, target, &real) else {
            self.require_no_loop(link, &real)?;
            merge(tree, select(link)?);
            return Ok(());
        };
        // Only a part of that folder may be an input so far. A link to a folder above it, such as
        // `include/name -> ..`, only gives the inputs a second name.
        let leads_up = path::strip(link, &input).is_some();
        if real.is_dir() && !leads_up {
            for (name, entry) in select(&input)? {
                if tree.get(&name).is_none() {
                    tree.insert(name, entry);
                }
            }
        }
        Ok(())
    }

    fn real_path(&self, name: &str) -> Option<PathBuf> {
        disk::host_path(self.project.root(), name)
            .canonicalize()
            .ok()
    }

    /// The input that a copy of `link` leads to, if that is `real`, where the link itself leads.
    fn input_behind(
        &self,
        tree: &Tree<HostFile>,
        link: &str,
        target: &str,
        real: &Path,
    ) -> Option<String> {
        let climbs_out = path::normalize(&path::join(path::parent(link), target)).is_err();
        if target.starts_with('/') || climbs_out {
            return None;
        }
        let input = tree.locate(link)?;
        let is_in_tree = input == "/" || tree.get(&input).is_some();
        (is_in_tree && self.real_path(&input)? == real).then_some(input)
    }

    fn require_no_loop(&self, link: &str, real: &Path) -> Result<()> {
        for folder in path::ancestors(link).chain(["/"]) {
            if self
                .real_path(folder)
                .is_some_and(|folder| folder.starts_with(real))
            {
                let error = bad_input!("the link `{}` leads to a folder that holds it", &link[1..]);
                return Err(error.hint("remove it, or leave it out with a `!` in `inputs`"));
            }
        }
        Ok(())
    }
}
