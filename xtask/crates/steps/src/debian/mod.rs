//! Debian packages. `lock` chooses them from a signed index. A build installs them into a tree in
//! the store, so no path of a package ever meets the host's file system, and no script of one runs.

mod archive;
mod configure;
mod control;
mod database;
mod diversion;
mod install;
mod lock;
mod relation;
mod repository;
mod resolve;
mod root;
mod script;
mod version;

pub(crate) use install::Installation;
pub(crate) use lock::{Request, pin_all};
