use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use dunnage_assemble::evidence::Description;
use dunnage_inspect::{Facts, Scanner, Side, diff};
use dunnage_oci::layer::{self, Changes};
use dunnage_oci::{Cache, Layer, Opened, Reference};
use dunnage_steps::Fetcher;
use dunnage_store::{
    DiffId, Digest, FileScanner, Result, Scanned, Tree, bad_input, disk, progress, text,
};
use rayon::prelude::*;
use serde_json::Value;

use crate::context::{Context, reference};
use crate::output::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// An image, or a folder that is a root file system
    #[arg(value_name = "OLD", value_parser = reference)]
    old: Reference,
    /// What to compare it with
    #[arg(value_name = "NEW", value_parser = reference)]
    new: Reference,
    /// Compare only what lies at or under this path, and not the run configuration
    #[arg(long, value_name = "PATH")]
    path: Vec<String>,
    /// Print Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

enum Input<'a> {
    Folder(&'a Path),
    Image(Box<Opened>),
}

struct Read {
    tree: Tree<Scanned<Facts>>,
    config: Value,
    pins: BTreeMap<String, String>,
}

type Layers = HashMap<(Digest, DiffId), Changes<Facts>>;

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let inputs = [
            Input::open(context, &self.old)?,
            Input::open(context, &self.new)?,
        ];
        let layers = read_layers(context, &inputs)?;
        let sides = [inputs[0].read(&layers)?, inputs[1].read(&layers)?];
        // A misspelt path would otherwise prove two images the same.
        let is_there = |path: &str| {
            sides.iter().any(|side| {
                side.tree
                    .get(path)
                    .or(side.tree.resolve(path).map(|(_, entry)| entry))
                    .is_some()
            })
        };
        if let Some(absent) = self
            .path
            .iter()
            .find(|path| *path != "/" && !is_there(path))
        {
            return Err(bad_input!("neither side has {}", text::printable(absent)));
        }
        let [old, new] =
            sides
                .each_ref()
                .map(|Read { tree, config, pins }| Side { tree, config, pins });
        let diff = diff(old, new, &self.path);
        let text = if self.markdown {
            diff.to_markdown()
        } else {
            diff.to_text()
        };
        Ok(Outcome::new(text, &diff).passed_if(diff.is_same()))
    }
}

fn identity(layer: &Layer) -> (Digest, DiffId) {
    (layer.blob.digest, layer.diff_id)
}

/// The layers of both images at once, and each only once.
fn read_layers(context: &Context, inputs: &[Input]) -> Result<Layers> {
    let mut distinct = HashMap::new();
    for input in inputs {
        let Input::Image(opened) = input else {
            continue;
        };
        distinct.extend(
            opened
                .image
                .layers()
                .iter()
                .map(|layer| (identity(layer), (&*opened.source, layer))),
        );
    }
    let read =
        |(source, layer)| layer::changes::<Scanner>(source, layer, Cache::Use(context.store()?));
    distinct
        .into_par_iter()
        .map(|(identity, place)| Ok((identity, read(place)?)))
        .collect()
}

impl<'a> Input<'a> {
    fn open(context: &Context, reference: &'a Reference) -> Result<Self> {
        Ok(match reference {
            Reference::Folder(root) => Self::Folder(root),
            image => Self::Image(context.open(image)?.into()),
        })
    }

    fn read(&self, layers: &Layers) -> Result<Read> {
        match self {
            Self::Folder(root) => {
                let _spinner = progress::waiting(&format!("reading {}", root.display()));
                let tree = disk::walk(root, &|_| true)?.par_try_map(|name, file| {
                    let mut scanner = Scanner::begin(name, file.stat.size);
                    file.copy_to(&mut scanner).map(|content| Scanned {
                        content,
                        facts: scanner.finish(),
                    })
                })?;
                Ok(Read {
                    tree,
                    config: Value::Null,
                    pins: BTreeMap::new(),
                })
            }
            Self::Image(opened) => {
                let mut tree = Tree::new();
                opened
                    .image
                    .layers()
                    .iter()
                    .try_for_each(|layer| layer::apply(&mut tree, &layers[&identity(layer)]))?;
                let pins = Description::of(opened)?
                    .map(|built| built.pins())
                    .unwrap_or_default();
                // An image may leave its run configuration out, which is not to be taken for a folder's having none.
                let config = opened
                    .image
                    .run_config()
                    .as_object()
                    .cloned()
                    .unwrap_or_default()
                    .into();
                Ok(Read { tree, config, pins })
            }
        }
    }
}
