//! Reads the new layers back, trusting nothing that was noted while they were written, and compares
//! what they come to with the original.

use std::io;

use dunnage_inspect::Facts;
use dunnage_oci::layer::{self, TarFile};
use dunnage_oci::{Draft, Image, Layer, Opened};
use dunnage_store::{Result, Scanned, Tree, refused, text};

use super::hard_links;
use super::spool::{File, LayerChanges};
use super::times::KeptTimes;
use crate::parallel::for_each_layer;

/// What a repack is meant to change in the config.
const OF_THE_LAYERS: [&str; 4] = ["rootfs", "history", "created", Draft::INLINE_CACHE];

pub(super) fn require_same_config(original: &Image, repacked: &Image) -> Result<()> {
    let [before, after] = [original, repacked].map(|image| {
        let mut fields = image.config().as_object().cloned().unwrap_or_default();
        fields.retain(|key, _| !OF_THE_LAYERS.contains(&key.as_str()));
        fields
    });
    if before != after {
        return Err(refused!("the repacked image has another configuration"));
    }
    Ok(())
}

/// `base` is what the lowest `kept` layers come to. They are the blobs that it was read from.
pub(super) fn require_same_files(
    wanted: &Tree<File>,
    times: &KeptTimes,
    base: Tree<File>,
    repacked: &Opened,
    kept: usize,
) -> Result<()> {
    let mut found = base;
    let new_layers = &repacked.image.layers()[kept..];
    for changes in for_each_layer(new_layers, |layer| read_back(repacked, layer))? {
        layer::apply(&mut found, &changes)?;
    }

    let differences = differences(wanted, times, &found);
    if !differences.is_empty() {
        let listed = text::listing(differences);
        return Err(refused!(
            "the repacked image differs from the original:{listed}"
        ));
    }
    Ok(())
}

fn read_back(repacked: &Opened, layer: &Layer) -> Result<LayerChanges> {
    let keep = |file: TarFile<()>| {
        File::new(
            layer.diff_id,
            TarFile {
                scanned: Scanned {
                    content: file.scanned.content,
                    facts: Facts::default(),
                },
                modified: file.modified,
                start: file.start,
            },
        )
    };
    layer::read_and_copy::<(), _>(&*repacked.source, layer, io::sink(), keep)
}

fn differences(wanted: &Tree<File>, times: &KeptTimes, found: &Tree<File>) -> Vec<String> {
    let of_entries = wanted.differences(found, File::content);
    let mut lines: Vec<_> = of_entries
        .map(|(name, how)| format!("{name}: {how}"))
        .collect();
    if !lines.is_empty() {
        return lines;
    }

    let wanted_links = hard_links::first_names(wanted);
    let found_links = hard_links::first_names(found);
    for ((name, before), (_, after)) in wanted.files().zip(found.files()) {
        if wanted_links.get(name) != found_links.get(name) {
            lines.push(format!("{name}: hard links differ"));
        }
        let is_of_base = before == after;
        if !is_of_base && after.modified() != times.time_of(before) {
            lines.push(format!("{name}: time differs"));
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use dunnage_store::{Content, DiffId, Entry};

    use super::*;

    fn file(text: &str, modified: u64) -> File {
        let content = Content::of(text.as_bytes());
        let facts = Facts::default();
        File::new(
            DiffId(content.digest),
            TarFile {
                scanned: Scanned { content, facts },
                modified,
                start: 0,
            },
        )
    }

    fn tree(a: &File, b: &File) -> Tree<File> {
        let entry = |name: &str, file: &File| (name.into(), Entry::file(file.clone(), false));
        Tree::from_iter([entry("/a", a), entry("/b", b)])
    }

    #[test]
    fn other_bytes_a_lost_hard_link_and_a_wrong_time_are_found() {
        let linked = file("same", 7);
        let against = |a, b| differences(&tree(&linked, &linked), &Default::default(), &tree(a, b));
        let [same, copy, other, late] = [("same", 0), ("same", 0), ("other", 0), ("same", 7)]
            .map(|(text, time)| file(text, time));

        assert_eq!(against(&same, &same), [""; 0]);
        assert_eq!(against(&same, &other), ["/b: content differs"]);
        assert_eq!(against(&same, &copy), ["/b: hard links differ"]);
        assert_eq!(
            against(&late, &late),
            ["/a: time differs", "/b: time differs"]
        );
    }
}
