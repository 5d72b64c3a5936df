//! Compiles each package's sources with the pinned Python.

use std::num::NonZero;
use std::thread;

use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Content, Context, Digest, Result, Store, path};
use rayon::prelude::*;

use super::Install;
use super::install::Installed;
use crate::step::{BEHAVIOUR, WorkFolder};

const MEMO: &str = "bytecode";
const COMPILER: &str = include_str!("compile.py");
/// The files that one process compiles. It is fixed, since the bytes can depend on it.
const BATCH_SIZE: usize = 32;

/// A package whose bytecode is not in the cache.
struct Pending<'a> {
    key: Digest,
    sources: Vec<(String, Content)>,
    installed: &'a mut Installed,
}

/// Where Python looks for the bytecode of `source`.
pub(super) fn place_of(source: &str, python_minor: u32) -> String {
    let module = path::file_name(source);
    let module = module.strip_suffix(".py").unwrap_or(module);
    let folder = path::parent(source);
    format!("{folder}/__pycache__/{module}.cpython-3{python_minor}.pyc")
}

pub(super) fn add(work: &WorkFolder, install: &Install, packages: &mut [Installed]) -> Result<()> {
    let store = work.context.store();
    let site_packages = install.layout.site_packages();
    let mut pending = Vec::new();
    for installed in packages {
        let mut sources = Vec::new();
        for (place, entry) in installed.files.inside(&site_packages) {
            if let Some(content) = entry.as_file().filter(|_| place.ends_with(".py")) {
                sources.push((place.to_owned(), *content));
            }
        }
        let key = Digest::of_value(&(BEHAVIOUR, COMPILER, install.compiler, &sources));
        match store.recall(MEMO, key) {
            Some(bytecode) => installed.bytecode = bytecode,
            None if sources.is_empty() => {}
            None => pending.push(Pending {
                key,
                sources,
                installed,
            }),
        }
    }
    if pending.is_empty() {
        return Ok(());
    }

    compile(work, &pending)?;
    for (number, package) in pending.into_iter().enumerate() {
        let bytecode = collect(work, store, number, &package.sources)?;
        let blobs: Vec<_> = bytecode.iter().map(|(_, content)| *content).collect();
        store.remember(MEMO, package.key, &bytecode, &blobs)?;
        package.installed.bytecode = bytecode;
    }
    Ok(())
}

fn output_name(package: usize, source: usize) -> String {
    format!("tmp/{package}-{source}.pyc")
}

fn compile(work: &WorkFolder, packages: &[Pending]) -> Result<()> {
    let store = work.context.store();
    let mut batches = Vec::new();
    for (number, package) in packages.iter().enumerate() {
        let mut jobs = Vec::new();
        for (index, (place, content)) in package.sources.iter().enumerate() {
            let output = work.path(&output_name(number, index));
            jobs.push((store.blob_path(content.digest), place, output));
        }
        batches.extend(jobs.chunks(BATCH_SIZE).map(<[_]>::to_vec));
    }
    let list = work.path("tmp/batches.json");
    disk::replace(&list, &serde_json::to_vec(&batches).or_failed("bytecode")?)?;
    let script = work.path("tmp/compile.py");
    disk::replace(&script, COMPILER.as_bytes())?;

    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let mut python = work.command(work.toolchain.join("bin/python3"));
    python.args(["-S", "-Wignore"]).arg(script).arg(list);
    python.arg(cores.to_string()).env("PYTHONHASHSEED", "0");

    // No code of a package runs, so the script may read the sources where they are.
    let mut blobs = store.blob_path(Digest::of(""));
    blobs.pop();
    work.run_in_sandbox_with(&python, &[blobs])
}

/// A source that is not valid for this Python has no bytecode.
fn collect(
    work: &WorkFolder,
    store: &Store,
    number: usize,
    sources: &[(String, Content)],
) -> Result<Vec<(String, Content)>> {
    let mut made = Vec::new();
    for (index, (place, _)) in sources.iter().enumerate() {
        let output = work.path(&output_name(number, index));
        if output.exists() {
            made.push((place, output));
        }
    }
    made.into_par_iter()
        .map(|(place, output)| Ok((place.clone(), store.adopt(&HostFile::at(output)?)?)))
        .collect()
}
