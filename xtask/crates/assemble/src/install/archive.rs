//! A native install as a compressed tar, with a file for `sha256sum -c` beside it.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use dunnage_oci::layer::{self, Compression};
use dunnage_store::disk::{self, Output};
use dunnage_store::{Content, Context, Digest, Entry, Result, Store, Tree, bad_input};

use super::Install;

const TAR_HEADER_SIZE: u64 = 512;
const TAR_MAGIC_OFFSET: usize = 257;
/// A hash and the longest file name fit in this.
const MAX_CHECKSUM_FILE: u64 = 1024;

/// Where an archive goes.
pub struct ArchiveFile {
    name: String,
    compression: Compression,
    archive: Output,
    /// A stream has none.
    checksum: Option<Output>,
}

impl ArchiveFile {
    /// Changes nothing, and refuses a path whose writing would destroy something.
    pub fn at(path: &Path) -> Result<Self> {
        let archive = Output::at(path)?;
        let is_stream = archive.file().is_none();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let compression = if name.ends_with(".tar.zst") {
            Compression::Zstd
        } else if name.ends_with(".tgz") || name.ends_with(".tar.gz") || is_stream {
            Compression::Gzip
        } else {
            return Err(bad_input!(
                "`{}` must end in .tar.zst, .tgz or .tar.gz",
                path.display()
            ));
        };
        require_replaceable(&archive, "a compressed tar", is_compressed_tar)?;

        let mut checksum = None;
        if !is_stream {
            let output = Output::at(&path.with_added_extension("sha256"))?;
            require_replaceable(&output, "the checksum of one file", is_checksum)?;
            checksum = Some(output);
        }
        Ok(Self {
            name: name.into(),
            compression,
            archive,
            checksum,
        })
    }

    /// The regular files that writing makes or replaces.
    pub fn files(&self) -> Vec<PathBuf> {
        let outputs = [&self.archive].into_iter().chain(&self.checksum);
        outputs.filter_map(Output::file).map(Into::into).collect()
    }

    pub fn write(&self, install: &Install, store: &Store) -> Result<Content> {
        let folder = store.scratch()?;
        install.unpack_with_plain_modes(folder.path())?;
        let mut files = Tree::new();
        for (name, found) in disk::walk(folder.path(), &|_| true)? {
            let mode = install.tree.get(&name).map_or(found.mode, |it| it.mode);
            files.insert(name, Entry::new(found.kind, mode));
        }

        let (layer, _) = layer::write::<()>(store, &files, self.compression, &self.name)?;
        let archive = layer.blob.content();
        self.archive.require_space(archive.size)?;
        self.archive
            .write_with(|file| store.copy_blob(archive, file))?;
        if let Some(checksum) = &self.checksum {
            let line = format!("{}  {}\n", archive.digest.hex(), self.name);
            checksum.write(line.as_bytes())?;
        }
        Ok(archive)
    }
}

/// A file that is there already must be empty, or of the `kind` that will be written.
fn require_replaceable(
    output: &Output,
    kind: &str,
    is_of_kind: fn(File) -> io::Result<bool>,
) -> Result<()> {
    output.require_writable()?;
    let has_bytes = |file: &&Path| file.metadata().is_ok_and(|meta| meta.len() > 0);
    let Some(file) = output.file().filter(has_bytes) else {
        return Ok(());
    };
    let opened = File::open(file).or_bad_input(file.display())?;
    if is_of_kind(opened).unwrap_or(false) {
        return Ok(());
    }
    let error = bad_input!("{} exists, and is not {kind}", file.display());
    Err(error.hint("delete it, or name another file"))
}

fn is_compressed_tar(file: File) -> io::Result<bool> {
    let mut header = Vec::new();
    layer::decompress(file)?
        .take(TAR_HEADER_SIZE)
        .read_to_end(&mut header)?;
    let magic = header.get(TAR_MAGIC_OFFSET..).unwrap_or_default();
    Ok(magic.starts_with(b"ustar"))
}

fn is_checksum(file: File) -> io::Result<bool> {
    let text = io::read_to_string(file.take(MAX_CHECKSUM_FILE))?;
    let hash = text.split_whitespace().next().unwrap_or_default();
    Ok(text.lines().count() == 1 && Digest::from_hex(hash).is_ok())
}
