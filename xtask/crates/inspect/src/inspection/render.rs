//! An inspection as text or Markdown. The brief form fits a screen.

use std::cmp::Reverse;

use dunnage_store::Content;
use dunnage_store::text::bytes;

use super::{Fitness, Inspection, LayerSummary};
use crate::contents::{GpuUsage, PathUsage};
use crate::diff::config::settings;
use crate::document::{Document, Item, Style, counted, some_of};
use crate::packages::labels;
use crate::{Detail, Pull, Tally};

// How many characters of each the brief form shows, so that its tables fit in 100 columns.
const LONGEST_COMMAND: usize = 66;
const LONGEST_PATH: usize = 72;
const LONGEST_EXAMPLE: usize = 38;

// How many rows each table has in the brief form.
const LAYERS_SHOWN: usize = 4;
const OWNERS_SHOWN: usize = 8;
const FILES_SHOWN: usize = 3;
const GPUS_SHOWN: usize = 7;
const GPUS_ON_A_LINE: usize = 4;

/// The settings that the brief form shows, and what it calls them.
const MAIN_SETTINGS: [(&str, &str); 2] = [("User", "as"), ("WorkingDir", "in")];

type Row = Vec<String>;

struct Writer<'a> {
    inspection: &'a Inspection,
    document: Document,
    is_brief: bool,
}

impl Inspection {
    pub fn render(&self, style: Style, detail: Detail) -> String {
        let mut writer = Writer {
            inspection: self,
            document: Document::new(style),
            is_brief: detail == Detail::Brief,
        };
        writer.overview();
        writer.configuration();
        writer.layers();
        writer.owners();
        writer.largest_files();
        writer.gpu_code();
        writer.could_go();
        writer.document.finish()
    }

    /// Such as `2.91 GB to pull, 4.83 GB unpacked in 25112 files`.
    pub(super) fn sizes(&self) -> String {
        let names = |layer: &LayerSummary| {
            let LayerSummary { size, digest, .. } = *layer;
            (layer.diff_id, Content { size, digest })
        };
        let layers: Vec<_> = self.layers.iter().map(names).collect();
        let to_pull = bytes(Pull::between(&[], &layers).bytes);
        let total = self.contents.total;
        let files = counted(total.files, "file");
        format!(
            "{to_pull} to pull, {} unpacked in {files}",
            bytes(total.bytes)
        )
    }

    /// Such as `python -m app, as 1000, in /app, on 8000/tcp`.
    fn how_it_runs(&self, shorten: impl Fn(String) -> String) -> String {
        let config = &self.config;
        let lists = [&config["Entrypoint"], &config["Cmd"]];
        let words = lists.into_iter().filter_map(|list| list.as_array());
        let words: Vec<_> = words.flatten().filter_map(|word| word.as_str()).collect();
        let mut parts = vec![match words.is_empty() {
            true => "no command".into(),
            false => shorten(words.join(" ")),
        }];

        for (key, preposition) in MAIN_SETTINGS {
            let value = config[key].as_str().filter(|value| !value.is_empty());
            parts.extend(value.map(|value| format!("{preposition} {value}")));
        }
        if let Some(ports) = config["ExposedPorts"]
            .as_object()
            .filter(|it| !it.is_empty())
        {
            parts.push(format!("on {}", some_of(ports.keys())));
        }
        if let Some(variables) = config["Env"].as_array().filter(|it| !it.is_empty()) {
            parts.push(format!("with {}", counted(variables.len(), "variable")));
        }
        parts.join(", ")
    }
}

impl Writer<'_> {
    fn overview(&mut self) {
        let image = self.inspection;
        let mut platform = image.platform.clone();
        if image.platforms.len() > 1 {
            platform += &format!(", from an index of {}", image.platforms.join(", "));
        }
        let evidence = match image.evidence.is_empty() {
            true => "none".into(),
            false => image.evidence.join(", "),
        };
        let verdict = match image.verdict.status {
            Fitness::Fit => "fit to ship",
            Fitness::Failed => "FAILED",
            Fitness::Ungated => "not gated",
        };

        let mut fields = vec![
            ("image", image.reference.clone()),
            ("digest", image.digest.to_string()),
            ("platform", platform),
            ("size", image.sizes()),
            ("runs", image.how_it_runs(|command| self.start_of(command))),
            ("evidence", evidence),
            ("verdict", verdict.into()),
        ];
        fields.extend(image.verdict.details.iter().map(|line| ("", line.clone())));
        self.document.fields(&fields);
    }

    fn configuration(&mut self) {
        if self.is_brief {
            return;
        }
        let config = &self.inspection.config;
        let mut rows = vec![row(["setting", "value"])];
        rows.extend(
            settings(config)
                .into_iter()
                .map(|(name, value)| vec![name, value]),
        );
        for (name, value) in config["Labels"].as_object().into_iter().flatten() {
            let value = value.as_str().unwrap_or_default();
            rows.push(vec![format!("Label {name}"), value.into()]);
        }
        self.document.table("Run configuration", &rows);
    }

    fn layers(&mut self) {
        let image = self.inspection;
        let mut layers: Vec<_> = image.layers.iter().enumerate().collect();
        layers.sort_by_key(|(_, layer)| Reverse(layer.size));
        let title = self.keep_largest("Layers", &mut layers, LAYERS_SHOWN);
        layers.sort_by_key(|(position, _)| *position);

        let mut rows = vec![row(["to pull", "unpacked", "layer", "made by"])];
        for (position, layer) in layers {
            let stored = image.contents.by_layer.get(position);
            let words: Vec<_> = layer.created_by.split_whitespace().collect();
            rows.push(vec![
                bytes(layer.size),
                bytes(stored.map_or(0, |tally| tally.bytes)),
                (position + 1).to_string(),
                self.start_of(words.join(" ")),
            ]);
        }
        self.document.table_with_numbers(&title, 3, &rows);
    }

    fn owners(&mut self) {
        let contents = &self.inspection.contents;
        let mut owners: Vec<(Tally, String)> = Vec::new();
        let labels = labels(contents.packages.iter().map(|usage| &usage.package));
        for (usage, label) in contents.packages.iter().zip(labels) {
            let name = format!("{label} ({})", usage.package.kind);
            owners.push((usage.tally, self.start_of(name)));
        }
        let folders = contents.folders.iter();
        owners.extend(folders.map(|it| (it.tally, self.end_of(&it.path, LONGEST_PATH))));
        owners.sort_by_key(|(tally, _)| Reverse(tally.bytes));

        let title = self.keep_largest("Where the bytes are", &mut owners, OWNERS_SHOWN);

        let mut rows = vec![row(["size", "share", "files", "package or folder"])];
        for (tally, name) in owners {
            let share = percent(tally.bytes, contents.total.bytes);
            rows.push(vec![
                bytes(tally.bytes),
                share,
                tally.files.to_string(),
                name,
            ]);
        }
        self.document.table_with_numbers(&title, 3, &rows);
    }

    fn largest_files(&mut self) {
        let mut files = Vec::from_iter(&self.inspection.contents.largest_files);
        if self.is_brief {
            files.truncate(FILES_SHOWN);
        }
        let mut rows = vec![row(["size", "path"])];
        for file in files {
            let path = self.end_of(&file.path, LONGEST_PATH);
            rows.push(vec![bytes(file.tally.bytes), path]);
        }
        self.document.table_with_numbers("Largest files", 1, &rows);
    }

    fn gpu_code(&mut self) {
        let image = self.inspection;
        let usages = &image.contents.gpu;
        let mut title = format!("GPU code and data: {}", gpu_bytes(usages));
        if !image.targets.is_empty() {
            let for_others = gpu_bytes(usages.iter().filter(|it| it.is_for_other_gpus));
            title += &format!(
                ", of which {for_others} cannot run on {}",
                some_of(&image.targets)
            );
        }

        if self.is_brief {
            let (shown, rest) = usages.split_at(usages.len().min(GPUS_SHOWN));
            let describe = |usage: &GpuUsage| format!("{} {}", gpu_bytes([usage]), usage.arch);
            let mut parts: Vec<_> = shown.iter().map(describe).collect();
            if !rest.is_empty() {
                parts.push(format!("{} for {} more", gpu_bytes(rest), rest.len()));
            }
            let lines = parts.chunks(GPUS_ON_A_LINE).map(|line| line.join(", "));
            self.document.list(&title, lines.map(Item::plain));
        } else {
            let mut rows = vec![row(["code", "data", "architecture"])];
            for usage in usages {
                let arch = usage.arch.clone();
                rows.push(vec![bytes(usage.code_bytes), bytes(usage.data_bytes), arch]);
            }
            self.document.table_with_numbers(&title, 2, &rows);
        }
    }

    fn could_go(&mut self) {
        let image = self.inspection;
        let kinds = &image.contents.could_go;
        let total = bytes(kinds.iter().map(|waste| waste.tally.bytes).sum());
        let mut rows = vec![row(["size", "files", "why", "largest"])];
        for waste in kinds {
            let largest = waste.paths.first().map_or("", |usage| &usage.path);
            let mut cells = size_and_files(waste.tally);
            cells.push(waste.reason.clone());
            cells.push(self.end_of(largest, LONGEST_EXAMPLE));
            rows.push(cells);
        }
        let title = format!("Could go: {total}");
        self.document.table_with_numbers(&title, 2, &rows);

        if !self.is_brief {
            for waste in kinds {
                let mut rows = vec![row(["size", "files", "path", "note"])];
                rows.extend(waste.paths.iter().map(path_row));
                let title = format!("Could go: {}", waste.reason);
                self.document.table_with_numbers(&title, 2, &rows);
            }
        }
        if image.targets.is_empty() && !image.contents.gpu.is_empty() {
            let hint = "With --arch, it also finds what serves only other GPUs.";
            self.document.paragraph(hint);
        }
    }

    /// The brief form keeps only the first `shown` items. Returns a title that says so.
    fn keep_largest<T>(&self, title: &str, items: &mut Vec<T>, shown: usize) -> String {
        let all = items.len();
        if !self.is_brief || all <= shown {
            return title.into();
        }
        items.truncate(shown);
        format!("{title}: the {shown} largest of {all}")
    }

    /// A command says most at its start.
    fn start_of(&self, command: String) -> String {
        match command.char_indices().nth(LONGEST_COMMAND - 1) {
            Some((cut, _)) if self.is_brief => format!("{}…", &command[..cut]),
            _ => command,
        }
    }

    /// A path says most at its end.
    fn end_of(&self, path: &str, length: usize) -> String {
        match path.char_indices().nth_back(length - 1) {
            Some((cut, _)) if self.is_brief && cut > 0 => {
                let end = &path[cut..];
                format!("…{}", &end[end.find('/').unwrap_or(0)..])
            }
            _ => path.into(),
        }
    }
}

fn row<const N: usize>(cells: [&str; N]) -> Row {
    cells.map(String::from).into()
}

fn size_and_files(tally: Tally) -> Row {
    vec![bytes(tally.bytes), tally.files.to_string()]
}

fn path_row(usage: &PathUsage) -> Row {
    let mut cells = size_and_files(usage.tally);
    cells.push(usage.path.clone());
    cells.push(usage.detail.clone().unwrap_or_default());
    cells
}

fn gpu_bytes<'a>(usages: impl IntoIterator<Item = &'a GpuUsage>) -> String {
    bytes(usages.into_iter().map(GpuUsage::bytes).sum())
}

fn percent(part: u64, whole: u64) -> String {
    format!("{:.0}%", 100.0 * part as f64 / whole.max(1) as f64)
}
