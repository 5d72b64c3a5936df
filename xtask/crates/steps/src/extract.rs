//! Unpacks the archives that sources and toolchains come in.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use dunnage_oci::layer;
use dunnage_store::{Content, Context, Result, Store, bad_input, disk, failed};

/// Says whether an entry, by its relative path, is unpacked.
type Wanted<'a> = &'a dyn Fn(&Path) -> bool;

/// Takes the size and the bytes of a file.
type Visit<'a> = &'a mut dyn FnMut(u64, &mut dyn Read) -> io::Result<()>;

enum Purpose<'a> {
    Unpack {
        folder: &'a Path,
        wanted: Wanted<'a>,
    },
    Visit(Visit<'a>),
}

/// Unpacks a blob, after hashing it again: what is built from it is trusted for a long time.
pub(crate) fn from_store(
    store: &Store,
    blob: Content,
    folder: &Path,
    wanted: Wanted,
) -> Result<()> {
    archive(open_verified(store, blob)?, folder, wanted)
}

pub(crate) fn open_verified(store: &Store, blob: Content) -> Result<File> {
    if !store.verify_blob(blob.digest)? {
        return Err(failed!("it was damaged in the cache, and has been removed")
            .hint("run the command again"));
    }
    store.open_blob(blob.digest)
}

/// Unpacks a tar, a zip or wheel, a `.conda` or a `.deb`.
pub(crate) fn archive(file: File, folder: &Path, wanted: Wanted) -> Result<()> {
    disk::make_folder(folder)?;
    match read(file, &mut Purpose::Unpack { folder, wanted }) {
        Err(error) if error.kind() == io::ErrorKind::StorageFull => {
            Err(error).or_failed("cannot unpack")
        }
        other => other.or_bad_input("cannot unpack"),
    }
}

/// Shows `visit` each file of such an archive, and writes nothing.
pub(crate) fn for_each_file(file: File, visit: Visit) -> io::Result<()> {
    read(file, &mut Purpose::Visit(visit))
}

/// The formats are told apart by their first bytes.
fn read(file: File, purpose: &mut Purpose) -> io::Result<()> {
    let mut file = BufReader::with_capacity(disk::BUFFER, file);
    match file.fill_buf()? {
        start if start.starts_with(b"PK") => zip(file, purpose),
        start if start.starts_with(b"!<arch>\n") => deb(file, purpose),
        _ => tar(file, purpose),
    }
}

/// The compression, if any, is told by the first bytes.
pub(crate) fn decompress<'a>(
    mut stream: impl BufRead + Send + 'a,
) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match stream.fill_buf()? {
        start if start.starts_with(b"BZh") => Box::new(bzip2::bufread::MultiBzDecoder::new(stream)),
        start if start.starts_with(b"\xfd7zXZ") => {
            Box::new(lzma_rust2::XzReader::new(stream, true))
        }
        _ => layer::decompress(stream)?,
    })
}

fn tar(stream: impl BufRead + Send, purpose: &mut Purpose) -> io::Result<()> {
    let plain = decompress(stream)?;
    for entry in tar::Archive::new(BufReader::with_capacity(disk::BUFFER, plain)).entries()? {
        let mut entry = entry?;
        match purpose {
            Purpose::Unpack { folder, wanted } => unpack_entry(entry, folder, wanted)?,
            Purpose::Visit(visit) => visit(entry.size(), &mut entry)?,
        }
    }
    Ok(())
}

fn unpack_entry(mut entry: tar::Entry<impl Read>, folder: &Path, wanted: Wanted) -> io::Result<()> {
    let name = entry.path()?.into_owned();
    if !wanted(&name) {
        return Ok(());
    }
    if !entry.unpack_in(folder)? {
        return Err(bad_input!("`{}` climbs out of the archive", name.display()).into());
    }
    // A folder that the archive calls read-only has yet to be filled.
    if entry.header().entry_type().is_dir() {
        let made = folder.join(name.strip_prefix("/").unwrap_or(&name));
        fs::set_permissions(made, Permissions::from_mode(0o755))?;
    }
    Ok(())
}

fn zip(file: BufReader<File>, purpose: &mut Purpose) -> io::Result<()> {
    let mut zip = zip::ZipArchive::new(file)?;
    let tars: Vec<String> = zip
        .file_names()
        .filter(|name| name.ends_with(".tar.zst"))
        .map(str::to_owned)
        .collect();
    let is_conda_package = zip.index_for_name("metadata.json").is_some() && !tars.is_empty();
    if is_conda_package {
        for name in &tars {
            tar(BufReader::new(zip.by_name(name)?), purpose)?;
        }
        return Ok(());
    }

    match purpose {
        Purpose::Unpack { folder, .. } => zip.extract(folder)?,
        Purpose::Visit(visit) => {
            for index in 0..zip.len() {
                let mut member = zip.by_index(index)?;
                visit(member.size(), &mut member)?;
            }
        }
    }
    Ok(())
}

fn deb(file: BufReader<File>, purpose: &mut Purpose) -> io::Result<()> {
    let mut members = ar::Archive::new(file);
    while let Some(member) = members.next_entry().transpose()? {
        if member.header().identifier().starts_with(b"data.tar") {
            return tar(BufReader::new(member), purpose);
        }
    }
    Err(bad_input!("the package has no data.tar").into())
}
