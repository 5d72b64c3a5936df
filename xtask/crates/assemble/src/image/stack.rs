//! Lays payloads over a base, one layer each, and writes only the layers that are not in a cache.

use std::collections::{BTreeSet, HashMap};

use dunnage_inspect::{Facts, Scanner};
use dunnage_oci::layer::{self, Change, Changes, Compression};
use dunnage_oci::{Cache, Draft, Layer};
use dunnage_store::{Digest, Entry, FileScanner, Result, Scanned, Tree, bad_input, failed, path};

use crate::payload::{Gathered, Item};
use dunnage_steps::BuildContext;
use dunnage_steps::files::ProjectFiles;
use dunnage_steps::shared_cache;
use dunnage_steps::step::{Reuse, Reused};

/// Change this when the same tree would give another layer.
pub(super) const LAYER_FORMAT: u32 = 2;

pub(super) struct Stack<'a> {
    pub context: BuildContext<'a>,
    pub files: &'a ProjectFiles<'a>,
    pub compression: Compression,
    pub layer_limit: u64,
    pub draft: Draft,
    pub changes: Vec<Changes<Facts>>,
    pub tree: Tree<Scanned<Facts>>,
    /// The payload that each file or link came from.
    pub owners: HashMap<String, &'a str>,
    pub built: BTreeSet<String>,
    pub reused: Vec<Reused>,
}

impl<'a> Stack<'a> {
    pub(super) fn add(&mut self, payload: &'a str, mut gathered: Gathered) -> Result<()> {
        // Two payloads may draw on one package.
        for (name, entry) in std::mem::take(&mut gathered.licenses) {
            if entry.as_file().is_some()
                && self.tree.resolve(&name).is_none()
                && gathered.tree.get(&name).is_none()
            {
                gathered.tree.insert(name, entry);
            }
        }
        let tree = land(&self.tree, gathered)
            .map_err(|error| error.within(format_args!("payload {payload}")))?;
        for (name, entry) in tree.iter().filter(|(_, entry)| !entry.is_folder()) {
            if let Some(other) = self.owners.insert(name.into(), payload) {
                return Err(
                    bad_input!("the payloads `{other}` and `{payload}` both claim {name}")
                        .hint("leave it out of one with `exclude`"),
                );
            }
            self.built.extend(
                entry
                    .as_file()
                    .filter(|item| item.built)
                    .map(|_| name.into()),
            );
        }
        for part in layer::split(tree, |item| item.file.stat.size, self.layer_limit)?
            .iter()
            .filter(|part| !part.is_empty())
        {
            let (layer, changes) = self.layer(payload, part)?;
            layer::apply(&mut self.tree, &changes)?;
            self.draft.push_layer(layer, payload)?;
            self.changes.push(changes);
        }
        Ok(())
    }

    fn key(&self, contents: &Tree) -> Digest {
        Digest::of_value(&(LAYER_FORMAT, Scanner::VERSION, self.compression, contents))
    }

    fn layer(&mut self, payload: &str, tree: &Tree<Item>) -> Result<(Layer, Changes<Facts>)> {
        let (context, store) = (self.context, self.context.store());
        let is_known =
            |item: &Item| item.stored.is_some() || self.files.may_be_unchanged(&item.file);
        if !context.cache_from.is_empty() || tree.files().all(|(_, item)| is_known(item)) {
            let key = self.key(&tree.par_try_map(|_, item| {
                item.stored
                    .map_or_else(|| self.files.content(&item.file), Ok)
            })?);
            let found = match store.recall::<Layer>("written", key) {
                Some(layer) => Some((layer, Reuse::LocalCache)),
                None => {
                    shared_cache::get_layer(context, key)?.map(|layer| (layer, Reuse::SharedCache))
                }
            };
            if let Some((layer, from)) = found {
                self.reused.push(Reused {
                    what: format!("layer of {payload}"),
                    from,
                });
                let changes = layer::changes::<Scanner>(context.local, &layer, Cache::Use(store))?;
                return self.keep(key, layer, changes);
            }
        }
        let (layer, changes) = layer::write::<Scanner>(
            store,
            &tree.map(|item| item.file.clone()),
            self.compression,
            payload,
        )?;
        let (key, remembered) = rayon::join(
            || self.key_of_written(tree, &changes),
            || layer::remember::<Scanner>(store, &layer, &changes),
        );
        self.keep(remembered.and(key)?, layer, changes)
    }

    /// Also learns what the project's files held, and fails if one of the store's was damaged.
    fn key_of_written(&self, tree: &Tree<Item>, changes: &Changes<Facts>) -> Result<Digest> {
        let written: Tree = put_entries(changes)
            .map(|(name, entry)| (name.clone(), entry.map(|file| file.content)))
            .collect();
        for ((_, item), (_, found)) in tree.files().zip(written.files()) {
            match item.stored {
                Some(expected) if expected != *found => {
                    return Err(self.context.store().evict_damaged(expected.digest));
                }
                Some(_) => {}
                None => self.files.learn(&item.file, *found),
            }
        }
        Ok(self.key(&written))
    }

    fn keep(
        &self,
        key: Digest,
        layer: Layer,
        changes: Changes<Facts>,
    ) -> Result<(Layer, Changes<Facts>)> {
        if layer.blob.size > self.layer_limit {
            return Err(failed!(
                "a layer came to {} bytes, over the limit of {}",
                layer.blob.size,
                self.layer_limit
            ));
        }
        self.context
            .store()
            .remember("written", key, &layer, &[layer.blob.content()])?;
        shared_cache::put_layer(self.context, key, &layer, &changes)?;
        Ok((layer, changes))
    }
}

pub fn put_entries<F>(
    changes: &[(String, Change<F>)],
) -> impl Iterator<Item = (&String, &Entry<F>)> {
    changes.iter().filter_map(|(name, change)| {
        if let Change::Put(entry) = change {
            Some((name, entry))
        } else {
            None
        }
    })
}

/// Moves each entry to where the links `below` lead, and gives each folder the mode and owner that it has there, so
/// that adding `/bin/x` or `/tmp/x` disturbs neither the link `/bin` nor the mode of `/tmp`.
pub fn land<F>(
    below: &Tree<F>,
    Gathered {
        tree, set_modes, ..
    }: Gathered,
) -> Result<Tree<Item>> {
    if below.is_empty() {
        return Ok(tree);
    }
    let (mut landed, mut keeps_own_mode) = (Tree::new(), BTreeSet::new());
    for (name, entry) in tree {
        let locate = |name: &str| {
            below
                .locate(name)
                .ok_or_else(|| bad_input!("{name} is a loop of links in the base"))
        };
        let at = if entry.is_folder() {
            locate(&name)?
        } else {
            path::join(&locate(path::parent(&name))?, path::file_name(&name))
        };
        if below
            .get(&at)
            .is_some_and(|lower| lower.is_folder() != entry.is_folder())
        {
            return Err(
                bad_input!("{at} is a folder in one layer and a file in another")
                    .hint("to put a file into a folder, end `to` with /"),
            );
        }
        if !entry.is_folder() && landed.get(&at).is_some() {
            return Err(bad_input!(
                "two rules claim {at}, one of them through a link"
            ));
        }
        keeps_own_mode.extend(set_modes.contains(&name).then(|| at.clone()));
        if at != "/" && (landed.get(&at).is_none() || set_modes.contains(&name)) {
            landed.insert(at, entry);
        }
    }
    let inherit = |(name, entry): (String, Entry<Item>)| match below.get(&name) {
        Some(lower) if lower.is_folder() && !keeps_own_mode.contains(&name) => (
            name,
            Entry {
                mode: lower.mode,
                owner: lower.owner,
                xattrs: lower.xattrs.clone(),
                ..entry
            },
        ),
        _ => (name, entry),
    };
    Ok(landed.into_iter().map(inherit).collect())
}
