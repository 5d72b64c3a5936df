//! Finds before any step runs what would stop the build after the last one. It refuses only what is
//! certain: a step may put anything at or inside its rule's `to`.

use std::collections::HashMap;

use dunnage_recipe::{Healthcheck, ImageRecipe, Owner};
use dunnage_store::disk::HostFile;
use dunnage_store::{Entry, Error, Kind, Result, Tree, bad_input, path, refused};

use crate::accounts::{Accounts, GROUP, PASSWD};
use crate::front;
use crate::payload::{Origin, OutwardLink, Payload, Rule, claimed_twice, inside_a_file};
use crate::plan::Side;

pub(crate) fn claimed_by_both(first: &str, second: &str, name: &str) -> Error {
    bad_input!("the payloads `{first}` and `{second}` both claim {name}, and differ on it")
        .hint("leave it out of one with `exclude`, or make its content, mode and owner the same")
}

fn is_within(name: &str, folder: &str) -> bool {
    path::strip(name, folder).is_some()
}

/// Whether one of the paths is the other, or lies inside it.
pub(crate) fn overlap(a: &str, b: &str) -> bool {
    is_within(a, b) || is_within(b, a)
}

/// Refuses two rules that plainly claim one path.
pub(crate) fn require_no_clash(payloads: &[Payload]) -> Result<()> {
    let mut rules = Vec::new();
    for payload in payloads {
        rules.extend(payload.rules.iter().map(|rule| (payload.name, rule)));
    }

    let mut claims = Claims::default();
    for (number, &(payload, rule)) in rules.iter().enumerate() {
        if let Some(target) = &rule.files.link {
            claims.add(payload, rule, &rule.to, Entry::link(target))?;
        }
        // Most files lie where no other rule reaches, and are passed over.
        let mut others: Vec<&str> = rules.iter().map(|(_, other)| &*other.to).collect();
        others.remove(number);
        others.retain(|to| overlap(to, &rule.to));
        for item in rule.placed_from_project() {
            if !item.entry.is_folder() && others.iter().any(|to| overlap(to, &item.to)) {
                claims.add(payload, rule, &item.to, item.entry.clone())?;
            }
        }
    }

    for (payload, rule) in rules {
        claims
            .require_way_to(payload, rule)
            .map_err(|error| error.within(&rule.heading))?;
    }
    Ok(())
}

/// Files are read only if nothing else tells them apart.
fn are_identical(a: &Entry<HostFile>, b: &Entry<HostFile>) -> Result<bool> {
    if a == b {
        return Ok(true);
    }
    let size = |file: &HostFile| file.stat.size;
    Ok(a.map(size) == b.map(size) && a.try_map(HostFile::hash)? == b.try_map(HostFile::hash)?)
}

/// Files and links by their paths in the image, each with its payload.
#[derive(Default)]
struct Claims<'a>(HashMap<&'a str, (&'a str, Entry<HostFile>)>);

impl<'a> Claims<'a> {
    fn add(
        &mut self,
        payload: &'a str,
        rule: &Rule,
        name: &'a str,
        entry: Entry<HostFile>,
    ) -> Result<()> {
        match self.0.insert(name, (payload, entry.clone())) {
            Some((other, earlier)) if other != payload => match are_identical(&earlier, &entry)? {
                true => Ok(()),
                false => Err(claimed_by_both(other, payload, name)),
            },
            Some((_, earlier)) if earlier != entry => {
                Err(claimed_twice(name).within(&rule.heading))
            }
            _ => Ok(()),
        }
    }

    /// Fails if another rule puts a file where this one needs a folder, or a step's output.
    fn require_way_to(&self, payload: &str, rule: &Rule) -> Result<()> {
        // A link of another payload is followed.
        let is_in_the_way = |name: &str| {
            let claim = self.0.get(name);
            claim.is_some_and(|(other, entry)| *other == payload || entry.as_file().is_some())
        };
        if let Some(file) = path::ancestors(&rule.to).find(|above| is_in_the_way(above)) {
            return Err(inside_a_file(&rule.to, file));
        }

        let placed = rule.placed_from_project();
        let is_own = rule.files.link.is_some() || placed.first().is_some_and(|it| it.to == rule.to);
        // A step may make the same file that another payload has.
        let is_of_another = self
            .0
            .get(&*rule.to)
            .is_some_and(|(other, _)| *other != payload);
        let may_be_identical =
            is_of_another && rule.files.step.is_some() && rule.files.from.is_some();
        if !is_own && !may_be_identical && is_in_the_way(&rule.to) {
            return Err(claimed_twice(&rule.to));
        }
        Ok(())
    }
}

/// What is known of an image before its steps have run.
pub(crate) struct Outline<'a, F> {
    below: &'a Tree<F>,
    payloads: &'a [Payload<'a>],
    /// Every link that is known, by its real path.
    links: Tree<()>,
}

impl<'a, F> Outline<'a, F> {
    pub fn new(below: &'a Tree<F>, payloads: &'a [Payload<'a>]) -> Self {
        let mut outline = Self {
            below,
            payloads,
            links: Tree::new(),
        };
        for (name, entry) in below.iter() {
            if let Kind::Link(target) = &entry.kind {
                outline.links.insert(name.into(), Entry::link(target));
            }
        }
        for rule in payloads.iter().flat_map(|payload| &payload.rules) {
            if let Some(target) = &rule.files.link {
                outline.add_link(&rule.to, target);
            }
            for item in rule.placed_from_project() {
                match &item.entry.kind {
                    Kind::Link(target) => outline.add_link(&item.to, target),
                    // A file replaces a link of the base.
                    Kind::File(_) if below.get(&item.to).is_some() => {
                        outline.links.remove(&item.to);
                    }
                    _ => {}
                }
            }
        }
        outline
    }

    fn add_link(&mut self, name: &str, target: &str) {
        self.links.insert(self.landed(name), Entry::link(target));
    }

    fn real(&self, name: &str) -> String {
        self.links.locate(name).unwrap_or_else(|| name.into())
    }

    /// The real path of `name` itself, even if it is a link.
    fn landed(&self, name: &str) -> String {
        path::join(&self.real(path::parent(name)), path::file_name(name))
    }

    /// Whether `payload` may put something at `name`, or at what that leads to.
    pub fn may_come_from(&self, payload: &Payload, name: &str) -> bool {
        let real = self.real(name);
        payload.rules.iter().any(|rule| {
            let to = self.real(&rule.to);
            if matches!(rule.origin, Origin::Step(..)) {
                return overlap(&real, &to) || is_within(&self.landed(name), &to);
            }
            let mut placed = rule.placed_from_project().iter();
            let is_it = |to: &str| to.ends_with(path::file_name(&real)) && self.landed(to) == real;
            let is_its_folder = rule.files.link.is_none() && is_within(&to, &real);
            is_its_folder || placed.any(|item| is_it(&item.to))
        })
    }

    fn may_come_from_a_payload(&self, name: &str) -> bool {
        let mut payloads = self.payloads.iter();
        payloads.any(|payload| self.may_come_from(payload, name))
    }

    fn may_exist(&self, name: &str) -> bool {
        self.below.resolve(&self.real(name)).is_some() || self.may_come_from_a_payload(name)
    }

    /// `accounts` are those of the layers below.
    pub fn check(&self, recipe: &ImageRecipe, accounts: &Accounts) -> Result<()> {
        let entrypoint = recipe.config.entrypoint.as_ref().and_then(|it| it.first());
        // With no steps, the image itself is soon there to be checked, which says more.
        let has_steps = self.payloads.iter().any(|it| it.steps().next().is_some());
        if has_steps {
            self.require_links_lead_somewhere()?;
            if let Some(program) = entrypoint.filter(|program| program.starts_with('/')) {
                self.require_entrypoint(program)?;
            }
        }

        let health_check = recipe.config.healthcheck.as_ref();
        if let Some(program) = health_check.and_then(Healthcheck::program)
            && program.starts_with('/')
            && !self.may_exist(program)
        {
            let error = bad_input!("the health check runs {program}, which is not in the image");
            return Err(error.hint("write test = [\"CMD\", PROGRAM, …] for a program that is"));
        }
        self.require_known_names(recipe, accounts)
    }

    fn require_links_lead_somewhere(&self) -> Result<()> {
        for rule in self.payloads.iter().flat_map(|payload| &payload.rules) {
            if let Origin::Project(taken) = &rule.origin {
                OutwardLink::require_all(&taken.outward_links, |link| self.may_exist(link))?;
            }
        }
        Ok(())
    }

    fn require_entrypoint(&self, program: &str) -> Result<()> {
        if !self.may_exist(program) {
            let error = refused!("{program} is the entrypoint, but no rule puts it in the image");
            return Err(error.hint("correct `entrypoint`, or the `to` of the front's rule"));
        }

        let is_front = |payload: &&Payload| payload.side == Side::Front;
        let Some(front) = self.payloads.iter().find(is_front) else {
            return Ok(());
        };
        // Another payload's step may make the entrypoint a link to the front.
        let is_from_a_step = self.payloads.iter().flat_map(|it| &it.rules).any(|rule| {
            matches!(rule.origin, Origin::Step(..))
                && is_within(&self.real(program), &self.real(&rule.to))
        });
        if is_from_a_step || self.may_come_from(front, program) {
            return Ok(());
        }

        let folder = front::common_destination(front).map(|folder| self.real(folder));
        let is_empty = |folder: String| self.below.inside(&folder).next().is_none();
        if folder.is_some_and(is_empty) {
            return Ok(());
        }

        let placed = front.placed_from_project();
        let files = placed.filter(|item| !item.entry.is_folder()).count();
        let links = front.rules.iter().filter(|it| it.files.link.is_some());
        let fewest_files = files + links.count() + front.steps().count();
        if fewest_files != 1 {
            return Err(front::is_unclear(front.name));
        }
        Ok(())
    }

    fn require_known_names(&self, recipe: &ImageRecipe, accounts: &Accounts) -> Result<()> {
        if self.may_come_from_a_payload(PASSWD) || self.may_come_from_a_payload(GROUP) {
            return Ok(());
        }
        for rule in self.payloads.iter().flat_map(|payload| &payload.rules) {
            if let Some(owner) = &rule.files.owner {
                let ids = accounts.ids_of(owner);
                ids.map_err(|error| error.within(&rule.heading))?;
            }
        }

        // A base's accounts are not read for this alone.
        let are_all_known = self.below.get(PASSWD).is_none() || !recipe.users.is_empty();
        if let Some(user) = &recipe.config.user
            && let Ok(user) = user.parse::<Owner>()
            && are_all_known
        {
            let ids = accounts.ids_of(&user);
            ids.map_err(|error| error.within("`user` in [config]"))?;
        }
        Ok(())
    }
}
