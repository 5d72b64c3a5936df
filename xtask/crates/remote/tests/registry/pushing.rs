use std::time::{Duration, Instant};

use dunnage_oci::{Sink, Source};
use dunnage_remote::registry::Registries;

use crate::model::{Model, first, scripted, well_behaved};
use crate::server::{Reply, Request, Server};
use crate::{
    MIB, Workbench, assert_says, impatient_repository, noise, open_v1, push_v1, read_all,
    repository, settings,
};

/// Pushes a blob of that size, and reads it back.
fn push(server: &Server, size: usize) {
    let bench = Workbench::new();
    let repository = repository(&server.host, "app");
    let blob = bench.blob(&noise(size));
    repository.put_blob(blob, &bench.local).unwrap();
    assert!(read_all(repository.blob(blob)).unwrap() == noise(size));
}

fn sizes(requests: &[Request], method: &str) -> Vec<usize> {
    requests
        .iter()
        .filter(|request| request.is(method, "/uploads/"))
        .map(|request| request.body.len())
        .collect()
}

#[test]
fn a_push_takes_few_requests_ends_with_the_tag_and_is_never_repeated() {
    let server = well_behaved();
    let bench = Workbench::new();
    let image = bench.image(&[10, 20]);
    push_v1(&image, &server.host, "app").unwrap();
    let requests = server.take();
    assert_eq!(
        requests.len(),
        1 + 3 * 3 + 3,
        "a greeting, three for each blob, three for manifest and tag"
    );
    assert!(requests.last().unwrap().is("PUT", "/manifests/v1"));

    bench.note(image.image.manifest(), "tested");
    push_v1(&image, &server.host, "app").unwrap();
    server.take();
    push_v1(&image, &server.host, "app").unwrap();
    assert!(
        server
            .take()
            .iter()
            .all(|request| ["GET", "HEAD"].contains(&request.method.as_str()))
    );
}

#[test]
fn an_empty_blob_is_a_blob() {
    push(&well_behaved(), 0);
}

#[test]
fn a_failed_push_leaves_the_tag_alone_and_the_next_sends_only_what_is_missing() {
    let mut is_out_of_space = first(1);
    let server = scripted(move |request, model| {
        if request.body.len() > MIB && is_out_of_space() {
            return Reply::new(507);
        }
        model.answer(request)
    });
    let bench = Workbench::new();
    let old = bench.image(&[10]);
    let new = bench.image(&[20, 30, 2 * MIB]);
    push_v1(&old, &server.host, "app").unwrap();
    server.take();
    assert_says(push_v1(&new, &server.host, "app"), &["Environment", "507"]);
    let tagged = || {
        repository(&server.host, "app")
            .tagged("v1")
            .unwrap()
            .unwrap()
    };
    assert_eq!(tagged(), old.image.manifest().bytes());
    push_v1(&new, &server.host, "app").unwrap();
    assert_eq!(tagged(), new.image.manifest().bytes());
    assert_eq!(
        server.count("PUT", "/uploads/"),
        4 + 1,
        "four blobs, and the large one again"
    );
}

#[test]
fn a_registry_that_caps_chunks_gets_one_request() {
    let server = scripted(|request, model| {
        if request.method == "PATCH" && request.body.len() > 4 * MIB {
            return Reply::new(416);
        }
        model.answer(request)
    });
    push(&server, 9 * MIB);
    assert_eq!(sizes(&server.take(), "PUT"), [9 * MIB]);
}

#[test]
fn a_cap_of_4_mib_on_every_body_is_met_with_chunks_even_if_it_hangs_up_to_say_so() {
    let mut model = Model::default();
    let early_answer = |request: &Request| (request.length() > 4 * MIB).then(|| Reply::new(413));
    let server = Server::with_early_answer(early_answer, move |request| model.answer(request));
    push(&server, 9 * MIB);
    assert_eq!(sizes(&server.take(), "PATCH"), [4 * MIB, 4 * MIB, MIB]);
}

#[test]
fn a_chunk_may_be_answered_with_201_and_is_no_smaller_than_the_registry_asks() {
    let server = scripted(|request, model| match request.method.as_str() {
        "POST" => model
            .answer(request)
            .header("oci-chunk-min-length", 5 * MIB),
        _ if request.body.len() > 6 * MIB => Reply::new(413),
        "PATCH" => model.answer(request).with_status(201),
        _ => model.answer(request),
    });
    push(&server, 11 * MIB);
    assert_eq!(
        sizes(&server.take(), "PATCH"),
        [11 * MIB, 5 * MIB, 5 * MIB, MIB]
    );
}

#[test]
fn a_cut_within_a_chunk_costs_only_what_did_not_arrive() {
    let mut is_first_cut = first(1);
    let server = scripted(move |request, model| {
        if request.is("PUT", "/uploads/") && !request.body.is_empty() {
            return Reply::hang_up();
        }
        let is_later_chunk = request
            .header("content-range")
            .is_some_and(|range| !range.starts_with("0-"));
        if is_later_chunk && is_first_cut() {
            let mut part = request.clone();
            part.body.truncate(1000);
            model.answer(&part);
            return Reply::hang_up();
        }
        model.answer(request)
    });
    push(&server, 17 * MIB);
    assert_eq!(sizes(&server.take(), "PATCH"), [16 * MIB, MIB, MIB - 1000]);
}

#[test]
fn a_blob_whose_receipt_was_lost_is_not_sent_again() {
    let server = scripted(|request, model| match model.answer(request) {
        _ if request.method == "PUT" => Reply::hang_up(),
        reply => reply,
    });
    push(&server, MIB);
    assert_eq!(server.count("POST", "/uploads/"), 1);
}

#[test]
fn a_registry_that_stops_reading_is_given_up_on() {
    let mut model = Model::default();
    let server = Server::with_early_answer(
        |request| (request.length() > 0).then(Reply::silence),
        move |request| model.answer(request),
    );
    let bench = Workbench::new();
    let pushed =
        impatient_repository(&server.host).put_blob(bench.blob(&noise(30 * MIB)), &bench.local);
    assert_says(pushed, &["Environment", "did not answer"]);
}

#[test]
fn too_many_requests_means_waiting_as_long_as_asked() {
    let mut is_limited = first(1);
    let started = Instant::now();
    let server = scripted(move |request, model| {
        if request.method == "PUT" && is_limited() {
            return Reply::new(429).header("retry-after", 1);
        }
        model.answer(request)
    });
    push(&server, 1000);
    assert!(started.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_blob_that_is_damaged_at_its_source_never_arrives() {
    let source = Server::start(|_| Reply::new(200).body(noise(MIB + 1).split_off(1)));
    let target = well_behaved();
    let blob = Workbench::new().blob(&noise(MIB));
    let copied = repository(&target.host, "app").put_blob(blob, &*repository(&source.host, "app"));
    assert_says(copied, &["Damaged", "digest mismatch"]);
    assert_eq!(target.count("POST", ""), 1);
    assert_eq!(target.count("PUT", ""), 0);
}

#[test]
fn a_blob_is_mounted_where_it_can_be_and_uploaded_where_the_mount_is_declined_or_refused() {
    for (answer, uploads) in [(201, 0), (202, 2), (401, 2), (403, 2), (404, 2), (500, 2)] {
        let server = scripted(move |request, model| match answer {
            _ if !request.is("POST", "mount=") => model.answer(request),
            201 => model.answer(request),
            202 => {
                let mut plain = request.clone();
                plain.url.set_query(None);
                model.answer(&plain)
            }
            _ => Reply::new(answer),
        });
        let bench = Workbench::new();
        push_v1(&bench.image(&[10]), &server.host, "staging").unwrap();
        let image = open_v1(repository(&server.host, "staging"));
        server.take();
        push_v1(&image, &server.host, "release").unwrap();
        assert_eq!(server.count("PUT", "/uploads/"), uploads, "{answer}");
        assert_eq!(server.count("GET", "/blobs/"), uploads, "{answer}");
    }
}

#[test]
fn a_second_repository_of_one_registry_mounts_what_the_first_was_sent() {
    let server = well_behaved();
    let bench = Workbench::new();
    let registries = Registries::with(settings());
    for name in ["one", "two"] {
        let repository = registries
            .repository(&format!("{}/{name}", server.host).parse().unwrap())
            .unwrap();
        bench
            .image(&[10])
            .copy_to(&*repository, Some("v1"))
            .unwrap();
    }
    assert_eq!(server.count("PUT", "/one/blobs/"), 2);
    assert_eq!(server.count("PUT", "/two/blobs/"), 0);
}
