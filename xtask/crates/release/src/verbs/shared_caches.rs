//! `--cache-from` and `--cache-to`.

use std::path::Path;

use dunnage_oci::{Reference, Sink, Source};
use dunnage_steps::BuildContext;
use dunnage_store::{Result, bad_input};

use crate::Machine;

#[derive(Clone, Copy, Default)]
pub struct SharedCaches<'a> {
    pub from: &'a [Reference],
    pub to: &'a [Reference],
}

impl<'a> SharedCaches<'a> {
    pub(super) fn written_on_disk(self) -> impl Iterator<Item = &'a Path> {
        self.to.iter().filter_map(Reference::on_disk)
    }

    /// Opens them, and lends them to `work`.
    pub(super) fn with_context<T>(
        self,
        machine: &Machine,
        work: impl FnOnce(BuildContext) -> Result<T>,
    ) -> Result<T> {
        for cache in self.from.iter().chain(self.to) {
            if let Reference::Local(name) = cache {
                let error = bad_input!("`{name}` is no shared cache");
                return Err(error.hint(format!("write docker://{name} or oci:DIR")));
            }
        }

        let mut sources = Vec::new();
        for cache in self.from.iter().filter(|cache| !is_unwritten(cache)) {
            sources.push(machine.places.source(cache)?);
        }
        let mut sinks = Vec::new();
        for cache in self.to {
            sinks.push(machine.places.sink(cache)?);
        }

        let cache_from: Vec<&dyn Source> = sources.iter().map(|it| &**it).collect();
        let cache_to: Vec<&dyn Sink> = sinks.iter().map(|it| &**it as &dyn Sink).collect();
        work(BuildContext {
            cache_from: &cache_from,
            cache_to: &cache_to,
            ..machine.build_context()
        })
    }
}

/// The first build of a pipeline reads from the layout that it is about to make.
fn is_unwritten(cache: &Reference) -> bool {
    matches!(cache, Reference::Layout(folder, _) if !folder.join("index.json").exists())
}
