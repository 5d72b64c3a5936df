//! An inspection as one web page, which needs no other file and no network.

use std::collections::HashMap;

use dunnage_store::path;
use dunnage_store::text::printable;
use serde::Serialize;

use super::Inspection;
use crate::contents::Line;
use crate::packages::labels;
use crate::{Detail, Ledger, Style, WasteKind};

const PAGE: &str = include_str!("page/page.html");
const STYLE: &str = include_str!("page/page.css");
const SCRIPTS: [&str; 4] = [
    include_str!("page/tree.js"),
    include_str!("page/layout.js"),
    include_str!("page/treemap.js"),
    include_str!("page/page.js"),
];

/// What the page's script reads. Every name in it is [`printable`].
#[derive(Serialize)]
struct Data {
    title: String,
    subtitle: String,
    report: String,
    layers: Vec<String>,
    /// In each of these two lists, the first name stands for none.
    packages: Vec<String>,
    wastes: Vec<&'static str>,
    /// Each as the position of its parent, which comes before it, and its name. The first is the
    /// root.
    folders: Vec<(usize, String)>,
    files: Vec<File>,
}

/// Its folder, name, size, layer, package, kind of waste, and the detail of that. There may be
/// millions, so the fields have no names.
type File = (usize, String, u64, usize, usize, usize, String);

impl Inspection {
    /// `ledger` is that from which its contents were summed.
    pub fn to_html(&self, ledger: &Ledger) -> String {
        let mut folders = Folders::new();
        let files = ledger.lines.iter().map(|line| file(line, &mut folders));
        let files = files.collect();

        let layers = (1..).zip(&self.layers);
        let layers = layers.map(|(number, layer)| format!("{number}: {}", layer.created_by));
        let mut packages = vec!["in no package".to_owned()];
        for label in labels(ledger.packages.all().iter()) {
            packages.push(printable(&label));
        }
        let mut wastes = vec!["needed, as far as is known"];
        wastes.extend(WasteKind::ALL.map(WasteKind::reason));

        let mut subtitle = format!("{}, {}", self.platform, self.sizes());
        let hidden = ledger.lines.len() - self.contents.total.files;
        if hidden > 0 {
            subtitle += &format!("; later layers hide {hidden} more");
        }

        let data = Data {
            title: printable(&self.reference),
            subtitle: printable(&subtitle),
            report: self.render(Style::Text, Detail::Verbose),
            layers: layers.map(|name| printable(&name)).collect(),
            packages,
            wastes,
            folders: folders.list,
            files,
        };
        // Only `<` can end the element that holds the data, and JSON has it only inside strings.
        let json = serde_json::to_string(&data).expect("it is plain data");
        let json = json.replace('<', r"\u003c");

        // The data goes in last, so that nothing in it is taken for a placeholder.
        PAGE.replace("/* style */", STYLE)
            .replace("/* scripts */", &SCRIPTS.join("\n"))
            .replace("/* data */", &json)
    }
}

fn file<'a>(line: &Line<'a>, folders: &mut Folders<'a>) -> File {
    let waste = line.waste.as_ref();
    let detail = waste.and_then(|waste| waste.detail.as_deref());
    (
        folders.position_of(path::parent(line.file.path)),
        printable(path::file_name(line.file.path)),
        line.size(),
        line.file.layer,
        line.package.map_or(0, |position| position + 1),
        waste.map_or(0, |waste| waste.kind as usize + 1),
        printable(detail.unwrap_or_default()),
    )
}

struct Folders<'a> {
    list: Vec<(usize, String)>,
    positions: HashMap<&'a str, usize>,
}

impl<'a> Folders<'a> {
    fn new() -> Self {
        Self {
            list: vec![(0, String::new())],
            positions: [("/", 0)].into(),
        }
    }

    /// Adds the folder, and those above it, if they are new.
    fn position_of(&mut self, folder: &'a str) -> usize {
        if let Some(position) = self.positions.get(folder) {
            return *position;
        }
        let parent = self.position_of(path::parent(folder));
        let position = self.list.len();
        self.list.push((parent, printable(path::file_name(folder))));
        self.positions.insert(folder, position);
        position
    }
}
