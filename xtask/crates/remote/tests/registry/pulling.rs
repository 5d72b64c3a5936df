use dunnage_oci::{Reference, Sink, Source};
use dunnage_store::Digest;

use crate::model::{first, scripted, well_behaved};
use crate::server::{Reply, Server};
use crate::{MIB, Workbench, assert_says, impatient_repository, noise, read_all, repository};

#[test]
fn what_is_not_there_is_none_and_a_name_costs_no_request() {
    let server = well_behaved();
    let repository = repository(&server.host, "team/app:v1");
    assert_eq!(
        repository.origin(Digest::of("")),
        Some(Reference::Registry(
            format!("{}/team/app", server.host).parse().unwrap()
        ))
    );
    assert_says(repository.tagged("../../other/manifests/v1"), &["Input"]);
    assert_eq!(server.take().len(), 0);
    assert_eq!(repository.tagged("v1").unwrap(), None);
    assert_eq!(repository.manifest(Digest::of("")).unwrap(), None);
    assert_says(
        repository.blob(Workbench::new().blob(b"absent")),
        &["404", "/v2/team/app/blobs/sha256:"],
    );
}

#[test]
fn a_manifest_or_blob_with_another_digest_is_refused() {
    let server = Server::start(|_| {
        Reply::new(200)
            .header("docker-content-digest", Digest::of("right"))
            .body("wrong")
    });
    let repository = repository(&server.host, "app");
    assert_says(
        repository.manifest(Digest::of("right")),
        &["Damaged", "digest mismatch"],
    );
    assert_says(repository.tagged("v1"), &["Damaged", "digest mismatch"]);
    assert_says(
        read_all(repository.blob(Workbench::new().blob(b"right"))),
        &["Damaged", "digest mismatch", &server.host],
    );
}

#[test]
fn a_manifest_that_is_huge_or_obsolete_is_refused() {
    let huge = Server::start(|_| Reply::new(200).body(noise(17 * MIB)));
    assert_says(
        repository(&huge.host, "app").tagged("v1"),
        &["Input", "over the limit"],
    );
    let old = Server::start(|_| {
        Reply::new(200).header(
            "content-type",
            "application/vnd.docker.distribution.manifest.v1+prettyjws",
        )
    });
    assert_says(repository(&old.host, "app").tagged("v1"), &["schema 1"]);
}

#[test]
fn a_cut_in_a_manifest_or_a_blob_is_made_good() {
    let mut is_first_manifest = first(1);
    let server = scripted(move |request, model| match model.answer(request) {
        reply if request.is("GET", "/blobs/") => reply.cut_after(300_000),
        reply if request.is("GET", "/manifests/") && is_first_manifest() => reply.cut_after(10),
        reply => reply,
    });
    let bench = Workbench::new();
    let repository = repository(&server.host, "app");
    let image = bench.image(&[1]);
    let blob = bench.blob(&noise(MIB));
    image.copy_to(&*repository, Some("v1")).unwrap();
    repository.put_blob(blob, &bench.local).unwrap();
    assert_eq!(
        repository.tagged("v1").unwrap().unwrap(),
        image.image.manifest().bytes()
    );
    assert!(read_all(repository.blob(blob)).unwrap() == noise(MIB));
    assert_eq!(server.count("GET", "/blobs/"), 4);
}

#[test]
fn a_registry_that_never_answers_is_waited_for_once_however_many_transfers_want_it() {
    let server = Server::start(|_| Reply::silence());
    let bench = Workbench::new();
    let repository = impatient_repository(&server.host);
    assert_says(
        bench
            .image(&[1, 2, 3, 4, 5])
            .copy_to(&*repository, Some("v1")),
        &["Environment", "did not answer"],
    );
    assert_eq!(server.take().len(), 2);
}

#[test]
fn a_registry_s_reasons_are_shown_as_text() {
    let body = r#"{"errors": [{"code": "NAME_INVALID", "message": "no such \u001b[2Jproject"}]}"#;
    let server = Server::start(move |request| {
        let is_greeting = request.url.path() == "/v2/";
        Reply::new(if is_greeting { 200 } else { 400 }).body(body)
    });
    assert_says(
        repository(&server.host, "app").tagged("v1"),
        &[r"400 Bad Request: no such \u{1b}[2Jproject"],
    );
}
