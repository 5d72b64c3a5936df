//! `check`, `closure` and `diff` on files that the tests generate, and against the real loaders and
//! cuobjdump.

mod accepting;
mod apple;
mod closure;
mod contents;
mod diff;
mod driver;
mod files;
mod floors;
mod formats;
mod gpu;
mod hosts;
mod linking;
mod other_gpus;
mod packages;
mod real_loaders;
mod refusals;
mod reports;
mod scanning;
mod starting;
mod support;
mod symbols;
