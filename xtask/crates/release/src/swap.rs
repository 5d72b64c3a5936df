//! Puts a new front on a gated image. The layers below it are known from the gate, and are neither read nor moved.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use dunnage_inspect::{CheckOptions, Facts, Report, Scanner, check};
use dunnage_oci::layer::{self, Changes, Compression};
use dunnage_oci::{Cache, Draft, Image, Opened, media};
use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Content, Entry, Result, Scanned, Tree, bad_input, path, refused, text};

use super::compare::compare;
use super::native::{changed_groups, require_waived};
use super::{FrontSource, Gated, Native, NativeCheck, Proof, Waiver, listed};
use dunnage_assemble::evidence::{self, Description, Part};
use dunnage_assemble::image::{
    BuildPlan, BuildRequest, find_front, land, options_for, put_entries,
};
use dunnage_assemble::payload::Payload;
use dunnage_recipe::Project;
use dunnage_recipe::Recipe;
use dunnage_steps::BuildContext;
use dunnage_steps::files::{ProjectFiles, changed_inputs};
use dunnage_steps::step::Runner;

type Files = Tree<Scanned<Facts>>;

const MORE_THAN_ONE_FILE: &str =
    "a swap changes the content of one file, but the front's payload also changes:";

pub struct Swap<'a> {
    pub gated: &'a Gated,
    pub version: &'a str,
    /// Needed unless a `binary` is given.
    pub project: Option<(&'a Project, &'a Recipe)>,
    pub binary: Option<&'a Path>,
    pub front: Option<&'a str>,
    pub waivers: &'a [Waiver],
}

/// An image in the store with no tag. Unless `report` passes, it has no proof either.
pub struct Swapped {
    pub opened: Opened,
    pub report: Report,
    pub proof: Proof,
}

/// A new front, the files that were built beside it, and what it was made from.
struct NewFront {
    files: Tree<HostFile>,
    part: Part,
}

impl Swap<'_> {
    pub fn run(&self, context: BuildContext) -> Result<Swapped> {
        let Gated {
            opened: gated,
            gate,
            ..
        } = self.gated;
        let native_inputs = self.check_native_inputs(context)?;
        let mut changes = match self.gated.index()? {
            Some(index) if index.len() == gated.image.layers().len() => index,
            _ => gated.all_changes::<Scanner>(Cache::Use(context.store()))?,
        };
        let before = layer::flatten(&changes)?;
        let front = find_front(&gated.image, &before, self.front.or(gate.front.as_deref()))?;
        if let Some(gated_front) = gate
            .front
            .as_ref()
            .filter(|gated_front| **gated_front != front)
        {
            return Err(refused!(
                "the gate names {gated_front} as the front, so {front} is part of what it tested"
            )
            .hint("if that is wrong, gate the image again with --front"));
        }
        let new = match (self.binary, self.project) {
            (Some(binary), _) => NewFront {
                files: Tree::from_iter([(
                    front.clone(),
                    Entry::file(HostFile::at(binary.into())?, true),
                )]),
                part: Part::default(),
            },
            (None, Some((project, recipe))) => {
                self.build_front(context, self.order(project, recipe), &before, &front)?
            }
            (None, None) => {
                return Err(bad_input!("there is no project to build the front from")
                    .hint("use -C DIR, or --binary FILE"));
            }
        };

        let image = self.restack(context, &mut changes, &before, &front, &new.files)?;
        let after = layer::flatten(&changes)?;
        let declared = self
            .project
            .map(|(_, recipe)| recipe.declared(&gate.targets))
            .unwrap_or_default();
        let options = with_new_front(&gate.options, &front, &declared);
        let (comparison, report) = rayon::join(
            || compare((&gated.image, &before), (&image, &after), &front),
            || {
                check(
                    &after.map(|file| file.facts.clone()),
                    &options_for(&image, &options),
                )
            },
        );
        let front_source = if self.binary.is_some() {
            FrontSource::Given
        } else {
            FrontSource::Built
        };
        let proof = Proof {
            gate: self.gated.digest(),
            comparison: comparison?,
            native_inputs,
            waivers: self.waivers.into(),
            front_source,
            declared,
        };

        let opened = Opened {
            image,
            source: Arc::new(context.local.clone()),
        };
        // This very swap may have been made before, tested, and found wanting.
        Gated::own(&opened, &|_, _| Ok(()))?;
        // With the same front and stamp it is the gated image itself, which needs no proof.
        if report.passed() && opened.image.digest() != gated.image.digest() {
            context.local.keep_without_layers(gated)?;
            let describe = || {
                let Native::Derived(built) = &gate.native else {
                    return Ok(Vec::new());
                };
                let description = Description {
                    version: self.version.into(),
                    check: options,
                    of_front: new.part,
                    ..(**built).clone()
                };
                evidence::describe(context.local, &opened.image, &description, &changes)
            };
            let (attached, described) = rayon::join(
                || proof.attach(context.local, &opened.image, self.gated),
                describe,
            );
            attached.and(described)?;
        }
        Ok(Swapped {
            opened,
            report,
            proof,
        })
    }

    pub fn order<'a>(&'a self, project: &'a Project, recipe: &'a Recipe) -> BuildRequest<'a> {
        let targets = match &self.gated.gate.native {
            Native::Derived(built) => &built.check.targets[..],
            _ if self.gated.gate.targets.is_empty() => &[dunnage_inspect::Target::Cpu],
            _ => &self.gated.gate.targets,
        };
        BuildRequest {
            project,
            recipe,
            targets,
            version: self.version,
        }
    }

    fn check_native_inputs(&self, context: BuildContext) -> Result<NativeCheck> {
        let native = &self.gated.gate.native;
        let changed = match (native, self.project) {
            (Native::Derived(built), Some((project, recipe))) => {
                let files = ProjectFiles::new(project, context.store());
                let now =
                    BuildPlan::new(context, self.order(project, recipe), &files, |payload| {
                        !recipe.is_front(payload)
                    })?
                    .inputs(&files, false)?;
                files.save()?;
                changed_groups(&built.native.inputs, &now)
            }
            (
                Native::Listed {
                    patterns, inputs, ..
                },
                Some((project, recipe)),
            ) => {
                let now = listed::in_work_tree(project.root(), patterns, context.store())?;
                // The gate can say nothing of the files that a newer pattern names.
                let has_other_list = recipe
                    .image
                    .adopt
                    .as_ref()
                    .is_none_or(|adopt| adopt.native != *patterns);
                let list = has_other_list.then(|| format!("{} [adopt]", recipe.image.file));
                changed_inputs(inputs, &now)
                    .map(str::to_owned)
                    .chain(list)
                    .collect()
            }
            (Native::Unknown, _) if self.binary.is_none() => {
                return Err(refused!(
                    "the gate does not say what the payload was built from, so a change to it would go unseen"
                )
                .hint("gate the image again with --commit REV, or swap with --binary FILE"));
            }
            _ => {
                return require_waived(BTreeSet::new(), self.waivers)
                    .map(|()| NativeCheck::NotChecked);
            }
        };
        require_waived(changed, self.waivers).map(|()| NativeCheck::allowed_by(native))
    }

    fn build_front(
        &self,
        context: BuildContext,
        order: BuildRequest,
        before: &Files,
        front: &str,
    ) -> Result<NewFront> {
        let files = ProjectFiles::new(order.project, context.store());
        let plan = BuildPlan::new(context, order, &files, |payload| {
            order.recipe.is_front(payload)
        })?;
        let payload = plan
            .payloads
            .first()
            .ok_or_else(|| bad_input!("{} names no `front`", order.recipe.image.file))?;
        let mut runner = Runner::new(context, order.project, false);
        runner.run_all(&Payload::steps(payload).cloned().collect::<Vec<_>>())?;
        let mut gathered = payload.gather(context.store(), &runner)?;
        let packages = gathered.packages.drain(..).collect();
        let part = Part {
            inputs: plan.inputs(&files, true)?,
            packages,
            ..Part::with_toolchains(&plan, true)
        };
        files.save()?;

        let tree = land(before, gathered)?;
        if tree.get(front).and_then(Entry::as_file).is_none() {
            return Err(bad_input!(
                "the payload `{}` does not hold the front, {front}",
                payload.name
            )
            .hint("correct its `to`, or use --front"));
        }
        let contents = tree.par_try_map(|_, item| match (item.file.hash()?, item.stored) {
            (found, Some(expected)) if found != expected => {
                Err(context.store().evict_damaged(expected.digest))
            }
            (found, _) => Ok(found),
        })?;
        let is_changed = |(name, entry): &(&str, &Entry)| {
            *name != front
                && before
                    .get(name)
                    .map(|old| old.map(|file| file.content))
                    .as_ref()
                    != Some(entry)
        };
        match &contents
            .iter()
            .filter(is_changed)
            .map(|(name, _)| name)
            .collect::<Vec<_>>()[..]
        {
            [] => Ok(NewFront {
                files: tree.map(|item| item.file.clone()),
                part,
            }),
            others => Err(refused!("{MORE_THAN_ONE_FILE}{}", text::listing(others))),
        }
    }

    /// Replaces the gated image's front layer if it has one, and otherwise adds a layer with the one file.
    fn restack(
        &self,
        context: BuildContext,
        changes: &mut Vec<Changes<Facts>>,
        before: &Files,
        front: &str,
        new: &Tree<HostFile>,
    ) -> Result<Image> {
        let (store, gated) = (context.store(), &self.gated.opened);
        let last: Files = changes
            .last()
            .into_iter()
            .flat_map(|last| put_entries(last))
            .map(|(name, entry)| (name.clone(), entry.clone()))
            .collect();
        let built_front = if let Native::Derived(built) = &self.gated.gate.native {
            built.front.as_ref()
        } else {
            None
        };
        let is_front_layer = |payload: &&str| {
            last.get(front).is_some()
                && (last.files().count() == 1
                    || built_front.is_some_and(|built| built.payload == *payload))
        };
        let replaced = gated
            .image
            .payloads()
            .pop()
            .flatten()
            .filter(is_front_layer);
        let entries = match replaced {
            Some(_) => last,
            None => path::ancestors(front)
                .chain([front])
                .filter_map(|name| Some((name.into(), before.get(name)?.clone())))
                .collect(),
        };

        if built_front.is_some() && self.binary.is_none() {
            let shape = Content::of(b"");
            let changes = entries
                .map(|_| shape)
                .differences(&new.map(|_| shape), |content| *content)
                .map(|(name, how)| format!("{name}: {how}"))
                .collect::<Vec<_>>();
            if !changes.is_empty() {
                return Err(refused!("{MORE_THAN_ONE_FILE}{}", text::listing(changes)));
            }
        }

        // With a given binary, whatever else was in the front layer has to come out of it.
        let (scratch, mut kept) = (store.scratch()?, Tree::new());
        for (name, file) in entries.files().filter(|(name, _)| new.get(name).is_none()) {
            kept.insert(name.into(), Entry::file(file.content, false));
        }
        layer::unpack(gated, changes, &kept, scratch.path())?;
        let tree = entries.par_try_map(|name, _| match new.get(name).and_then(Entry::as_file) {
            Some(file) => Ok(file.clone()),
            None => HostFile::at(disk::host_path(scratch.path(), name)),
        })?;

        let is_zstd = gated
            .image
            .layers()
            .last()
            .is_some_and(|layer| layer.blob.media_type == media::OCI_ZSTD);
        let (layer, new_changes) = layer::write::<Scanner>(
            store,
            &tree,
            if is_zstd {
                Compression::Zstd
            } else {
                Compression::Gzip
            },
            "front",
        )?;
        layer::remember::<Scanner>(store, &layer, &new_changes)?;
        let mut draft = Draft::revising(&gated.image);
        if replaced.is_some() {
            draft.pop_layer();
            changes.pop();
        }
        draft.push_layer(layer, replaced.unwrap_or("front"))?;
        changes.push(new_changes);
        draft.set_label(media::ANNOTATION_VERSION, self.version);
        draft.finish(store)
    }
}

/// The gate's options for an image with a new front, which opens what the recipe now says that it does.
pub(super) fn with_new_front(
    gated: &CheckOptions,
    front: &str,
    declared: &CheckOptions,
) -> CheckOptions {
    fn union<T: Clone + PartialEq>(old: &[T], new: &[T]) -> Vec<T> {
        old.iter()
            .chain(new.iter().filter(|item| !old.contains(item)))
            .cloned()
            .collect()
    }
    let mut options = CheckOptions {
        dlopen: union(&gated.dlopen, &declared.dlopen),
        library_path: union(&gated.library_path, &declared.library_path),
        host_libraries: union(&gated.host_libraries, &declared.host_libraries),
        ..gated.clone()
    };
    options
        .payload
        .iter_mut()
        .for_each(|ours| _ = ours.insert(front.into()));
    options
}
