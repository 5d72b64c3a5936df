//! Puts a new front on an image. The layers below it are neither read nor moved.

use std::path::Path;

use dunnage_oci::layer::{self, Compression};
use dunnage_oci::{Draft, Opened, media};
use dunnage_steps::files::ProjectFiles;
use dunnage_steps::step::Runner;
use dunnage_steps::{BuildContext, Reused};
use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Content, Entry, Error, Result, Tree, bad_input, path, refused, text};

use crate::accounts::Accounts;
use crate::evidence::Part;
use crate::land::land;
use crate::payload::{OutwardLink, Payload, PayloadFile};
use crate::plan::{BuildPlan, Side};
use crate::preflight::{self, Outline};
use crate::stack::{LayerWriter, Stack, Stacked, put_entries};
use crate::{BuildRequest, Delivery, FileSystem, LayerChanges, Mode};

/// The name in the history of a layer that a swap adds to another builder's image.
const ADDED_LAYER: &str = "front";

/// The image that gets a new front.
pub struct GatedImage<'a> {
    pub opened: &'a Opened,
    pub files: &'a FileSystem,
    /// The path of its front, which is a file or a folder.
    pub front: &'a str,
    /// The payload that holds the front, if dunnage built the image.
    pub front_payload: Option<&'a str>,
}

impl GatedImage<'_> {
    fn has_folder_front(&self) -> bool {
        self.files.get(self.front).is_some_and(Entry::is_folder)
    }

    fn is_in_front(&self, name: &str) -> bool {
        path::strip(name, self.front).is_some()
    }
}

/// A new front, with the files that were built beside it.
pub struct NewFront {
    files: Tree<PayloadFile>,
    is_built: bool,
    outward_links: Vec<OutwardLink>,
    /// What it was made from.
    pub part: Part,
    pub has_untracked_inputs: bool,
    pub reused: Vec<Reused>,
}

impl NewFront {
    /// A program that was built by other means.
    pub fn given(binary: &Path, gated: &GatedImage) -> Result<Self> {
        if gated.has_folder_front() {
            let error = bad_input!("the front {} is a folder, and no one file", gated.front);
            return Err(error.hint("leave out --binary, so that the recipe builds it"));
        }
        let file = PayloadFile::of_host(HostFile::at(binary.into())?);
        Ok(Self {
            files: Tree::from_iter([(gated.front.into(), Entry::file(file, true))]),
            is_built: false,
            outward_links: Vec::new(),
            part: Part::default(),
            has_untracked_inputs: false,
            reused: Vec::new(),
        })
    }

    /// Builds the recipe's front payload, and nothing else.
    pub fn build(
        context: BuildContext,
        request: BuildRequest,
        mode: Mode,
        gated: &GatedImage,
        changes: &[LayerChanges],
        delivery: &Delivery,
    ) -> Result<Self> {
        let project_files = ProjectFiles::new(request.project, context.store());
        let plan = BuildPlan::new(context, request, &project_files, &[Side::Front], mode)?;
        plan.require_fit_for(delivery)?;
        let Some(payload) = plan.payloads.first() else {
            return Err(bad_input!("{} names no `front`", request.recipe.image.file));
        };

        preflight::require_no_clash(&plan.payloads)?;
        if gated.has_folder_front() {
            require_folder_in_top_layer(gated, changes)?;
        }
        if !Outline::new(gated.files, &plan.payloads).may_come_from(payload, gated.front) {
            return Err(lacks_front(payload, gated));
        }

        let store = context.store();
        let mut accounts = match payload.names_an_owner() {
            true => Accounts::of_image(gated.opened, changes, gated.files, store)?,
            false => Accounts::only_root(),
        };
        let mut runner = Runner::new(context, request.project, mode);
        runner.run_all(&plan.wanted_steps())?;
        let signing_key = delivery.signing_key;
        let mut gathered =
            payload.gather(store, &project_files, &runner, &mut accounts, signing_key)?;
        let part = Part {
            inputs: plan.inputs(&project_files, Side::Front)?,
            packages: gathered.packages.drain(..).collect(),
            unconfined: runner.unconfined_steps(),
            ..Part::with_toolchains(&plan, Side::Front)
        };
        project_files.save()?;

        let outward_links = std::mem::take(&mut gathered.outward_links);
        let below = below_the_front(gated, changes)?;
        let files = land(below.as_ref().unwrap_or(gated.files), gathered)?;
        let is_of_same_kind = |entry: &Entry<PayloadFile>| match gated.has_folder_front() {
            true => entry.is_folder(),
            false => entry.as_file().is_some(),
        };
        if !files.get(gated.front).is_some_and(is_of_same_kind) {
            return Err(lacks_front(payload, gated));
        }
        require_others_unchanged(context, gated, &files)?;
        Ok(Self {
            files,
            is_built: true,
            outward_links,
            part,
            has_untracked_inputs: plan.has_untracked_inputs(),
            reused: runner.reused,
        })
    }

    /// Replaces the gated image's front layer if it has one, and otherwise adds a layer with the
    /// one file. `changes` are those of the gated image's layers.
    pub fn put_on(
        &self,
        context: BuildContext,
        gated: &GatedImage,
        mut changes: Vec<LayerChanges>,
        version: &str,
    ) -> Result<Stacked> {
        let image = &gated.opened.image;
        let (replaced, entries) = match front_layer(gated, &changes) {
            Some((payload, entries)) => (Some(payload), entries),
            None => (None, front_with_its_folders(gated)),
        };
        let scratch = context.store().scratch()?;
        let tree = match gated.has_folder_front() {
            true => self.files.clone(),
            false => self.in_place_of_file(gated, &changes, &entries, scratch.path())?,
        };

        let top_layer = image.layers().last();
        let compression = match top_layer.map(|layer| &*layer.blob.media_type) {
            Some(media::OCI_ZSTD) => Compression::Zstd,
            _ => Compression::Gzip,
        };
        let writer = LayerWriter {
            context,
            project_files: None,
            compression,
            size_limit: u64::MAX,
        };

        let mut draft = Draft::revising(image);
        if replaced.is_some() {
            draft.pop_layer();
            changes.pop();
        }
        let mut stack = Stack::new(draft, changes, writer)?;
        stack.push(replaced.unwrap_or(ADDED_LAYER), tree)?;
        stack.finish(version, &self.outward_links)
    }

    /// The paths of the files that a step compiled.
    pub fn compiled(&self) -> impl Iterator<Item = &str> {
        let compiled = self.files.files().filter(|(_, file)| file.is_compiled);
        compiled.map(|(name, _)| name)
    }

    /// `entries`, with the new content of the front. Files that are kept are unpacked to `scratch`.
    fn in_place_of_file(
        &self,
        gated: &GatedImage,
        changes: &[LayerChanges],
        entries: &FileSystem,
        scratch: &Path,
    ) -> Result<Tree<PayloadFile>> {
        if self.is_built && gated.front_payload.is_some() {
            require_same_entries(entries, &self.files)?;
        }

        // What else the front layer holds must come out of it, unless it was built again.
        let mut kept = Tree::new();
        for (name, file) in entries.files() {
            if self.files.get(name).is_none() {
                kept.insert(name.into(), Entry::file(file.content, false));
            }
        }
        layer::unpack(gated.opened, changes, &kept, scratch)?;
        entries.par_try_map(
            |name, _| match self.files.get(name).and_then(Entry::as_file) {
                Some(file) => Ok(file.clone()),
                None => HostFile::at(disk::host_path(scratch, name)).map(PayloadFile::of_host),
            },
        )
    }
}

/// The files under the old front's layer, if a new front could inherit a folder's mode or owner
/// from that layer, or run into what it held. A full build would not.
fn below_the_front(gated: &GatedImage, changes: &[LayerChanges]) -> Result<Option<FileSystem>> {
    let Some((_, entries)) = front_layer(gated, changes) else {
        return Ok(None);
    };
    let mut folders = entries.iter().filter(|(_, entry)| entry.is_folder());
    if !gated.has_folder_front() && folders.all(|(_, folder)| *folder == Entry::folder()) {
        return Ok(None);
    }
    layer::flatten(&changes[..changes.len() - 1]).map(Some)
}

/// A swap drops the top layer, so a file of the folder that lay lower could never be removed.
fn require_folder_in_top_layer(gated: &GatedImage, changes: &[LayerChanges]) -> Result<()> {
    let layer = front_layer(gated, changes).filter(|_| gated.front_payload.is_some());
    let is_whole = layer.is_some_and(|(_, entries)| {
        let mut inside = gated.files.inside(gated.front);
        inside.all(|(name, entry)| entry.is_folder() || entries.get(name).is_some())
    });
    if is_whole {
        return Ok(());
    }
    let error = refused!(
        "the front {} is not one layer that dunnage built",
        gated.front
    );
    Err(error.hint("make the new image by other means, and prove it with `verify --against`"))
}

fn lacks_front(payload: &Payload, gated: &GatedImage) -> Error {
    bad_input!(
        "the payload `{}` does not hold the front, {}",
        payload.name,
        gated.front
    )
    .hint("correct its `to`, or use --front")
}

/// The payload and the entries of the top layer, if dunnage made that layer for the front.
fn front_layer<'a>(
    gated: &GatedImage<'a>,
    changes: &[LayerChanges],
) -> Option<(&'a str, FileSystem)> {
    let payload = gated.opened.image.payloads().pop()??;
    let entries: FileSystem = put_entries(changes.last()?)
        .map(|(name, entry)| (name.clone(), entry.clone()))
        .collect();

    entries.get(gated.front)?;
    let is_only_the_front = entries.files().count() == 1;
    (is_only_the_front || gated.front_payload == Some(payload)).then_some((payload, entries))
}

fn front_with_its_folders(gated: &GatedImage) -> FileSystem {
    let names = path::ancestors(gated.front).chain([gated.front]);
    names
        .filter_map(|name| Some((name.into(), gated.files.get(name)?.clone())))
        .collect()
}

/// Fails unless all that was built beside the front is in the gated image as it is.
fn require_others_unchanged(
    context: BuildContext,
    gated: &GatedImage,
    built: &Tree<PayloadFile>,
) -> Result<()> {
    let mut changed = Vec::new();
    for (name, entry) in built.iter().filter(|(name, _)| !gated.is_in_front(name)) {
        let new = entry.try_map(|file| file.hash(context.store()))?;
        let old = gated.files.get(name);
        if old.map(|old| old.map(|file| file.content)) != Some(new) {
            changed.push(name.to_owned());
        }
    }
    require_none_changed(changed)
}

/// Fails if the front's payload has gained or lost an entry, or changed a mode or a link.
fn require_same_entries(old: &FileSystem, new: &Tree<PayloadFile>) -> Result<()> {
    let any_content = Content::of(b"");
    let old = old.map(|_| any_content);
    let new = new.map(|_| any_content);
    let differences = old.differences(&new, |content| *content);
    let changed = differences.map(|(name, how)| format!("{name}: {how}"));
    require_none_changed(changed.collect())
}

fn require_none_changed(changed: Vec<String>) -> Result<()> {
    if changed.is_empty() {
        return Ok(());
    }
    Err(refused!(
        "a swap changes the front alone, but the front's payload also changes:{}",
        text::listing(changed)
    ))
}
