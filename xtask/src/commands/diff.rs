use std::collections::BTreeMap;

use dunnage_build::Outside;
use dunnage_build::evidence::Description;
use dunnage_inspect::{Facts, Scanner, Side, diff};
use dunnage_oci::{Cache, Reference};
use dunnage_store::{Probe, Result, Scanned, Tree, disk};
use serde_json::Value;

use crate::context::{Context, reference};
use crate::output::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// An image, or a folder that is a root file system
    #[arg(value_name = "REF", value_parser = reference)]
    old: Reference,
    #[arg(value_name = "REF", value_parser = reference)]
    new: Reference,
    /// Compare only what lies at or under this path
    #[arg(long, value_name = "PATH")]
    path: Vec<String>,
    /// Print Markdown
    #[arg(long)]
    markdown: bool,
}

struct Read {
    tree: Tree<Scanned<Facts>>,
    config: Value,
    pins: BTreeMap<String, String>,
}

/// Hands what is written to it to a scanner.
struct Feed(Scanner);

impl std::io::Write for Feed {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.feed(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn read(context: &Context, reference: &Reference) -> Result<Read> {
    if let Reference::Folder(root) = reference {
        let tree = disk::walk(root, &|_| true)?.par_try_map(|name, file| {
            let mut feed = Feed(Scanner::begin(name, file.stat.size));
            file.copy_to(&mut feed).map(|content| Scanned { content, facts: feed.0.finish() })
        })?;
        return Ok(Read { tree, config: Value::Null, pins: BTreeMap::new() });
    }
    let opened = context.open(reference)?;
    let pins = Description::of(&opened)?.map(|built| built.pins()).unwrap_or_default();
    Ok(Read {
        tree: opened.tree::<Scanner>(Cache::Use(context.store()?))?,
        config: opened.image.run_config().clone(),
        pins,
    })
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let sides = [read(context, &self.old)?, read(context, &self.new)?];
        let [old, new] = sides.each_ref().map(|Read { tree, config, pins }| Side { tree, config, pins });
        let diff = diff(old, new, &self.path);
        Ok(Outcome::new(if self.markdown { diff.to_markdown() } else { diff.to_text() }, &diff)
            .passed_if(diff.is_same()))
    }
}
