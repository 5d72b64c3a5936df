//! Writes to a path that the user names, which may be a link, a device or a pipe.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use super::replace::{folder_of, not_a_file, replace_with, temporary_in};
use super::{make_folder, require_space};
use crate::path::MAX_LINKS;
use crate::{Context, Result, bad_input};

static STDOUT_IS_AN_OUTPUT: AtomicBool = AtomicBool::new(false);

/// Whether an [`Output`] leads to this process's stdout, where nothing else may then be printed.
pub fn stdout_is_an_output() -> bool {
    STDOUT_IS_AN_OUTPUT.load(Ordering::Relaxed)
}

/// Fails unless files can be made in `folder`, or in the nearest folder above it that exists.
pub fn require_writable(folder: &Path) -> Result<()> {
    let nearest = folder.ancestors().find(|above| above.exists());
    let nearest = nearest.unwrap_or(Path::new("."));
    if !nearest.is_dir() {
        return Err(bad_input!("{} is not a folder", nearest.display()));
    }
    temporary_in(nearest).map(drop)
}

/// Where the user wants something written.
#[derive(Debug)]
pub struct Output {
    path: PathBuf,
    target: Target,
}

#[derive(Debug)]
enum Target {
    /// The regular file that the path leads to through any links. It need not exist.
    File(PathBuf),
    /// A pipe, or a character device such as `/dev/null`.
    Stream,
    /// This process's stdout or stderr. Opening it anew would lose its position in a file.
    Inherited(File),
}

impl Output {
    /// Looks at what is there, and refuses a folder, a disk or a socket. It changes nothing, so it
    /// can be called before long work.
    pub fn at(path: &Path) -> Result<Self> {
        let target = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Target::File(follow_links(path)?)
            }
            found => Target::existing(path, &found.or_bad_input(path.display())?)?,
        };
        Ok(Self {
            path: path.into(),
            target,
        })
    }

    /// The regular file that writing would make or replace. A stream has none.
    pub fn file(&self) -> Option<&Path> {
        match &self.target {
            Target::File(file) => Some(file),
            Target::Stream | Target::Inherited(_) => None,
        }
    }

    /// Fails if writing would replace `input`, under any of its names.
    pub fn must_not_be(&self, input: &Path) -> Result<()> {
        if self.file().is_some_and(|file| is_same_file(file, input)) {
            let error = bad_input!("{} is both read and written", self.path.display());
            return Err(error.hint("write to another file"));
        }
        Ok(())
    }

    /// Fails if the file could not be made. It leaves nothing behind.
    pub fn require_writable(&self) -> Result<()> {
        self.file().map(folder_of).map_or(Ok(()), require_writable)
    }

    /// Makes the file's folder, and refuses early what would fill its disk.
    pub fn require_space(&self, needed: u64) -> Result<()> {
        let Some(folder) = self.file().map(folder_of) else {
            return Ok(());
        };
        make_folder(folder)?;
        require_space(folder, needed)
    }

    /// A file is replaced whole or not at all, and keeps its mode. A link to it stays. A stream
    /// gets the bytes as they come.
    pub fn write_with<T>(&self, write: impl FnOnce(&mut File) -> Result<T>) -> Result<T> {
        let name = self.path.display();
        match &self.target {
            Target::File(file) => replace_with(file, |new| {
                if let Ok(old) = fs::metadata(file) {
                    // Some file systems have no modes.
                    let _ = new.set_permissions(old.permissions());
                }
                write(new)
            }),
            Target::Stream => {
                let stream = File::options().write(true).open(&self.path);
                write(&mut stream.or_failed(name)?)
            }
            Target::Inherited(stream) => write(&mut stream.try_clone().or_failed(name)?),
        }
    }

    /// [`Output::write_with`] for bytes that are at hand.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        self.write_with(|file| file.write_all(bytes).or_failed(self.path.display()))
    }
}

impl Target {
    fn existing(path: &Path, meta: &Metadata) -> Result<Self> {
        let file_type = meta.file_type();
        // On a terminal or in /dev/null there is nothing to keep apart.
        if !file_type.is_char_device() && is_stdout(meta) {
            STDOUT_IS_AN_OUTPUT.store(true, Ordering::Relaxed);
        }
        if file_type.is_char_device() || file_type.is_fifo() {
            Ok(Self::Stream)
        } else if let Some(stream) = inherited_stream(meta) {
            Ok(Self::Inherited(stream))
        } else if file_type.is_file() {
            follow_links(path).map(Self::File)
        } else {
            Err(not_a_file(path, file_type))
        }
    }
}

fn is_stdout(wanted: &Metadata) -> bool {
    let stdout = io::stdout().as_fd().try_clone_to_owned();
    let meta = stdout.and_then(|stdout| File::from(stdout).metadata());
    meta.is_ok_and(|meta| is_same(&meta, wanted))
}

/// Stdout or stderr, if it is the file that `wanted` describes.
fn inherited_stream(wanted: &Metadata) -> Option<File> {
    let streams = [
        io::stdout().as_fd().try_clone_to_owned(),
        io::stderr().as_fd().try_clone_to_owned(),
    ];
    let is_wanted = |stream: &File| stream.metadata().is_ok_and(|meta| is_same(&meta, wanted));
    streams
        .into_iter()
        .flatten()
        .map(File::from)
        .find(is_wanted)
}

/// Where `path` leads if it is a link, and otherwise `path`. The place need not exist.
pub fn follow_links(path: &Path) -> Result<PathBuf> {
    let mut reached = path.to_owned();
    for _ in 0..=MAX_LINKS {
        let Ok(target) = fs::read_link(&reached) else {
            return Ok(reached);
        };
        reached = folder_of(&reached).join(target);
    }
    Err(bad_input!("{} is a loop of links", path.display()))
}

/// Whether both paths lead to one file or folder that exists.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    match (fs::metadata(a), fs::metadata(b)) {
        (Ok(a), Ok(b)) => is_same(&a, &b),
        _ => false,
    }
}

fn is_same(a: &Metadata, b: &Metadata) -> bool {
    a.dev() == b.dev() && a.ino() == b.ino()
}
