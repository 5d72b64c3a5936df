//! `check`, `closure` and `diff` on files that the tests generate, and against the real loaders and
//! cuobjdump.

mod apple;
mod closure;
mod diff;
mod files;
mod formats;
mod gpu;
mod linking;
mod real_loaders;
mod scanning;
mod support;
mod symbols;
