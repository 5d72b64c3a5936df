//! An image's users and groups: `/etc/passwd` and `/etc/group`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use dunnage_oci::{Opened, layer};
use dunnage_recipe::{Owner, User};
use dunnage_store::{Context, Entry, Result, Store, Tree, bad_input, disk};

use crate::payload::{Gathered, PayloadFile};
use crate::{FileSystem, LayerChanges};

/// The name in the history of the layer that holds the recipe's `[users]`.
pub(crate) const USERS_LAYER: &str = "(users)";
pub(crate) const PASSWD: &str = "/etc/passwd";
pub(crate) const GROUP: &str = "/etc/group";

// The fields of a line, after the name and the password.
const ID_FIELD: usize = 2;
const USERS_GROUP_FIELD: usize = 3;

/// The text of both files.
pub(crate) struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    pub fn only_root() -> Self {
        Self {
            passwd: "root:x:0:0:root:/root:/sbin/nologin\n".into(),
            group: "root:x:0:\n".into(),
        }
    }

    /// Reads only the layers that hold the two files.
    pub fn of_image(
        opened: &Opened,
        changes: &[LayerChanges],
        files: &FileSystem,
        store: &Store,
    ) -> Result<Self> {
        let mut wanted = Tree::new();
        for name in [PASSWD, GROUP] {
            if let Some(file) = files.resolve(name).and_then(|(_, entry)| entry.as_file()) {
                wanted.insert(name.into(), Entry::file(file.content, false));
            }
        }
        let scratch = store.scratch()?;
        layer::unpack(opened, changes, &wanted, scratch.path())?;

        let mut accounts = Self::only_root();
        for (name, text) in accounts.texts() {
            if wanted.get(name).is_some() {
                *text = read(&disk::host_path(scratch.path(), name))?;
            }
        }
        Ok(accounts)
    }

    /// Takes the files that a payload brings in place of those below it.
    pub fn take_from(&mut self, payload: &Tree<PayloadFile>) -> Result<()> {
        for (name, text) in self.texts() {
            if let Some(file) = payload.get(name).and_then(Entry::as_file) {
                *text = read(&file.host.path)?;
            }
        }
        Ok(())
    }

    fn texts(&mut self) -> [(&'static str, &mut String); 2] {
        [(PASSWD, &mut self.passwd), (GROUP, &mut self.group)]
    }

    /// Adds each user with a group of the same name, and returns the layer that says so.
    pub fn declare(&mut self, users: &BTreeMap<String, User>, store: &Store) -> Result<Gathered> {
        let mut layer = Gathered::default();
        for (name, user) in users {
            self.add(name, user)?;

            let home = user.home(name)?;
            let folder = Entry {
                owner: (user.uid.into(), user.gid().into()),
                ..Entry::folder()
            };
            layer.tree.insert(home.clone(), folder);
            layer.folders_with_owners.insert(home);
        }
        for (name, text) in self.texts() {
            let file = PayloadFile::of_blob(store.put(text.as_bytes())?, store)?;
            layer.tree.insert(name.into(), Entry::file(file, false));
        }
        Ok(layer)
    }

    fn add(&mut self, name: &str, user: &User) -> Result<()> {
        let uid = user.uid;
        let gid = user.gid();
        for line in self.passwd.lines() {
            let other = line.split(':').next().unwrap_or_default();
            if other == name || number(line, ID_FIELD) == Some(uid.into()) {
                let error = bad_input!("[users.{name}]: `{other}` has that name or uid already");
                return Err(error.hint("choose another, or use the user that is there"));
            }
        }

        append(&mut self.passwd, &user.passwd_line(name)?);
        if line_of(&self.group, name).is_none() {
            append(&mut self.group, &format!("{name}:x:{gid}:"));
        }
        Ok(())
    }

    /// With no group, a name gets that user's own group, and a number the same number.
    pub fn ids_of(&self, owner: &Owner) -> Result<(u64, u64)> {
        let (uid, own_group) = match owner.user.parse() {
            Ok(uid) => (uid, uid),
            Err(_) => (
                look_up(&self.passwd, PASSWD, &owner.user, ID_FIELD)?,
                look_up(&self.passwd, PASSWD, &owner.user, USERS_GROUP_FIELD)?,
            ),
        };
        let Some(group) = &owner.group else {
            return Ok((uid, own_group));
        };
        match group.parse() {
            Ok(gid) => Ok((uid, gid)),
            Err(_) => Ok((uid, look_up(&self.group, GROUP, group, ID_FIELD)?)),
        }
    }
}

fn read(file: &Path) -> Result<String> {
    let bytes = fs::read(file).or_bad_input(file.display())?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn append(text: &mut String, line: &str) {
    if !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    text.extend([line, "\n"]);
}

fn line_of<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines()
        .find(|line| line.split(':').next() == Some(name))
}

fn number(line: &str, field: usize) -> Option<u64> {
    line.split(':').nth(field)?.parse().ok()
}

fn look_up(text: &str, file: &str, name: &str, field: usize) -> Result<u64> {
    let found = line_of(text, name).and_then(|line| number(line, field));
    found.ok_or_else(|| {
        bad_input!("there is no `{name}` in the image's {file}").hint(format!(
            "declare it with [users.{name}] in the image's recipe, or give a number"
        ))
    })
}
