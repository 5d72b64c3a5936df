//! A zip entry's deflate stream, between a gzip header and trailer, is a gzip member. So a file
//! from a wheel enters a layer without being compressed again.

use std::io::{Read, Seek, SeekFrom, Write};

use dunnage_store::{Content, Context, Result, Store};
use flate2::CrcReader;
use serde::{Deserialize, Serialize};

use super::blocks::Blocks;

/// Deflate, with no flags, no time, and an unknown system.
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];

/// A file as one whole deflate stream, inside a blob of the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Deflated {
    pub file: Content,
    pub file_crc: u32,
    pub archive: Content,
    pub start: u64,
    pub length: u64,
    /// The stream is not inflated again, so this is what shows damage to the store.
    pub stream_crc: u32,
}

impl Deflated {
    pub(super) fn write_gzip_member(&self, store: &Store, blocks: &mut Blocks) -> Result<()> {
        let name = self.archive.digest;
        let mut archive = store.open_blob(name)?;
        archive.seek(SeekFrom::Start(self.start)).or_failed(name)?;
        let mut stream = CrcReader::new(archive.take(self.length));

        // The trailer has room for only the low half of the size.
        let trailer = [self.file_crc, self.file.size as u32].map(u32::to_le_bytes);
        let mut write = || {
            blocks.write_all(&GZIP_HEADER)?;
            while !blocks.fill_from(&mut stream)?.is_empty() {}
            blocks.write_all(trailer.as_flattened())
        };
        write().or_failed(name)?;

        if stream.crc().sum() != self.stream_crc {
            return Err(store.evict_damaged(name));
        }
        Ok(())
    }
}
