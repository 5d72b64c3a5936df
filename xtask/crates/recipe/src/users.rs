//! `[users.NAME]`, and the `owner` of files.

use std::str::FromStr;

use dunnage_store::{Error, Result, bad_input, path};
use schemars::JsonSchema;
use serde::Deserialize;

/// A user that dunnage adds to `/etc/passwd`, with a group of the same name and a home folder.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct User {
    pub uid: u32,
    /// The default is the `uid`.
    gid: Option<u32>,
    /// The default is `/home/NAME`.
    home: Option<String>,
}

impl User {
    pub fn gid(&self) -> u32 {
        self.gid.unwrap_or(self.uid)
    }

    pub fn home(&self, name: &str) -> Result<String> {
        let Some(home) = &self.home else {
            return Ok(format!("/home/{name}"));
        };
        let normal = path::normalize(home)?;
        if !home.starts_with('/') || normal == "/" || home.contains([':', '\n', '\0']) {
            return Err(bad_input!("`{home}` is not a home such as \"/home/app\""));
        }
        Ok(normal)
    }

    pub fn passwd_line(&self, name: &str) -> Result<String> {
        let home = self.home(name)?;
        Ok(format!(
            "{name}:x:{}:{}::{home}:/sbin/nologin",
            self.uid,
            self.gid()
        ))
    }

    pub(crate) fn validate(&self, name: &str) -> Result<()> {
        if !is_name(name) {
            return Err(bad_input!("`{name}` is not the name of a user")
                .hint("begin with a letter, and use letters, digits, - and _"));
        }
        if self.uid == 0 {
            return Err(bad_input!("uid 0 is root, which every image has"));
        }
        self.home(name).map(drop)
    }
}

/// Each part is a number or a name.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenOwner")]
#[schemars(with = "WrittenOwner")]
pub struct Owner {
    pub user: String,
    pub group: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "an owner such as 1000, \"app\" or \"app:staff\""
)]
enum WrittenOwner {
    Number(u32),
    Text(String),
}

impl Owner {
    fn parts(&self) -> impl Iterator<Item = &str> {
        [&*self.user].into_iter().chain(self.group.as_deref())
    }

    pub fn has_name(&self) -> bool {
        self.parts().any(is_name)
    }

    pub fn is_root(&self) -> bool {
        self.parts().all(|part| part == "0" || part == "root")
    }
}

impl FromStr for Owner {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (user, group) = match text.split_once(':') {
            Some((user, group)) => (user, Some(group)),
            None => (text, None),
        };
        let owner = Self {
            user: user.into(),
            group: group.map(Into::into),
        };
        let is_valid = |part: &str| is_name(part) || part.parse::<u32>().is_ok();
        if !owner.parts().all(is_valid) {
            return Err(bad_input!(
                "`{text}` is not an owner such as \"1000:1000\" or \"app\""
            ));
        }
        Ok(owner)
    }
}

impl TryFrom<WrittenOwner> for Owner {
    type Error = Error;

    fn try_from(written: WrittenOwner) -> Result<Self> {
        match written {
            WrittenOwner::Number(uid) => uid.to_string().parse(),
            WrittenOwner::Text(text) => text.parse(),
        }
    }
}

fn is_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') && text.chars().all(is_allowed)
}
