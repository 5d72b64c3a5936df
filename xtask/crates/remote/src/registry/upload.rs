//! Getting a blob into a repository: by a mount, else in one request, else in chunks.

use std::io::Read;

use bytes::Bytes;
use dunnage_oci::BlobReader;
use dunnage_store::{Content, Context, Result, failed};
use reqwest::header::{CONTENT_RANGE, CONTENT_TYPE, RANGE};
use reqwest::{Method, Url};

use super::Repository;
use super::session::Access;
use crate::http::{Attempt, AttemptError, Body, Request, Response, Tries};

/// A single request suits nearly every registry, and no chunk size does. So chunks are used only
/// after that request has broken, and they shrink with each further break.
const CHUNK_SIZES: [u64; 3] = [16 << 20, 4 << 20, 1 << 20];
/// Chunks are held in memory.
const LARGEST_CHUNK: u64 = 128 << 20;
const BINARY: &str = "application/octet-stream";

type Open<'a> = &'a (dyn Fn() -> Result<BlobReader> + Sync);

/// An upload that the registry has begun.
struct Upload {
    location: Url,
    least_chunk: u64,
}

impl Upload {
    fn begun(response: &Response) -> Result<Self> {
        let least_chunk = response
            .header("oci-chunk-min-length")
            .and_then(|length| length.parse().ok())
            .unwrap_or(0);
        Ok(Self {
            location: response.location()?,
            least_chunk: LARGEST_CHUNK.min(least_chunk),
        })
    }
}

impl Repository {
    /// `holder` is another repository of this registry from which the blob may be mounted.
    pub(super) fn upload(&self, blob: Content, holder: Option<String>, open: Open) -> Result<()> {
        let mut begun = None;
        // Whatever keeps a mount from working, the blob can still be sent.
        if let Some(holder) = holder
            && let Ok(response) = self.mount(blob, holder)
        {
            match response.status() {
                201 => return Ok(()),
                202 => begun = Upload::begun(&response).ok(),
                _ => {}
            }
        }

        let mut breaks = 0;
        self.session.patience().retry(|| {
            // Only the answer may have been lost.
            if breaks > 0 && self.has_blob(blob)? {
                return Ok(());
            }
            let upload = match begun.take() {
                Some(upload) => upload,
                None => self.begin()?,
            };

            let sent = if breaks == 0 {
                self.finish(upload.location, blob, Body::Stream(blob.size, open))
            } else {
                let chunk_size = CHUNK_SIZES[breaks.min(CHUNK_SIZES.len()) - 1];
                self.send_chunks(upload, blob, open, chunk_size)
            };
            if let Err(AttemptError::Broken(_) | AttemptError::TimedOut(_)) = sent {
                breaks += 1;
            }
            sent
        })
    }

    fn begin_request(&self) -> Result<Request<'static>> {
        let request = self.session.request(Method::POST, "blobs/uploads/")?;
        Ok(request.body(Body::Bytes(Bytes::new())))
    }

    fn mount(&self, blob: Content, holder: String) -> Result<Response> {
        let mut request = self.begin_request()?;
        request
            .url
            .query_pairs_mut()
            .append_pair("mount", &blob.digest.to_string())
            .append_pair("from", &holder);
        self.session.send(&request, &Access::MountFrom(holder))
    }

    fn begin(&self) -> Attempt<Upload> {
        let response = self
            .session
            .attempt(&self.begin_request()?, &Access::Push)?;
        Ok(Upload::begun(&response.successful()?)?)
    }

    fn finish(&self, mut location: Url, blob: Content, body: Body) -> Attempt<()> {
        location
            .query_pairs_mut()
            .append_pair("digest", &blob.digest.to_string());
        let wait = self.session.patience().for_size(blob.size);
        let request = Request::new(Method::PUT, location)
            .header(CONTENT_TYPE, BINARY)?
            .body(body)
            .waiting(wait);
        self.send_part(&request)?;
        Ok(())
    }

    fn send_part(&self, request: &Request) -> Attempt<Response> {
        let response = self
            .session
            .attempt_allowing_refusal(request, &Access::Push)?;
        match response.status() {
            // The token did not outlast the request.
            401 => Err(AttemptError::Broken(self.session.refusal(response))),
            // The upload was forgotten, or the body is too large.
            404 | 413 | 416 => Err(AttemptError::Broken(response.into_error())),
            403 => Err(self.session.refusal(response).into()),
            _ => Ok(response.successful()?),
        }
    }

    fn send_chunks(&self, upload: Upload, blob: Content, open: Open, size: u64) -> Attempt<()> {
        let chunk_size = size.max(upload.least_chunk);
        let mut location = upload.location;
        let mut reader = open()?;
        let mut start = 0;
        while start < blob.size {
            let mut chunk = vec![0; chunk_size.min(blob.size - start) as usize];
            reader
                .read_exact(&mut chunk)
                .or_failed("cannot read what is to be sent")?;
            let end = start + chunk.len() as u64;
            location = self.send_chunk(location, start, chunk.into())?;
            start = end;
        }
        self.finish(location, blob, Body::Bytes(Bytes::new()))
    }

    /// Gives where the next chunk goes. After a failure it asks what arrived, and sends the rest.
    fn send_chunk(&self, mut location: Url, start: u64, chunk: Bytes) -> Attempt<Url> {
        let end = start + chunk.len() as u64;
        let mut from = start;
        let mut tries = Tries::default();

        while from < end {
            let rest = chunk.slice((from - start) as usize..);
            match self.patch(&location, from, rest) {
                Ok(response) => return Ok(response.location().unwrap_or(location)),
                // If the first chunk breaks, its size may be to blame.
                Err(broken @ AttemptError::Broken(_)) if start == 0 => return Err(broken),
                Err(failure) => tries.pause_or_give_up(failure, &self.session.patience())?,
            }

            (location, from) = match self.progress(&location) {
                Ok((next, arrived)) if (start..=end).contains(&arrived) => (next, arrived),
                _ => {
                    let error = failed!("{} lost a part of an upload", self.session.name);
                    return Err(AttemptError::Broken(error));
                }
            };
        }
        Ok(location)
    }

    fn patch(&self, location: &Url, from: u64, bytes: Bytes) -> Attempt<Response> {
        let size = bytes.len() as u64;
        let request = Request::new(Method::PATCH, location.clone())
            .header(CONTENT_TYPE, BINARY)?
            .header(CONTENT_RANGE, &format!("{from}-{}", from + size - 1))?
            .body(Body::Bytes(bytes))
            .waiting(self.session.patience().for_size(size));
        self.send_part(&request)
    }

    /// Where an upload goes on, and how many bytes it has.
    fn progress(&self, location: &Url) -> Result<(Url, u64)> {
        let request = Request::new(Method::GET, location.clone());
        let response = self.session.send(&request, &Access::Push)?.successful()?;

        let last_byte = response
            .header(RANGE)
            .and_then(|range| range.rsplit('-').next()?.parse::<u64>().ok());
        let arrived = match last_byte {
            // `0-0` stands for nothing at all.
            None | Some(0) => 0,
            Some(last) => last.saturating_add(1),
        };
        Ok((response.location().unwrap_or(request.url), arrived))
    }
}
