//! A native install, where front and payload can only change together.
//!
//! ```text
//! versions/VERSION-DIGEST/   one whole release each
//! current                    a link to the one in service
//! previous                   a link to the one that `rollback` brings back
//! journal.json               both links as they were, while a switch is under way
//! ```
//!
//! The folder may hold the user's files too, even under these names. So each is checked to be ours
//! before it is replaced or removed.

use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use dunnage_store::{Context, Error, Result, bad_input, disk, progress, refused};
use serde::{Deserialize, Serialize};

pub(crate) const VERSIONS: &str = "versions";
const CURRENT: &str = "current";
const PREVIOUS: &str = "previous";
const JOURNAL: &str = "journal.json";
/// A release and a link are made under these names, and then renamed into place.
const PARTIAL_RELEASE: &str = "versions/.dunnage-partial";
const PARTIAL_LINK: &str = ".dunnage-partial-link";

/// Two paths fit in this many times over.
const MAX_JOURNAL: u64 = 64 << 10;
/// The length of the short digest that ends a release's name.
const DIGEST_DIGITS: usize = 12;

/// The targets of the two links.
#[derive(Serialize, Deserialize)]
struct Links {
    current: Option<PathBuf>,
    previous: Option<PathBuf>,
}

impl Links {
    /// Takes only the very bytes that a switch writes.
    fn from_journal(bytes: &[u8]) -> Option<Self> {
        let links: Self = serde_json::from_slice(bytes).ok()?;
        (serde_json::to_vec(&links).ok()? == bytes).then_some(links)
    }

    /// Whether a switch that began with these links can have left them as they are `now`.
    fn can_become(&self, now: &Self) -> bool {
        let current_fits = now.current == self.current
            || now.current == self.previous
            || now.current.as_deref().is_some_and(is_release);
        let previous_fits = now.previous == self.previous || now.previous == self.current;
        current_fits && previous_fits
    }

    /// `previous` comes first, so that a release is never without a link during a switch.
    fn by_name(&self) -> [(&'static str, Option<&Path>); 2] {
        [
            (PREVIOUS, self.previous.as_deref()),
            (CURRENT, self.current.as_deref()),
        ]
    }
}

/// Whether a link's target has the form `versions/VERSION-DIGEST`.
fn is_release(target: &Path) -> bool {
    let name = target.file_name().unwrap_or_default().to_string_lossy();
    let Some((_, digest)) = name.rsplit_once('-') else {
        return false;
    };
    let is_digest = digest.len() == DIGEST_DIGITS && digest.chars().all(|c| c.is_ascii_hexdigit());
    is_digest && target.parent() == Some(Path::new(VERSIONS))
}

/// An install's folder, held against other deployments for as long as this lives.
pub struct Folder<'a> {
    root: &'a Path,
    /// A shell command that makes the service run `current`, and fails if it does not.
    restart: Option<&'a str>,
    _lock: File,
}

impl<'a> Folder<'a> {
    pub fn take(root: &'a Path, restart: Option<&'a str>) -> Result<Self> {
        let folder = File::open(root).or_bad_input(root.display())?;
        Ok(Self {
            root,
            restart,
            _lock: disk::lock(folder, &root.to_string_lossy())?,
        })
    }

    /// Undoes a switch that was cut short. Says whether there was one.
    pub fn recover(&self) -> Result<bool> {
        if self.entry(JOURNAL)?.is_none() {
            return Ok(false);
        }
        let old = self.read_journal()?.ok_or_else(|| self.not_ours(JOURNAL))?;
        if !old.can_become(&self.links()?) {
            let journal = self.root.join(JOURNAL);
            let error = bad_input!("{} does not fit the links beside it", journal.display());
            return Err(error.hint("if you set the links yourself, move that file away"));
        }

        let root = self.root.display();
        progress::note(format!("undoing a switch of {root} that was cut short"));
        self.restore(&old)?;
        Ok(true)
    }

    /// Makes the release `name` current. The name is `VERSION-DIGEST`, with a short digest. `fill`
    /// makes the release in an empty folder, and `verify` checks one that is there already.
    pub fn deploy(
        &self,
        name: &str,
        fill: impl Fn(&Path) -> Result<()>,
        verify: impl Fn(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let release = Path::new(VERSIONS).join(name);
        if !is_release(&release) {
            return Err(bad_input!("`{name}` is not VERSION-DIGEST"));
        }
        let old = self.links_before_a_switch()?;
        for (link, target) in old.by_name() {
            if target.is_some_and(|target| !is_release(target)) {
                return Err(self.not_ours(link));
            }
        }

        let whole = self.root.join(&release);
        if self.entry(&release)?.is_some() {
            verify(&whole).map_err(|error| error.hint("remove that folder, and deploy again"))?;
        } else {
            self.install(&whole, fill)?;
        }
        self.switch(&old, release)
    }

    pub fn roll_back(&self) -> Result<PathBuf> {
        let old = self.links_before_a_switch()?;
        let previous = match &old.previous {
            Some(previous) if self.root.join(previous).is_dir() => previous.clone(),
            _ => {
                return Err(bad_input!(
                    "{} has no previous release",
                    self.root.display()
                ));
            }
        };
        // The links only change places, so it is enough that one of them shows the install is ours.
        if !is_release(&previous) && !old.current.as_deref().is_some_and(is_release) {
            return Err(self.not_ours(PREVIOUS));
        }
        self.switch(&old, previous)
    }

    fn install(&self, whole: &Path, fill: impl Fn(&Path) -> Result<()>) -> Result<()> {
        if self.entry(VERSIONS)?.is_none() {
            let versions = self.root.join(VERSIONS);
            disk::make_folder(&versions)?;
            open_to_all(&versions)?;
        }
        if self
            .entry(PARTIAL_RELEASE)?
            .is_some_and(|entry| !entry.is_dir())
        {
            return Err(self.not_ours(PARTIAL_RELEASE));
        }

        let partial = self.root.join(PARTIAL_RELEASE);
        disk::remove_folder(&partial)?;
        disk::make_folder(&partial)?;
        if let Err(error) = fill(&partial) {
            let _ = disk::remove_folder(&partial);
            return Err(error);
        }
        open_to_all(&partial)?;
        fs::rename(&partial, whole).or_failed(whole.display())
    }

    fn switch(&self, old: &Links, release: PathBuf) -> Result<PathBuf> {
        let journal = serde_json::to_vec(old).or_failed(JOURNAL)?;
        disk::replace(&self.root.join(JOURNAL), &journal)?;

        let is_current_already = old.current.as_ref() == Some(&release);
        let previous = if is_current_already {
            &old.previous
        } else {
            &old.current
        };
        let new = Links {
            current: Some(release.clone()),
            previous: previous.clone(),
        };
        if let Err(error) = self.point(&new).and_then(|()| self.run_restart()) {
            self.restore(old)
                .map_err(|worse| worse.within(format_args!("{error}\nand then, going back")))?;
            return Err(error.hint("`current` is as it was"));
        }

        self.remove_journal()?;
        Ok(self.root.join(release))
    }

    fn restore(&self, old: &Links) -> Result<()> {
        self.point(old)?;
        let restarted = match old.current {
            Some(_) => self.run_restart(),
            None => Ok(()),
        };
        self.remove_journal()?;
        restarted
    }

    /// `None` if there is no such file, or if it is someone else's.
    fn read_journal(&self) -> Result<Option<Links>> {
        match self.entry(JOURNAL)? {
            Some(entry) if entry.is_file() && entry.len() <= MAX_JOURNAL => {
                let bytes = fs::read(self.root.join(JOURNAL)).or_failed(JOURNAL)?;
                Ok(Links::from_journal(&bytes))
            }
            _ => Ok(None),
        }
    }

    /// The restarted service may have put a file of its own there, which stays.
    fn remove_journal(&self) -> Result<()> {
        if self.read_journal()?.is_some() {
            fs::remove_file(self.root.join(JOURNAL)).or_failed(JOURNAL)?;
        }
        Ok(())
    }

    /// The links, once it is sure that nothing stands where a switch must write.
    fn links_before_a_switch(&self) -> Result<Links> {
        self.recover()?;
        self.target_of(PARTIAL_LINK)?;
        self.links()
    }

    fn links(&self) -> Result<Links> {
        Ok(Links {
            current: self.target_of(CURRENT)?,
            previous: self.target_of(PREVIOUS)?,
        })
    }

    /// Fails if something other than a link has that name.
    fn target_of(&self, name: &str) -> Result<Option<PathBuf>> {
        let link = self.root.join(name);
        match self.entry(name)? {
            None => Ok(None),
            Some(entry) if entry.is_symlink() => {
                fs::read_link(&link).map(Some).or_failed(link.display())
            }
            Some(_) => Err(bad_input!("{} must be a link", link.display())),
        }
    }

    fn point(&self, links: &Links) -> Result<()> {
        let partial = self.root.join(PARTIAL_LINK);
        if self.target_of(PARTIAL_LINK)?.is_some() {
            fs::remove_file(&partial).or_failed(partial.display())?;
        }

        for (name, target) in links.by_name() {
            if self.target_of(name)?.as_deref() == target {
                continue;
            }
            let link = self.root.join(name);
            let pointed = match target {
                Some(target) => {
                    symlink(target, &partial).and_then(|()| fs::rename(&partial, &link))
                }
                None => fs::remove_file(&link),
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
        let status = Command::new("/bin/sh")
            .args(["-c", restart])
            .stdout(std::io::stderr())
            .status()
            .or_failed("cannot run the restart command")?;
        if !status.success() {
            return Err(refused!("the restart command failed with {status}"));
        }
        Ok(())
    }

    /// What has this name in the install. A link is not followed.
    fn entry(&self, name: impl AsRef<Path>) -> Result<Option<Metadata>> {
        let path = self.root.join(name);
        match fs::symlink_metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.map(Some).or_bad_input(path.display()),
        }
    }

    fn not_ours(&self, name: &str) -> Error {
        let path = self.root.join(name);
        bad_input!("{} is in the way, and is not dunnage's", path.display())
            .hint("move it away, or give --dir a folder of its own")
    }
}

/// The service seldom runs as whoever deploys it, whose umask must not lock it out.
fn open_to_all(folder: &Path) -> Result<()> {
    fs::set_permissions(folder, fs::Permissions::from_mode(0o755)).or_failed(folder.display())
}
