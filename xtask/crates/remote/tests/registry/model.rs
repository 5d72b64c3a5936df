//! A strict registry in memory, for scripts to depart from.

use std::collections::BTreeMap;

use dunnage_oci::{Index, Manifest, canonical_json};
use dunnage_store::Digest;

use crate::server::{Reply, Request, Server};

#[derive(Default)]
pub struct Model {
    pub has_referrers_api: bool,
    /// By repository, and tag or digest.
    pub manifests: BTreeMap<(String, String), Vec<u8>>,
    blobs: BTreeMap<(String, String), Vec<u8>>,
    uploads: Vec<Vec<u8>>,
}

/// A registry whose script answers a request itself, or has the model do so.
pub fn scripted(mut script: impl FnMut(&Request, &mut Model) -> Reply + Send + 'static) -> Server {
    let mut model = Model::default();
    Server::start(move |request| script(request, &mut model))
}

pub fn well_behaved() -> Server {
    scripted(|request, model| model.answer(request))
}

/// True the first `times` that it is called.
pub fn first(mut times: usize) -> impl FnMut() -> bool {
    move || {
        let is_among_the_first = times > 0;
        times = times.saturating_sub(1);
        is_among_the_first
    }
}

pub fn blob_unknown() -> Reply {
    Reply::new(400).body(r#"{"errors": [{"code": "MANIFEST_BLOB_UNKNOWN"}]}"#)
}

impl Model {
    pub fn answer(&mut self, request: &Request) -> Reply {
        let routes = [
            "/blobs/uploads/",
            "/blobs/",
            "/manifests/",
            "/referrers/",
            "/tags/",
        ];
        let path = request.url.path().strip_prefix("/v2/").unwrap();
        let Some(route) = routes.into_iter().find(|route| path.contains(route)) else {
            return Reply::new(200);
        };
        let (name, item) = path.split_once(route).unwrap();
        let key = (name.to_owned(), item.to_owned());

        match (request.method.as_str(), route) {
            ("POST", "/blobs/uploads/") => self.begin(name, request),
            (_, "/blobs/uploads/") => self.upload(name, item.parse().unwrap(), request),
            (_, "/blobs/") => match self.blobs.get(&key) {
                Some(blob) => Reply::file(request, blob),
                None => Reply::new(404),
            },
            ("PUT", "/manifests/") => self.put_manifest(key, &request.body),
            (_, "/manifests/") => match self.manifests.get(&key) {
                Some(bytes) => Reply::new(200)
                    .header("docker-content-digest", Digest::of(bytes))
                    .body(&bytes[..]),
                None => Reply::new(404),
            },
            (_, "/tags/") => self.tag_page(name, request),
            _ if self.has_referrers_api => {
                Reply::new(200).body(canonical_json(&self.referrers(item)))
            }
            _ => Reply::new(404),
        }
    }

    /// One tag a page, so that a client must follow the links.
    fn tag_page(&self, name: &str, request: &Request) -> Reply {
        let last = request.query("last").pop().unwrap_or_default();
        let mut tags = self
            .manifests
            .keys()
            .filter(|(repository, item)| repository == name && !item.contains(':') && *item > last)
            .map(|(_, tag)| tag);
        let Some(tag) = tags.next() else {
            return Reply::new(200).body(r#"{"tags": null}"#);
        };

        let page = Reply::new(200).body(format!(r#"{{"tags": ["{tag}"]}}"#));
        match tags.next() {
            Some(_) => page.header("link", format!(r#"<?last={tag}>; rel="next""#)),
            None => page,
        }
    }

    fn begin(&mut self, name: &str, request: &Request) -> Reply {
        if let Some(from) = request.query("from").pop()
            && let Some(digest) = request.query("mount").pop()
            && let Some(blob) = self.blobs.get(&(from, digest.clone()))
        {
            self.blobs.insert((name.into(), digest), blob.clone());
            return Reply::new(201);
        }
        self.uploads.push(Vec::new());
        self.progress(202, name, self.uploads.len() - 1)
    }

    fn upload(&mut self, name: &str, number: usize, request: &Request) -> Reply {
        if request.method == "GET" {
            return self.progress(204, name, number);
        }
        let arrived = &mut self.uploads[number];
        let is_next = |range: &str| range.starts_with(&format!("{}-", arrived.len()));
        let has_latest_state = request.query("state") == [format!("a+{}", arrived.len())];
        if !has_latest_state || !request.header("content-range").is_none_or(is_next) {
            return Reply::new(416);
        }
        arrived.extend_from_slice(&request.body);
        match request.query("digest").pop() {
            None => self.progress(202, name, number),
            Some(digest) if digest == Digest::of(&arrived).to_string() => {
                self.blobs
                    .insert((name.into(), digest), std::mem::take(arrived));
                Reply::new(201)
            }
            Some(_) => Reply::new(400).body(r#"{"errors": [{"code": "DIGEST_INVALID"}]}"#),
        }
    }

    fn progress(&self, status: u16, name: &str, number: usize) -> Reply {
        let arrived = self.uploads[number].len();
        let location = format!("/v2/{name}/blobs/uploads/{number}?state=a%2B{arrived}");
        Reply::new(status)
            .header("location", location)
            .header("range", format!("0-{}", arrived.saturating_sub(1)))
    }

    fn put_manifest(&mut self, (name, tag): (String, String), bytes: &[u8]) -> Reply {
        // An index is stored unchecked.
        let manifest = Manifest::parse(bytes).ok();
        for blob in manifest.iter().flat_map(Manifest::blobs) {
            if !self
                .blobs
                .contains_key(&(name.clone(), blob.digest.to_string()))
            {
                return blob_unknown();
            }
        }
        for item in [tag, Digest::of(bytes).to_string()] {
            self.manifests.insert((name.clone(), item), bytes.into());
        }

        match manifest
            .as_ref()
            .and_then(|manifest| manifest.subject.as_ref())
        {
            Some(subject) if self.has_referrers_api => {
                Reply::new(201).header("oci-subject", subject.digest)
            }
            _ => Reply::new(201),
        }
    }

    pub fn referrers(&self, subject: &str) -> Index {
        let is_about = |manifest: &Manifest| {
            manifest
                .subject
                .as_ref()
                .is_some_and(|of| of.digest.to_string() == subject)
        };
        let manifests = self
            .manifests
            .values()
            .filter_map(|bytes| Manifest::parse(bytes).ok());
        Index::new(
            manifests
                .filter(is_about)
                .map(|manifest| manifest.descriptor())
                .collect(),
        )
    }
}
