use std::time::{Duration, Instant, SystemTime};

use dunnage_remote::http::download_with;
use dunnage_store::{Content, Result};

use crate::model::first;
use crate::server::{Reply, Request, Server};
use crate::{IMPATIENT, MIB, QUICK, assert_says, noise, read_all};

fn get(server: &Server, expected: Option<&[u8]>) -> Result<Vec<u8>> {
    read_all(download_with(
        QUICK,
        &format!("http://{}/file", server.host),
        expected.map(Content::of),
        "file",
    ))
}

#[test]
fn a_download_survives_more_cuts_than_it_has_tries_and_fetches_no_byte_twice() {
    let server = Server::start(|request| Reply::file(request, &noise(MIB)).cut_after(100_000));
    assert!(get(&server, Some(&noise(MIB))).unwrap() == noise(MIB));
    let ranges: Vec<_> = server
        .take()
        .iter()
        .filter_map(|request| Some(request.header("range")?.to_owned()))
        .collect();
    assert_eq!(
        ranges,
        (1..=10)
            .map(|cut| format!("bytes={}-", cut * 100_000))
            .collect::<Vec<_>>()
    );
}

#[test]
fn a_server_that_ignores_ranges_is_read_again_from_the_start() {
    let mut is_first = first(1);
    let server = Server::start(move |_| {
        Reply::new(200)
            .body(noise(if is_first() { 0 } else { MIB }))
            .without_length()
    });
    assert!(get(&server, Some(&noise(MIB))).unwrap() == noise(MIB));
    let mut is_first = first(1);
    let server = Server::start(move |_| {
        Reply::new(200)
            .body(noise(MIB))
            .cut_after(if is_first() { 999 } else { MIB })
    });
    assert!(get(&server, Some(&noise(MIB))).unwrap() == noise(MIB));
}

#[test]
fn cuts_without_progress_end_in_an_error() {
    let server = Server::start(|_| Reply::new(200).body(noise(MIB)).cut_after(999));
    assert_says(
        get(&server, Some(&noise(MIB))),
        &["Environment", "/file", "tried 6 times"],
    );
}

#[test]
fn an_unpinned_file_is_never_pieced_together_from_two_editions() {
    let cut = |request: &Request| Reply::file(request, &noise(900)).cut_after(500);
    let steady = Server::start(move |request| cut(request).header("etag", "one"));
    assert_eq!(get(&steady, None).unwrap(), noise(900));

    let mut edition = 0;
    let changing = Server::start(move |request| {
        edition += 1;
        cut(request).header("etag", edition)
    });
    assert_says(get(&changing, None), &["may have changed"]);

    assert_eq!(
        get(
            &Server::start(|_| Reply::new(200).body("abc").without_length()),
            None
        )
        .unwrap(),
        b"abc"
    );
}

#[test]
fn other_bytes_than_were_pinned_are_refused() {
    let server = Server::start(|_| Reply::new(200).body("wrong"));
    assert_says(
        get(&server, Some(b"right")),
        &["Damaged", "digest mismatch", "/file"],
    );
    assert_says(get(&server, Some(b"longer")), &["Damaged", "has 5 bytes"]);
}

#[test]
fn silence_before_or_within_the_body_is_waited_out_twice_and_no_more() {
    let get = |server: &Server| {
        read_all(download_with(
            IMPATIENT,
            &format!("http://{}/", server.host),
            Some(Content::of(b"abcdef")),
            "file",
        ))
    };
    let mute = Server::start(|_| Reply::silence());
    assert_says(
        get(&mute),
        &["Environment", "did not answer", "tried 2 times"],
    );
    assert_eq!(
        get(&Server::start(
            |request| Reply::file(request, b"abcdef").stall_after(3)
        ))
        .unwrap(),
        b"abcdef"
    );
}

#[test]
fn a_busy_server_is_waited_for_unless_it_asks_too_much() {
    let mut is_busy = first(1);
    let started = Instant::now();
    let server = Server::start(move |_| {
        if is_busy() {
            Reply::new(503).header("retry-after", 1)
        } else {
            Reply::new(200)
        }
    });
    get(&server, Some(b"")).unwrap();
    assert!(started.elapsed() >= Duration::from_secs(1));
    let tomorrow = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(86_400));
    let server = Server::start(move |_| Reply::new(429).header("retry-after", &tomorrow));
    assert_says(get(&server, None), &["429", "try again in 86"]);
    assert_eq!(server.take().len(), 1);
}

#[test]
fn the_secrets_of_a_url_reach_its_server_and_nothing_else() {
    let store = Server::start(|_| Reply::new(404).body("<p>no file for hunter2</p>"));
    let target = format!("http://{}/t/hunter2/file?signature=hunter2", store.host);
    let mirror = Server::start(move |_| Reply::new(302).header("location", &target));
    let url = format!("http://ann:hunter2%40@{}/file", mirror.host);
    let said = assert_says(
        download_with(QUICK, &url, None, "file"),
        &["404", "/t/***/file"],
    );
    assert!(!said.contains("hunter2"), "{said}");
    assert_eq!(
        mirror.take()[0].header("authorization"),
        Some("Basic YW5uOmh1bnRlcjJA")
    );
    assert_eq!(store.take()[0].header("authorization"), None);
    for bad in ["http://ann:hunter2@", "ftp://ann:hunter2@example.com/file"] {
        assert!(
            !assert_says(download_with(QUICK, bad, None, "file"), &["Input", "URL"])
                .contains("hunter2")
        );
    }
}

#[test]
fn neither_a_label_cut_from_a_url_nor_a_server_s_reason_shows_its_secrets() {
    let quoting = Server::start(|request| {
        let query = request.url.query().unwrap_or_default();
        let key = request.query("key").concat();
        let reason = format!("bad request {query}, with the key {key}");
        Reply::new(403).body(format!(r#"{{"errors": [{{"message": "{reason}"}}]}}"#))
    });
    let hanging_up = Server::start(|_| Reply::hang_up());

    for url in [
        format!("http://{}/file?key=hunter2%21", quoting.host),
        format!("http://{}/file?key=a/hunter2", hanging_up.host),
        format!("http://ann:hunter2@{}", quoting.host),
        format!("ann:hunter2@{}", quoting.host),
        format!("{}/file?key=hunter2", quoting.host),
    ] {
        for label in [&url, url.rsplit('/').next().unwrap()] {
            let said = assert_says(download_with(QUICK, &url, None, label), &[]);
            assert!(!said.contains("hunter2"), "{said}");
        }
    }
}

#[test]
fn a_loop_of_redirects_ends() {
    assert_says(
        get(
            &Server::start(|_| Reply::new(302).header("location", "/file")),
            None,
        ),
        &["redirects more than"],
    );
}
