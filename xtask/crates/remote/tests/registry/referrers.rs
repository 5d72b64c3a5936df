use std::collections::BTreeSet;

use dunnage_oci::{Evidence, Index, Source, canonical_json};
use dunnage_store::Digest;

use crate::model::{first, scripted, well_behaved};
use crate::server::{Reply, Server};
use crate::{NOTE, Workbench, assert_says, repository};

fn notes(server: &Server, subject: Digest) -> Vec<String> {
    let repository = repository(&server.host, "app");
    let text = |note: &Evidence| dunnage_testkit::images::text_of(note, &*repository);
    let mut notes: Vec<_> = Evidence::find(&*repository, subject, NOTE)
        .unwrap()
        .iter()
        .map(text)
        .collect();
    notes.sort();
    notes
}

#[test]
fn what_is_attached_is_listed_once_with_the_api_and_without() {
    for has_api in [true, false] {
        let server = scripted(move |request, model| {
            model.has_referrers_api = has_api;
            model.answer(request)
        });
        let bench = Workbench::new();
        let image = bench.image(&[1]).image;
        for text in ["one", "two", "one"] {
            bench
                .attach(
                    &bench.note(image.manifest(), text),
                    &*repository(&server.host, "app"),
                )
                .unwrap();
        }
        assert_eq!(notes(&server, image.digest()), ["one", "two"]);
        assert_eq!(
            server.count("PUT", "/manifests/sha256-"),
            if has_api { 0 } else { 2 }
        );
    }
}

#[test]
fn a_copy_lists_all_its_evidence_in_one_write() {
    let server = well_behaved();
    let bench = Workbench::new();
    let opened = bench.image(&[1]);
    for text in ["one", "two", "three"] {
        bench.note(opened.image.manifest(), text);
    }
    opened
        .copy_to(&*repository(&server.host, "app"), Some("tag"))
        .unwrap();
    assert_eq!(
        notes(&server, opened.image.digest()),
        ["one", "three", "two"]
    );
    assert_eq!(server.count("PUT", "/manifests/sha256-"), 1);
}

#[test]
fn threads_that_attach_together_lose_nothing() {
    let server = well_behaved();
    let bench = Workbench::new();
    let image = bench.image(&[1]).image;
    let repository = repository(&server.host, "app");
    let attach = |text| {
        bench
            .attach(&bench.note(image.manifest(), text), &*repository)
            .unwrap()
    };
    std::thread::scope(|scope| {
        for text in ["a", "b", "c", "d"] {
            scope.spawn(move || attach(text));
        }
    });
    assert_eq!(notes(&server, image.digest()), ["a", "b", "c", "d"]);
}

#[test]
fn a_list_that_another_writer_replaced_is_added_to_again() {
    let bench = Workbench::new();
    let image = bench.image(&[1]).image;
    let ours = bench.note(image.manifest(), "ours");
    let theirs = bench.note(image.manifest(), "theirs");
    let their_list = canonical_json(&Index::new(vec![theirs.descriptor()]));
    let mut is_first = first(1);
    let server = scripted(move |request, model| {
        let mut request = request.clone();
        if request.is("PUT", "/manifests/sha256-") && is_first() {
            request.body = their_list.clone();
        }
        model.answer(&request)
    });
    let repository = repository(&server.host, "app");
    bench.attach(&ours, &*repository).unwrap();
    let listed: BTreeSet<_> = repository
        .referrers(image.digest())
        .unwrap()
        .iter()
        .map(|entry| entry.digest)
        .collect();
    assert_eq!(listed, [ours.digest(), theirs.digest()].into());
}

#[test]
fn evidence_that_was_stored_but_not_listed_is_listed_by_the_next_run() {
    let mut is_first = first(1);
    let server = scripted(move |request, model| {
        if request.is("PUT", "/manifests/sha256-") && is_first() {
            return Reply::new(507);
        }
        model.answer(request)
    });
    let bench = Workbench::new();
    let image = bench.image(&[1]).image;
    let attach = || {
        bench.attach(
            &bench.note(image.manifest(), "one"),
            &*repository(&server.host, "app"),
        )
    };
    assert_says(attach(), &["507"]);
    attach().unwrap();
    assert_eq!(notes(&server, image.digest()), ["one"]);
}

#[test]
fn every_page_of_referrers_is_read_and_a_failing_api_is_not_an_empty_list() {
    let bench = Workbench::new();
    let image = bench.image(&[1]).image;
    let entries = ["a", "b", "c"].map(|text| bench.note(image.manifest(), text).descriptor());
    let served = entries.clone();
    let server = Server::start(move |request| {
        let page: usize = request
            .query("page")
            .pop()
            .map_or(0, |page| page.parse().unwrap());
        let reply = Reply::new(200).body(canonical_json(&Index::new(vec![served[page].clone()])));
        if page < 2 {
            reply.header("link", format!(r#"<?page={}>; rel="next""#, page + 1))
        } else {
            reply
        }
    });
    assert_eq!(
        repository(&server.host, "app")
            .referrers(image.digest())
            .unwrap(),
        entries
    );
    let failing = Server::start(|request| {
        Reply::new(if request.is("GET", "/referrers/") {
            500
        } else {
            404
        })
    });
    assert_says(
        repository(&failing.host, "app").referrers(image.digest()),
        &["Environment", "500"],
    );
}
