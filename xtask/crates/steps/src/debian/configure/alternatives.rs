//! What `update-alternatives --install` does: links, and the records that the real tool reads.

use std::collections::BTreeMap;

use dunnage_store::{Entry, Kind, Result};

use super::super::root::Root;
use super::super::script::UNKNOWN;

const LINKS: &str = "/etc/alternatives";
const RECORDS: &str = "/var/lib/dpkg/alternatives";

/// The groups that gained a choice, by name.
#[derive(Default)]
pub struct Alternatives(BTreeMap<String, Group>);

#[derive(Default)]
struct Group {
    /// The base chose by hand, and its choice stays.
    is_manual: bool,
    link: String,
    /// Name to link, for the links that follow the main one.
    slaves: BTreeMap<String, String>,
    /// By the path that the main link would lead to.
    choices: BTreeMap<String, Choice>,
}

struct Choice {
    priority: i64,
    /// Name to path.
    slaves: BTreeMap<String, String>,
}

impl Alternatives {
    /// Follows one call of the tool, and says whether it was understood.
    pub fn follow(&mut self, arguments: &[&str], root: &Root) -> Result<bool> {
        let Some(start) = arguments.iter().position(|it| *it == "--install") else {
            return Ok(true);
        };
        let [link, name, target, priority, rest @ ..] = &arguments[start + 1..] else {
            return Ok(false);
        };
        let Ok(priority) = priority.parse() else {
            return Ok(false);
        };
        if !is_plain(link, name, target) {
            return Ok(false);
        }
        // The call is in a branch that would not have run.
        if !root.has(target) {
            return Ok(true);
        }

        let recorded = Group::parse(&root.read(&format!("{RECORDS}/{name}"))?);
        let group = self.0.entry(name.to_string());
        let group = group.or_insert(recorded.unwrap_or_default());
        group.link = link.to_string();
        let mut slaves = BTreeMap::new();
        for words in rest.windows(4) {
            if let ["--slave", link, name, target] = words
                && is_plain(link, name, target)
            {
                group.slaves.insert(name.to_string(), link.to_string());
                slaves.insert(name.to_string(), target.to_string());
            }
        }
        let choice = Choice { priority, slaves };
        group.choices.insert(target.to_string(), choice);
        Ok(!rest.iter().any(|word| word.contains(UNKNOWN)))
    }

    pub fn write(&self, root: &mut Root) -> Result<()> {
        for (name, group) in &self.0 {
            root.write(&format!("{RECORDS}/{name}"), group.record())?;
            if group.is_manual {
                continue;
            }
            // Of equals, the one in use stays, or else the first is taken.
            let in_use = root.all.get(&format!("{LINKS}/{name}")).cloned();
            let rank = |(target, choice): &(&String, &Choice)| {
                (choice.priority, in_use == Some(Entry::link(*target)))
            };
            let Some((target, best)) = group.choices.iter().rev().max_by_key(rank) else {
                continue;
            };

            make_links(root, &group.link, name, target)?;
            for (name, target) in &best.slaves {
                make_links(root, &group.slaves[name], name, target)?;
            }
        }
        Ok(())
    }
}

fn is_plain(link: &str, name: &str, target: &str) -> bool {
    let is_known = |word: &&str| !word.is_empty() && !word.contains([UNKNOWN, '\n', '*']);
    let are_absolute = link.starts_with('/') && target.starts_with('/');
    [link, name, target].iter().all(is_known) && are_absolute && !name.contains('/')
}

fn make_links(root: &mut Root, link: &str, name: &str, target: &str) -> Result<()> {
    if !root.has(target) {
        return Ok(());
    }
    let choice = format!("{LINKS}/{name}");
    root.put(&choice, Entry::link(target))?;

    // The real tool does not replace a file with a link either.
    let there = root.all.get(&root.place_of(link)?);
    if there.is_none_or(|entry| matches!(entry.kind, Kind::Link(_))) {
        root.put(link, Entry::link(choice))?;
    }
    Ok(())
}

impl Group {
    /// A record has the mode, the link and each slave's name and link. After a blank line, it has
    /// each choice's path, priority and path for each slave.
    fn parse(record: &str) -> Option<Self> {
        let mut lines = record.lines();
        let mut group = Self {
            is_manual: lines.next()? == "manual",
            link: lines.next()?.into(),
            ..Self::default()
        };
        let mut names = Vec::new();
        while let Some(name) = lines.next().filter(|it| !it.is_empty()) {
            group.slaves.insert(name.into(), lines.next()?.into());
            names.push(name);
        }
        while let Some(target) = lines.next().filter(|it| !it.is_empty()) {
            let priority = lines.next()?.parse().ok()?;
            let mut slaves = BTreeMap::new();
            for (name, path) in names.iter().zip(&mut lines) {
                if !path.is_empty() {
                    slaves.insert(name.to_string(), path.into());
                }
            }
            group
                .choices
                .insert(target.into(), Choice { priority, slaves });
        }
        Some(group)
    }

    fn record(&self) -> String {
        let mode = if self.is_manual { "manual" } else { "auto" };
        let mut record = format!("{mode}\n{}\n", self.link);
        for (name, link) in &self.slaves {
            record += &format!("{name}\n{link}\n");
        }
        record += "\n";
        for (target, choice) in &self.choices {
            record += &format!("{target}\n{}\n", choice.priority);
            for name in self.slaves.keys() {
                record.extend([choice.slaves.get(name).map_or("", String::as_str), "\n"]);
            }
        }
        record + "\n"
    }
}
