//! Reads the packages of a repository, trusting only what its signed `InRelease` vouches for.

pub mod mirror;
mod signature;

use std::io::{BufRead, BufReader, Read};

use dunnage_recipe::{DebianRepository, PinnedDeb, Project, urls};
use dunnage_store::{Content, Context, Digest, Fault, Result, bad_input, disk, progress, refused};
use jiff::Timestamp;

use super::control::Paragraph;
use super::relation::Relations;
use crate::{BuildContext, extract};

const MAX_RELEASE_SIZE: u64 = 16 << 20;
/// Ten times the largest index that Debian or Ubuntu has.
const MAX_INDEX_SIZE: u64 = 800 << 20;
const MAX_PARAGRAPH_SIZE: u64 = 4 << 20;
/// Quickest to read first. A mirror need not have every form that its `InRelease` lists.
const INDEX_ENDINGS: [&str; 5] = [".gz", ".xz", ".zst", ".bz2", ""];
const PRIORITIES: [&str; 3] = ["required", "important", "standard"];

/// A package that a repository offers.
pub struct Candidate {
    pub relations: Relations,
    pub pin: PinnedDeb,
    pub is_essential: bool,
    /// Lower is more important.
    pub priority: usize,
    /// Like a backport, it is taken only where no other version will do.
    pub is_on_request: bool,
}

impl Candidate {
    pub fn of(paragraph: &Paragraph, repository: usize) -> Result<Self> {
        let priority = PRIORITIES
            .iter()
            .position(|it| *it == paragraph.get("Priority"));
        Ok(Self {
            relations: Relations::of(paragraph)?,
            pin: PinnedDeb {
                version: paragraph.get("Version").into(),
                repository,
                file: paragraph.get("Filename").trim_start_matches("./").into(),
                size: paragraph.get("Size").parse().or_bad_input("Size")?,
                sha256: paragraph.get("SHA256").into(),
            },
            is_essential: paragraph.get("Essential") == "yes",
            priority: priority.unwrap_or(PRIORITIES.len()),
            is_on_request: false,
        })
    }
}

pub struct Repository<'a> {
    context: BuildContext<'a>,
    recipe: &'a DebianRepository,
    /// The address of the folder that holds `InRelease`.
    folder: String,
    release: Paragraph,
}

impl<'a> Repository<'a> {
    pub fn open(
        context: BuildContext<'a>,
        project: &Project,
        recipe: &'a DebianRepository,
    ) -> Result<Self> {
        let suite = &recipe.suite;
        let mirror = mirror::of(recipe)?;
        let folder = match suite.trim_matches(['.', '/']) {
            "" => mirror,
            flat if is_flat(recipe) => format!("{mirror}/{flat}"),
            _ => format!("{mirror}/dists/{suite}"),
        };

        let url = format!("{folder}/InRelease");
        let label = urls::public(&url);
        let mut signed = Vec::new();
        let download = context.fetcher.download(&url, None, "InRelease");
        let download = download.map_err(|error| match recipe.mirror {
            Some(_) => error,
            None => error.hint(mirror::OF_HOST_HINT),
        })?;
        let mut download = download.take(MAX_RELEASE_SIZE);
        download.read_to_end(&mut signed).or_failed(&label)?;

        let keyring = recipe.keyring.as_ref().map(|it| project.root().join(it));
        let text = signature::verified_text(&signed, keyring, context.store())
            .map_err(|error| error.within(&label))?;
        let release = Paragraph::parse(&text).map_err(|error| error.within(&label))?;

        // Otherwise a mirror could answer with any other release that the same key has signed.
        let names = [release.get("Codename"), release.get("Suite")];
        if !is_flat(recipe) && !names.contains(&suite.as_str()) {
            return Err(refused!("{label} is that of `{}`, not `{suite}`", names[0]));
        }
        Ok(Self {
            context,
            recipe,
            folder,
            release,
        })
    }

    /// An old index, replayed, would hide security updates.
    pub fn require_current(&self) -> Result<()> {
        let written = self.release.get("Valid-Until");
        if written.is_empty() {
            return Ok(());
        }
        let until = jiff::fmt::rfc2822::parse(&written.replace("UTC", "+0000"));
        if until.or_bad_input("Valid-Until")?.timestamp() < Timestamp::now() {
            let error = refused!("the index of {} expired on {written}", self.recipe.suite);
            return Err(error.hint("if the mirror is a snapshot, say `snapshot = true`"));
        }
        Ok(())
    }

    /// `number` is the repository's place among those of its step.
    pub fn candidates(&self, architecture: &str, number: usize) -> Result<Vec<Candidate>> {
        let index_of = |component| format!("{component}/binary-{architecture}/Packages");
        let indexes = match is_flat(self.recipe) {
            true => vec!["Packages".into()],
            false => Vec::from_iter(self.recipe.components.iter().map(index_of)),
        };

        let mut candidates = Vec::new();
        for index in indexes {
            let label = format!("{} {index}", self.recipe.suite);
            let _spinner = progress::waiting(&format!("reading {label}"));
            let mut add = |paragraph: Paragraph| {
                if [architecture, "all"].contains(&paragraph.get("Architecture")) {
                    candidates.push(Candidate {
                        is_on_request: self.release.get("NotAutomatic") == "yes",
                        ..Candidate::of(&paragraph, number)?
                    });
                }
                Ok(())
            };
            self.fetch_index(&index)
                .and_then(|blob| self.read_index(blob, &mut add))
                .map_err(|error| error.within(&label))?;
        }
        Ok(candidates)
    }

    fn fetch_index(&self, index: &str) -> Result<Content> {
        let mut first_error = None;
        for ending in INDEX_ENDINGS {
            let file = format!("{index}{ending}");
            let Some(content) = self.listed(&file) else {
                continue;
            };
            let url = format!("{}/{file}", self.folder);
            match self.context.fetch(&url, content, "the index") {
                Ok(()) => return Ok(content),
                Err(error) if error.fault == Fault::Damaged => {
                    return Err(error.hint("the mirror may be updating itself: try again later"));
                }
                Err(error) => first_error.get_or_insert(error),
            };
        }
        Err(first_error.unwrap_or_else(|| {
            bad_input!("InRelease lists no such index").hint("check `components` and the platform")
        }))
    }

    fn listed(&self, file: &str) -> Option<Content> {
        for line in self.release.get("SHA256").lines() {
            if let [sha256, size, name] = Vec::from_iter(line.split_whitespace())[..]
                && name == file
            {
                return Some(Content {
                    size: size.parse().ok()?,
                    digest: Digest::from_hex(sha256).ok()?,
                });
            }
        }
        None
    }

    fn read_index(
        &self,
        blob: Content,
        add: &mut dyn FnMut(Paragraph) -> Result<()>,
    ) -> Result<()> {
        let file = extract::open_verified(self.context.store(), blob)?;
        let plain = extract::decompress(BufReader::new(file)).or_bad_input("cannot unpack")?;
        let mut lines = BufReader::with_capacity(disk::BUFFER, plain.take(MAX_INDEX_SIZE));

        let mut paragraph = Vec::new();
        loop {
            let room = MAX_PARAGRAPH_SIZE - paragraph.len() as u64;
            let line = (&mut lines).take(room).read_until(b'\n', &mut paragraph);
            let length = line.or_bad_input("cannot unpack")?;
            if room == 0 || lines.get_ref().limit() == 0 {
                return Err(bad_input!("it unpacks to more than any real index does"));
            }
            if length <= "\n".len() {
                add(Paragraph::parse(&String::from_utf8_lossy(&paragraph))?)?;
                paragraph.clear();
            }
            if length == 0 {
                return Ok(());
            }
        }
    }
}

/// A flat repository has one index, and no `dists/` or components.
fn is_flat(recipe: &DebianRepository) -> bool {
    recipe.suite.ends_with('/')
}
