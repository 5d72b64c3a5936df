//! Compresses blocks that stand alone, so that the bytes depend on neither threads nor the sizes of
//! writes.

use std::io::{self, BufReader, Read};

use dunnage_store::disk;
use libdeflater::{CompressionLvl, Compressor};
use serde::{Deserialize, Serialize};

use crate::media;

/// The unit in which gzip decides how hard to try.
const PIECE: usize = 128 << 10;
/// Dense data is cut into gzip members of this size. Deflate then has less history to search for
/// repeats that are not there: it takes a third less time, for 3% more bytes.
const DENSE_MEMBER: usize = 16 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    #[default]
    Gzip,
    Zstd,
    /// For a single file, and never for a whole image.
    #[serde(skip_deserializing)]
    Uncompressed,
}

impl Compression {
    /// How many bytes [`Compression::sniff`] looks at.
    pub(crate) const MAGIC_LENGTH: usize = 4;

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Gzip => media::OCI_GZIP,
            Self::Zstd => media::OCI_ZSTD,
            Self::Uncompressed => media::OCI_TAR,
        }
    }

    /// Reads the bytes that [`Compression::sniff`] needs, or all of a shorter stream.
    pub(crate) fn read_magic(stream: impl Read) -> io::Result<Vec<u8>> {
        let mut start = Vec::new();
        stream
            .take(Self::MAGIC_LENGTH as u64)
            .read_to_end(&mut start)?;
        Ok(start)
    }

    /// How a stream that begins with these bytes is compressed. Like Docker, dunnage goes by the
    /// bytes and not by the media type.
    pub fn sniff(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, 0x08, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            // A skippable frame.
            [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// The plain bytes of a gzip, zstd or uncompressed stream.
pub fn decompress<'a>(mut raw: impl Read + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
    let start = Compression::read_magic(&mut raw)?;
    let compression = Compression::sniff(&start);
    let whole = BufReader::with_capacity(disk::BUFFER, io::Cursor::new(start).chain(raw));
    Ok(match compression {
        Some(Compression::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        Some(Compression::Zstd) => Box::new(zstd::Decoder::with_buffer(whole)?),
        Some(Compression::Uncompressed) | None => Box::new(whole),
    })
}

pub(super) enum Encoder {
    Gzip {
        deflate: Compressor,
        store: Compressor,
    },
    Zstd(zstd::bulk::Compressor<'static>),
    Copy,
}

impl Encoder {
    pub(super) fn new(compression: Compression) -> io::Result<Self> {
        let level =
            |level| Compressor::new(CompressionLvl::new(level).expect("0 and 1 are levels"));
        Ok(match compression {
            Compression::Gzip => Self::Gzip {
                deflate: level(1),
                store: level(0),
            },
            Compression::Zstd => Self::Zstd(zstd::bulk::Compressor::new(1)?),
            Compression::Uncompressed => Self::Copy,
        })
    }

    /// Room for the output of any block of `size` bytes.
    pub(super) fn bound(size: usize) -> usize {
        size + size / 64 + 1024
    }

    /// Writes whole gzip members or a zstd frame, and returns their length.
    pub(super) fn encode(&mut self, block: &[u8], output: &mut [u8]) -> io::Result<usize> {
        let (deflate, store) = match self {
            Self::Zstd(zstd) => return zstd.compress_to_buffer(block, output),
            Self::Copy => {
                output[..block.len()].copy_from_slice(block);
                return Ok(block.len());
            }
            Self::Gzip { deflate, store } => (deflate, store),
        };

        let textures: Vec<Texture> = block.chunks(PIECE).map(Texture::of).collect();
        let mut rest = block;
        let mut written = 0;
        for alike in textures.chunk_by(|a, b| a == b) {
            let run_length = rest.len().min(alike.len() * PIECE);
            let (run, after) = rest.split_at(run_length);
            let (compressor, member_size) = match alike[0] {
                Texture::Plain => (&mut *deflate, run.len()),
                Texture::Dense => (&mut *deflate, DENSE_MEMBER),
                Texture::Random => (&mut *store, run.len()),
            };
            for member in run.chunks(member_size) {
                written += compressor
                    .gzip_compress(member, &mut output[written..])
                    .map_err(io::Error::other)?;
            }
            rest = after;
        }
        Ok(written)
    }
}

/// Much of a GPU library is compressed already, and deflate is slowest there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Texture {
    /// Such as code or text.
    Plain,
    /// Such as LZ4's output or a model's weights: some bytes are commoner than others, but little
    /// repeats.
    Dense,
    /// Not worth compressing.
    Random,
}

impl Texture {
    /// Goes by how often two sampled bytes are equal, which in noise is once in 256 draws. It
    /// counts in integers, so that every machine decides alike.
    fn of(piece: &[u8]) -> Self {
        const SAMPLE_EVERY: usize = 2048;
        const SAMPLE_LENGTH: usize = 64;

        let mut counts = [0_u32; 256];
        for stretch in piece.chunks(SAMPLE_EVERY) {
            for byte in stretch.iter().take(SAMPLE_LENGTH) {
                counts[usize::from(*byte)] += 1;
            }
        }

        let pairs = |count: u32| u64::from(count) * u64::from(count.saturating_sub(1));
        let equal_pairs: u64 = counts.into_iter().map(pairs).sum();
        let all_pairs = pairs(counts.iter().sum());
        let rarer_than_one_in = |draws: u64| equal_pairs * draws < all_pairs;
        if rarer_than_one_in(128) {
            Self::Random
        } else if rarer_than_one_in(32) {
            Self::Dense
        } else {
            Self::Plain
        }
    }
}
