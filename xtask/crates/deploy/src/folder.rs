//! A native install, where front and payload can only change together.
//!
//! ```text
//! versions/NAME/    one whole release each
//! current           a link to the one in service
//! previous          a link to the one that `rollback` brings back
//! journal.json      both links as they were, while a switch is under way
//! ```

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use dunnage_store::{Context, Result, bad_input, disk, progress, refused};
use serde::{Deserialize, Serialize};

const JOURNAL: &str = "journal.json";

#[derive(Serialize, Deserialize)]
struct Links {
    current: Option<PathBuf>,
    previous: Option<PathBuf>,
}

pub struct Folder<'a> {
    root: &'a Path,
    /// A shell command that makes the service run `current`, and fails if it does not.
    restart: Option<&'a str>,
    _lock: File,
}

impl<'a> Folder<'a> {
    pub fn take(root: &'a Path, restart: Option<&'a str>) -> Result<Self> {
        let lock = disk::lock(
            File::open(root).or_bad_input(root.display())?,
            &root.to_string_lossy(),
        )?;
        Ok(Self {
            root,
            restart,
            _lock: lock,
        })
    }

    /// Undoes a switch that was cut short. Says whether there was one.
    pub fn recover(&self) -> Result<bool> {
        let Some(journal) = disk::read_if_present(&self.root.join(JOURNAL))? else {
            return Ok(false);
        };
        progress::note(format!(
            "undoing a switch of {} that was cut short",
            self.root.display()
        ));
        self.restore(&serde_json::from_slice(&journal).or_failed(JOURNAL)?)
            .map(|()| true)
    }

    /// Makes the release `name` current. `fill` makes it in an empty folder; `verify` checks one that is there already.
    pub fn deploy(
        &self,
        name: &str,
        fill: impl Fn(&Path) -> Result<()>,
        verify: impl Fn(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let release = Path::new("versions").join(name);
        let (whole, partial) = (
            self.root.join(&release),
            self.root.join("versions/.partial"),
        );
        if whole.exists() {
            verify(&whole).map_err(|error| error.hint("remove that folder, and deploy again"))?;
        } else {
            disk::remove_folder(&partial)?;
            disk::make_folder(&partial)?;
            fill(&partial).inspect_err(|_| _ = disk::remove_folder(&partial))?;
            // The service seldom runs as whoever deploys it, whose umask must not lock it out.
            for folder in [&partial, &self.root.join("versions")] {
                fs::set_permissions(folder, fs::Permissions::from_mode(0o755))
                    .or_failed(folder.display())?;
            }
            fs::rename(&partial, &whole).or_failed(whole.display())?;
        }
        self.switch(release)
    }

    pub fn roll_back(&self) -> Result<PathBuf> {
        let previous = self
            .links()?
            .previous
            .filter(|previous| self.root.join(previous).is_dir());
        self.switch(
            previous
                .ok_or_else(|| bad_input!("{} has no previous release", self.root.display()))?,
        )
    }

    fn switch(&self, release: PathBuf) -> Result<PathBuf> {
        let old = self.links()?;
        disk::replace(
            &self.root.join(JOURNAL),
            &serde_json::to_vec(&old).or_failed(JOURNAL)?,
        )?;
        let previous = if old.current.as_ref() == Some(&release) {
            &old.previous
        } else {
            &old.current
        };
        if let Err(error) = self
            .point(&Links {
                current: Some(release.clone()),
                previous: previous.clone(),
            })
            .and_then(|()| self.run_restart())
        {
            self.restore(&old)
                .map_err(|worse| worse.within(format_args!("{error}\nand then, going back")))?;
            return Err(error.hint("`current` is as it was"));
        }
        fs::remove_file(self.root.join(JOURNAL)).or_failed(JOURNAL)?;
        Ok(self.root.join(release))
    }

    fn restore(&self, old: &Links) -> Result<()> {
        self.point(old)?;
        let restarted = old.current.as_ref().map_or(Ok(()), |_| self.run_restart());
        fs::remove_file(self.root.join(JOURNAL))
            .or_failed(JOURNAL)
            .and(restarted)
    }

    fn links(&self) -> Result<Links> {
        let read = |name: &str| match fs::read_link(self.root.join(name)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            found => found.map(Some).or_bad_input(format_args!(
                "{} must be a link",
                self.root.join(name).display()
            )),
        };
        Ok(Links {
            current: read("current")?,
            previous: read("previous")?,
        })
    }

    fn point(&self, links: &Links) -> Result<()> {
        for (name, target) in [("previous", &links.previous), ("current", &links.current)] {
            let (link, partial) = (self.root.join(name), self.root.join(".partial-link"));
            let _ = fs::remove_file(&partial);
            let pointed = match target {
                Some(target) => std::os::unix::fs::symlink(target, &partial)
                    .and_then(|()| fs::rename(&partial, &link)),
                None if link.is_symlink() => fs::remove_file(&link),
                None => Ok(()),
            };
            pointed.or_failed(link.display())?;
        }
        Ok(())
    }

    fn run_restart(&self) -> Result<()> {
        let Some(restart) = self.restart else {
            progress::note("note: with no --restart, whatever is running keeps running");
            return Ok(());
        };
        match Command::new("/bin/sh")
            .args(["-c", restart])
            .stdout(std::io::stderr())
            .status()
            .or_failed("cannot run the restart command")?
        {
            status if status.success() => Ok(()),
            status => Err(refused!("the restart command failed with {status}")),
        }
    }
}
