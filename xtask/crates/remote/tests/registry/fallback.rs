//! Evidence that a verdict rests on, where writers race for the shared index.

use std::collections::BTreeSet;
use std::sync::Barrier;

use dunnage_oci::{Descriptor, Index, Manifest, Source, canonical_json, media};
use dunnage_store::Digest;
use dunnage_testkit::registry::Registry;

use crate::model::{blob_unknown, first, scripted, well_behaved};
use crate::server::{Reply, Request, Server};
use crate::{Workbench, assert_says, repository};

struct Subject {
    bench: Workbench,
    manifest: Manifest,
}

impl Subject {
    fn new() -> Self {
        let bench = Workbench::new();
        let manifest = bench.image(&[1]).image.manifest().clone();
        Self { bench, manifest }
    }

    fn gate(&self, text: &str) -> Manifest {
        self.bench
            .evidence(&self.manifest, media::GATE, text.as_bytes())
    }

    /// As a process of its own would.
    fn attach(&self, evidence: &Manifest, host: &str) -> Digest {
        self.bench
            .attach(evidence, &*repository(host, "app"))
            .unwrap();
        evidence.digest()
    }

    fn referrers(&self, host: &str) -> BTreeSet<Digest> {
        digests(
            &repository(host, "app")
                .referrers(self.manifest.digest())
                .unwrap(),
        )
    }

    fn shared_index(&self, host: &str) -> BTreeSet<Digest> {
        let tag = format!("sha256-{}", self.manifest.digest().hex());
        let bytes = repository(host, "app").tagged(&tag).unwrap().unwrap();
        digests(&Index::parse(&bytes).unwrap().manifests)
    }
}

fn digests(entries: &[Descriptor]) -> BTreeSet<Digest> {
    let digests: BTreeSet<_> = entries.iter().map(|entry| entry.digest).collect();
    assert_eq!(digests.len(), entries.len(), "an entry is listed twice");
    digests
}

fn is_shared_index(request: &Request, method: &str) -> bool {
    request.is(method, "/manifests/sha256-") && !request.url.path().contains('.')
}

/// A registry in which another writer empties the shared index after every rewrite.
fn losing_every_entry() -> Server {
    scripted(move |request, model| {
        let mut request = request.clone();
        if is_shared_index(&request, "PUT") {
            request.body = canonical_json(&Index::new(Vec::new()));
        }
        model.answer(&request)
    })
}

#[test]
fn a_gate_that_a_slower_writer_overwrites_is_still_found_and_the_next_writer_mends_the_index() {
    let subject = Subject::new();
    // Each writer reads the index twice. The second began before the first wrote, so it sees none.
    let mut reads = 0;
    let server = scripted(move |request, model| {
        if is_shared_index(request, "GET") {
            reads += 1;
            if reads == 3 {
                return Reply::new(404);
            }
        }
        if request.is("GET", "/tags/list") && reads == 3 {
            return Reply::new(404);
        }
        model.answer(request)
    });
    let failed = subject.attach(&subject.gate("failed"), &server.host);
    let passed = subject.attach(&subject.gate("passed"), &server.host);
    assert_eq!(subject.shared_index(&server.host), [passed].into());

    server.take();
    assert_eq!(subject.referrers(&server.host), [failed, passed].into());
    assert_eq!(
        server.count("GET", "/manifests/"),
        2,
        "the index, and the lost gate"
    );

    let note = subject.attach(
        &subject.bench.note(&subject.manifest, "later"),
        &server.host,
    );
    assert_eq!(
        subject.shared_index(&server.host),
        [failed, passed, note].into()
    );
}

#[test]
fn an_index_that_keeps_nothing_fails_only_evidence_without_a_tag_of_its_own() {
    let subject = Subject::new();
    let server = losing_every_entry();
    let repository = repository(&server.host, "app");
    assert_eq!(repository.referrers(subject.manifest.digest()).unwrap(), []);

    let mut attached = BTreeSet::new();
    for artifact_type in media::OF_A_VERDICT {
        let evidence = subject
            .bench
            .evidence(&subject.manifest, artifact_type, b"body");
        subject.bench.attach(&evidence, &*repository).unwrap();
        attached.insert(evidence.digest());
    }
    assert_eq!(
        digests(&repository.referrers(subject.manifest.digest()).unwrap()),
        attached
    );
    assert_eq!(server.count("GET", "/tags/list"), 1);
    assert_eq!(subject.referrers(&server.host), attached);

    let note = subject.bench.note(&subject.manifest, "note");
    assert_says(
        subject.bench.attach(&note, &*repository),
        &["does not keep"],
    );
}

#[test]
fn a_gate_is_sent_once_and_never_again() {
    let subject = Subject::new();
    let server = well_behaved();
    let gate = subject.gate("passed");
    subject.attach(&gate, &server.host);
    assert_eq!(
        server.count("PUT", "/manifests/"),
        2,
        "its own tag, and the index"
    );
    assert_eq!(server.count("HEAD", "/manifests/"), 0);

    server.take();
    subject.attach(&gate, &server.host);
    assert_eq!(server.count("PUT", ""), 0);
}

#[test]
fn a_registry_with_the_api_gets_no_tags_and_is_asked_for_none() {
    let subject = Subject::new();
    let server = scripted(|request, model| {
        model.has_referrers_api = true;
        model.answer(request)
    });
    let gate = subject.attach(&subject.gate("passed"), &server.host);
    assert_eq!(subject.referrers(&server.host), [gate].into());
    assert_eq!(server.count("PUT", "/manifests/sha256-"), 0);
    assert_eq!(server.count("GET", "/tags/"), 0);
}

#[test]
fn a_tag_list_that_fails_is_an_error_unless_the_registry_has_none() {
    let subject = Subject::new();
    for status in [404, 405, 501, 200, 400, 401, 403, 500] {
        let server = scripted(move |request, model| {
            if request.is("GET", "/tags/list") {
                return Reply::new(status);
            }
            model.answer(request)
        });
        let gate = subject.attach(&subject.gate("failed"), &server.host);
        let listed = repository(&server.host, "app").referrers(subject.manifest.digest());
        if [404, 405, 501].contains(&status) {
            assert_eq!(digests(&listed.unwrap()), [gate].into());
        } else {
            assert_says(listed, &["Environment", "cannot list the tags"]);
        }
    }
}

#[test]
fn a_gate_is_sent_again_if_the_registry_loses_sight_of_its_blob() {
    let subject = Subject::new();
    let mut is_first = first(1);
    let server = scripted(move |request, model| {
        if request.is("PUT", "/manifests/") && is_first() {
            return blob_unknown();
        }
        model.answer(request)
    });
    let gate = subject.attach(&subject.gate("failed"), &server.host);
    assert_eq!(subject.referrers(&server.host), [gate].into());
}

#[test]
fn writers_that_attach_at_once_to_distribution_lose_no_gate() {
    const WRITERS: usize = 6;
    let Some(registry) = Registry::distribution() else {
        return;
    };
    let subject = Subject::new();
    let start = Barrier::new(WRITERS);
    let mut attached = BTreeSet::new();

    for round in 0..5 {
        let gates: Vec<_> = (0..WRITERS)
            .map(|writer| subject.gate(&format!("{round} {writer}")))
            .collect();
        std::thread::scope(|scope| {
            for gate in &gates {
                scope.spawn(|| {
                    start.wait();
                    subject.attach(gate, &registry.host);
                });
            }
        });
        attached.extend(gates.iter().map(Manifest::digest));
        assert_eq!(subject.referrers(&registry.host), attached);
    }
}
