//! The files that are known by their names: plain text that the loader, an engine or a package
//! manager reads.

use dunnage_store::path;

use crate::facts::{Account, Format};
use crate::packages::Database;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Named {
    /// musl's path file, `ld.so.preload`, `ld.so.conf` or a file that it usually includes.
    LoaderSettings,
    /// `/etc/passwd` or `/etc/group`.
    Accounts,
    /// ROCm's lowest library. It says what it is only in its strings, so all of it is searched.
    RocmRuntime,
    Packages(Database),
    Nothing,
}

impl Named {
    pub fn of(path: &str) -> Self {
        let name = path::file_name(path);
        let folder = path::file_name(path::parent(path));
        match name {
            "passwd" | "group" if folder == "etc" => Self::Accounts,
            "ld.so.conf" | "ld.so.preload" => Self::LoaderSettings,
            _ if folder == "ld.so.conf.d" => Self::LoaderSettings,
            _ if name.starts_with("ld-musl-") && name.ends_with(".path") => Self::LoaderSettings,
            _ if name.starts_with("libhsa-runtime64") => Self::RocmRuntime,
            _ => Database::at(path).map_or(Self::Nothing, Self::Packages),
        }
    }
}

/// Reads as runc does: a number that cannot be read is 0. The field for a password is not kept.
pub fn accounts(text: &[u8]) -> Format {
    let mut accounts = Vec::new();
    for line in String::from_utf8_lossy(text).lines().map(str::trim) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let field = |index| line.split(':').nth(index).unwrap_or_default();
        accounts.push(Account {
            name: field(0).into(),
            id: field(2).parse().unwrap_or(0),
            group_or_members: field(3).into(),
        });
    }
    Format::Accounts(accounts)
}
