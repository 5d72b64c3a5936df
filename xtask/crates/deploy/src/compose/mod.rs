//! Deploys and rolls back a Compose service.
//!
//! A later `docker compose up` makes the container what the files say. So the switch rewrites the
//! service's `image:`, and has Compose replace the container. As with a plain container, a journal
//! is written first, and whoever finds it undoes the switch or, if the checks had passed, ends it.

mod file;
mod service;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use dunnage_oci::ImageName;
use dunnage_remote::docker::{Container, defer_interrupts};
use dunnage_store::{Result, bad_input, failed, progress, refused};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::health::Health;
use crate::switch::Slot;
use file::ImageSetting;
pub(crate) use service::ComposeService;

const JOURNALS: &str = "compose-journal";
const PREVIOUS: &str = "compose-previous";

/// An image, and how a Compose file names it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NamedImage {
    pub id: String,
    name: String,
    /// The value of `image:`, with any quotes or variables.
    written: String,
}

#[derive(Serialize, Deserialize)]
struct Journal {
    service: ComposeService,
    file: PathBuf,
    outgoing: NamedImage,
    /// What `image:` is set to.
    incoming: String,
    was_running: bool,
    is_checked: bool,
}

impl NamedImage {
    pub fn new(id: &str, name: &ImageName) -> Self {
        Self {
            id: id.into(),
            name: name.to_string(),
            written: format!("\"{name}\""),
        }
    }
}

impl ComposeService {
    /// Refuses a service whose container Compose would not make again as it is.
    pub fn require_replaceable(&self, slot: &Slot, live: &Value) -> Result<()> {
        self.require_files_here()?;
        ImageSetting::find(&self.files, &self.name)?;
        let name = &self.name;

        if !self.still_describes(slot, live)? {
            let error = refused!(
                "the Compose files no longer give the settings that `{name}` runs with, \
                 so more than its image would change"
            );
            return Err(error.hint(format!(
                "set the variables that they use, or first run `docker compose up -d {name}`"
            )));
        }
        if self.container_ids(slot)?.len() > 1 {
            return Err(bad_input!(
                "the Compose service `{name}` has several containers"
            ));
        }
        Ok(())
    }

    /// Puts `incoming` in service, and returns the time from Compose's start to the first answer.
    pub fn switch(
        &self,
        slot: &Slot,
        incoming: &NamedImage,
        health: &mut Health,
    ) -> Result<Duration> {
        let live = slot.live()?;
        let described = live.describe()?;
        let setting = ImageSetting::find(&self.files, &self.name)?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let mut journal = Journal {
            service: self.clone(),
            file: setting.file.clone(),
            outgoing: NamedImage {
                id: text(&described["Image"]),
                name: text(&described["Config"]["Image"]),
                written: setting.written().into(),
            },
            incoming: usable_name(slot, incoming)?,
            was_running: described["State"]["Running"] == true,
            is_checked: false,
        };

        // A name of its own keeps the old image for a rollback, wherever its other names go.
        let outgoing = &journal.outgoing;
        slot.engine()
            .tag(&outgoing.id, &kept_name(slot, outgoing)?)?;
        if journal.was_running {
            health.before(&live)?;
        }

        write(slot, &journal)?;
        defer_interrupts()?;
        let outcome = self.hand_over(slot, &incoming.id, &mut journal, health);
        match (outcome, settle(slot, &journal)) {
            (Ok(downtime), settled) => settled.map(|()| downtime),
            (Err(error), Ok(())) => Err(error.hint("the old image is back in service")),
            (Err(error), Err(worse)) => Err(worse
                .within(format!("{error}\nand then, restoring the old image"))
                .hint("run the command again to retry that")),
        }
    }

    fn hand_over(
        &self,
        slot: &Slot,
        image_id: &str,
        journal: &mut Journal,
        health: &Health,
    ) -> Result<Duration> {
        let mut before = self.hashes(slot)?;
        ImageSetting::find(&self.files, &self.name)?.replace(&journal.incoming)?;
        let mut after = self.hashes(slot)?;
        before.remove(&self.name);
        after.remove(&self.name);
        if before != after {
            let error = refused!(
                "other Compose services take their image from `{}`",
                self.name
            );
            return Err(error);
        }

        let started = Instant::now();
        self.up(slot, true)?;
        let new = self.container(slot)?;
        let runs = &new.describe()?["Image"];
        if runs != image_id {
            return Err(refused!("the new container runs {runs}, not {image_id}"));
        }
        health.await_service(&new)?;
        let downtime = started.elapsed();

        health.check(&new)?;
        new.require_running()?;
        journal.is_checked = true;
        write(slot, journal)?;
        Ok(downtime)
    }

    fn container<'a>(&self, slot: &Slot<'a>) -> Result<Container<'a>> {
        match &self.container_ids(slot)?[..] {
            [id] => Ok(slot.by_id(id)),
            all => Err(failed!(
                "Compose made {} containers for `{}`",
                all.len(),
                self.name
            )),
        }
    }
}

/// The image that the last switch replaced.
pub(crate) fn previous(slot: &Slot) -> Result<NamedImage> {
    let previous = slot.store().record(PREVIOUS, slot.key())?;
    previous.ok_or_else(|| bad_input!("this store knows of no earlier image of `{}`", slot.name()))
}

/// Finishes or undoes a switch that was cut short. Says whether there was one.
pub(crate) fn recover(slot: &Slot) -> Result<bool> {
    let Some(journal) = slot.store().record::<Journal>(JOURNALS, slot.key())? else {
        return Ok(false);
    };
    let verb = if journal.is_checked {
        "finishing"
    } else {
        "undoing"
    };
    progress::note(format!(
        "{verb} a switch of {} that was cut short",
        slot.name()
    ));
    settle(slot, &journal)?;
    Ok(true)
}

fn write(slot: &Slot, journal: &Journal) -> Result<()> {
    slot.store()
        .set_record_durably(JOURNALS, slot.key(), journal)
}

fn settle(slot: &Slot, journal: &Journal) -> Result<()> {
    let store = slot.store();
    if journal.is_checked {
        store.set_record_durably(PREVIOUS, slot.key(), &journal.outgoing)?;
    } else {
        undo(slot, journal)?;
    }
    store.remove_record(JOURNALS, slot.key())
}

fn undo(slot: &Slot, journal: &Journal) -> Result<()> {
    let service = &journal.service;
    let restored = usable_name(slot, &journal.outgoing)?;
    let ours = [&journal.incoming, &journal.outgoing.written, &restored];
    match ImageSetting::in_file(&journal.file, &service.name)? {
        Some(setting) if ours.iter().any(|it| *it == setting.written()) => {
            if setting.written() != restored {
                setting.replace(&restored)?;
            }
            service.up(slot, journal.was_running)
        }
        _ => {
            let file = journal.file.display();
            progress::note(format!(
                "someone has set another image in {file} since, which stays"
            ));
            Ok(())
        }
    }
}

/// What to write as `image:`. The user's own words are kept if they still name this image.
fn usable_name(slot: &Slot, image: &NamedImage) -> Result<String> {
    let named = slot.engine().image(&image.name)?;
    if named.and_then(|named| named.id).as_ref() == Some(&image.id) {
        return Ok(image.written.clone());
    }
    Ok(NamedImage::new(&image.id, &kept_name(slot, image)?).written)
}

fn kept_name(slot: &Slot, image: &NamedImage) -> Result<ImageName> {
    let id: dunnage_store::Digest = image.id.parse()?;
    slot.image_name(&format!("dunnage-previous-{}", id.short()))
}
