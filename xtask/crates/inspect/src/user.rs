//! Whom an image runs as, and which files Linux lets that user open.

use dunnage_store::{Entry, Kind, Tree, path};

use crate::facts::{Account, Format};
use crate::loader::System;
use crate::{CheckOptions, Facts, lookup};

const USERS: &str = "/etc/passwd";
const GROUPS: &str = "/etc/group";

/// runc and containerd take no higher number for a user or group.
const HIGHEST_ID: u64 = i32::MAX as u64;

const ACCESS_CONTROL_LIST: &str = "system.posix_acl_access";

/// The default is root.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct User {
    pub id: u64,
    pub group: u64,
    pub other_groups: Vec<u64>,
}

/// Why an image's `User` stands for nobody.
pub(crate) enum Unresolved {
    /// An engine refuses it, for this reason.
    Refused(String),
    /// This file is there, but was not read as a list of accounts.
    Unread(&'static str),
}

/// Each value is the bit of a mode that grants it to others.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read = 0o4,
    Execute = 0o1,
}

impl User {
    /// Follows `GetExecUser` of runc and Docker. A number needs no account, and a name does.
    pub fn of_image(tree: &Tree<Facts>, options: &CheckOptions) -> Result<Self, Unresolved> {
        let Some(setting) = &options.user else {
            return Ok(Self::default());
        };
        let (user_name, group_name) = setting.split_once(':').unwrap_or((setting, ""));
        let user_name = if user_name.is_empty() { "0" } else { user_name };

        let (id, account) = look_up(tree, USERS, user_name)?;
        let mut user = Self {
            id,
            ..Self::default()
        };
        if !group_name.is_empty() {
            (user.group, _) = look_up(tree, GROUPS, group_name)?;
        } else if let Some(account) = account {
            user.group = account.group_or_members.parse().unwrap_or(0);
            for group in accounts(tree, GROUPS)? {
                let mut members = group.group_or_members.split(',');
                if members.any(|member| member == account.name) {
                    user.other_groups.push(group.id);
                }
            }
        }
        Ok(user)
    }

    pub fn is_root(&self) -> bool {
        self.id == 0
    }

    /// Why this user may not read or run the file that `path` leads to, as the rest of a sentence.
    pub fn denial(&self, system: &System, path: &str, access: Access) -> Option<String> {
        if self.is_root() && access == Access::Read {
            return None;
        }
        let tree = system.tree;
        let (real_path, entry) = tree.resolve(&system.absolute(path))?;
        if access == Access::Execute && !lookup::is_executable(tree, real_path) {
            return Some("is not executable".into());
        }
        if self.is_root() {
            return None;
        }

        let id = self.id;
        if let Some((folder, entry)) = self.closed_folder(system, path) {
            let rights = rights(entry);
            return Some(format!(
                "lies behind {folder}, which user {id} may not enter ({rights})"
            ));
        }
        if self.may(entry, access) {
            return None;
        }
        let verb = match access {
            Access::Read => "read",
            Access::Execute => "run",
        };
        Some(format!(
            "may not be {verb} by user {id} ({})",
            rights(entry)
        ))
    }

    /// The first folder on the way to `path` that this user may not search. The path must lead to
    /// something, so that its links have an end.
    fn closed_folder<'a>(
        &self,
        system: &System<'a>,
        path: &str,
    ) -> Option<(String, &'a Entry<Facts>)> {
        let tree = system.tree;
        // An engine enters the working folder before it gives up its rights.
        let mut folder = if path.starts_with('/') {
            String::from("/")
        } else {
            tree.locate(&system.absolute("."))?
        };

        let mut pending: Vec<&str> = path::names(path).rev().collect();
        while let Some(name) = pending.pop() {
            if let Some(entry) = tree.get(&folder)
                && !self.may(entry, Access::Execute)
            {
                return Some((folder, entry));
            }
            if name == ".." {
                folder = path::parent(&folder).into();
                continue;
            }
            let next = path::join(&folder, name);
            match tree.get(&next).map(|entry| &entry.kind) {
                Some(Kind::Link(target)) => {
                    if target.starts_with('/') {
                        folder = "/".into();
                    }
                    pending.extend(path::names(target).rev());
                }
                _ => folder = next,
            }
        }
        None
    }

    /// Only one class of a mode counts: the owner's, or else the group's, or else that of others.
    fn may(&self, entry: &Entry<Facts>, access: Access) -> bool {
        let (owner, group) = entry.owner;
        let granted = if owner == self.id {
            entry.mode >> 6
        } else if entry.xattrs.contains_key(ACCESS_CONTROL_LIST) {
            // The list is not read, and may grant anything.
            return true;
        } else if group == self.group || self.other_groups.contains(&group) {
            entry.mode >> 3
        } else {
            entry.mode
        };
        granted & access as u32 != 0
    }
}

fn rights(entry: &Entry<Facts>) -> String {
    let (owner, group) = entry.owner;
    format!("mode {:04o}, owner {owner}:{group}", entry.mode)
}

/// The number that a name or number stands for, and its first account in `file`.
fn look_up<'a>(
    tree: &'a Tree<Facts>,
    file: &'static str,
    name: &str,
) -> Result<(u64, Option<&'a Account>), Unresolved> {
    let mut accounts = accounts(tree, file)?.iter();
    let Ok(number) = name.parse::<i128>() else {
        return match accounts.find(|account| account.name == name) {
            Some(account) => Ok((account.id, Some(account))),
            None => Err(Unresolved::Refused(format!(
                "there is no `{name}` in {file}"
            ))),
        };
    };
    match u64::try_from(number) {
        Ok(id) if id <= HIGHEST_ID => Ok((id, accounts.find(|account| account.id == id))),
        _ => Err(Unresolved::Refused(format!(
            "{name} is not between 0 and {HIGHEST_ID}"
        ))),
    }
}

fn accounts<'a>(tree: &'a Tree<Facts>, file: &'static str) -> Result<&'a [Account], Unresolved> {
    let Some((_, facts)) = lookup::open_file(tree, file) else {
        return Ok(&[]);
    };
    match facts.format() {
        Some(Format::Accounts(accounts)) => Ok(accounts),
        _ => Err(Unresolved::Unread(file)),
    }
}
