use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use dunnage_oci::{Sink, Source};
use dunnage_remote::registry::{Repository, Settings};

use crate::model::{Model, first, scripted};
use crate::server::{Reply, Request, Server};
use crate::{MIB, Workbench, assert_says, noise, read_all, repository, repository_with, settings};

const LOGIN: &str = r#"{"username": "ann", "password": "hunter2"}"#;
const BASIC: &str = "Basic YW5uOmh1bnRlcjI=";

fn logged_in(bench: &Workbench, server: &Server, name: &str, entry: &str) -> Arc<Repository> {
    let file = bench.folder.path().join("config.json");
    fs::write(
        &file,
        format!(r#"{{"auths": {{"{}": {entry}}}}}"#, server.host),
    )
    .unwrap();
    repository_with(
        Settings {
            credential_files: vec![file],
            ..settings()
        },
        &server.host,
        name,
    )
}

/// A registry with its own token service. Anyone may pull `public`. Tokens lapse whenever `lapses` says so.
fn with_tokens(mut lapses: impl FnMut(&Request) -> bool + Send + 'static) -> Server {
    let mut era = 0;
    scripted(move |request, model| {
        if request.url.path() == "/token" {
            let mut form = request.clone();
            if request.method == "POST" {
                form.url.set_query(str::from_utf8(&request.body).ok());
            }
            assert_eq!(form.query("service"), ["test"]);
            let scopes = form.query("scope").join(" ");
            let is_known = request.header("authorization") == Some(BASIC)
                || form.query("refresh_token") == ["hunter2&"];
            let key = if request.method == "POST" {
                "access_token"
            } else {
                "token"
            };
            let status = if is_known || scopes == "repository:public:pull" {
                200
            } else {
                401
            };
            return Reply::new(status).body(format!(r#"{{"{key}": "{era} {scopes}"}}"#));
        }
        era += u32::from(lapses(request));
        let name = request.url.path().split('/').nth(2).unwrap();
        let mut needed = vec![format!("Bearer {era} "), format!("repository:{name}:pull")];
        needed.extend(
            (!["GET", "HEAD"].contains(&&*request.method))
                .then(|| format!("repository:{name}:pull,push")),
        );
        needed.extend(
            request
                .query("from")
                .iter()
                .map(|from| format!("repository:{from}:pull")),
        );
        if request
            .header("authorization")
            .is_some_and(|token| needed.iter().all(|part| token.contains(part)))
        {
            return model.answer(request);
        }
        let realm = request.url.join("/token").unwrap();
        Reply::new(401).header(
            "www-authenticate",
            format!(r#"Bearer realm="{realm}",service="test""#),
        )
    })
}

fn with_basic(mut script: impl FnMut(&Request, &mut Model) -> Reply + Send + 'static) -> Server {
    scripted(
        move |request, model| match request.header("authorization") {
            Some(BASIC) => script(request, model),
            _ => Reply::new(401).header("www-authenticate", r#"Basic realm="test""#),
        },
    )
}

#[test]
fn one_token_serves_a_whole_push_and_a_mount_gets_one_for_both_repositories() {
    let (server, bench) = (with_tokens(|_| false), Workbench::new());
    let (image, staging) = (
        bench.image(&[1, 2, 3, 4]),
        logged_in(&bench, &server, "staging", LOGIN),
    );
    image.copy_to(&*staging, Some("v1")).unwrap();
    assert_eq!(server.count("GET", "/token"), 1);
    let layer = image.image.layers()[0].blob.content();
    logged_in(&bench, &server, "release", LOGIN)
        .put_blob(layer, &*staging)
        .unwrap();
    assert_eq!(server.count("PUT", "/release/"), 0);
}

#[test]
fn an_identity_token_is_traded_for_an_access_token() {
    let (server, bench) = (with_tokens(|_| false), Workbench::new());
    let repository = logged_in(&bench, &server, "app", r#"{"identitytoken": "hunter2&"}"#);
    bench.image(&[1]).copy_to(&*repository, Some("v1")).unwrap();
    assert_eq!(
        (
            server.count("POST", "/token"),
            server.count("GET", "/token")
        ),
        (1, 0)
    );
}

#[test]
fn a_credential_helper_may_give_an_identity_token() {
    let Some(folder) = std::env::var_os("HELPER_FOLDER").map(PathBuf::from) else {
        // A helper is found on PATH, which only a process of its own can be given.
        let folder = tempfile::tempdir().unwrap();
        let answer = r#"{"Username": "<token>", "Secret": "hunter2&"}"#;
        let helper = folder.path().join("docker-credential-test");
        fs::write(&helper, format!("#!/bin/sh\nread -r host\necho '{answer}'")).unwrap();
        fs::set_permissions(&helper, PermissionsExt::from_mode(0o755)).unwrap();
        let mut again = Command::new(std::env::current_exe().unwrap());
        again
            .arg("a_credential_helper_may_give")
            .env("PATH", folder.path())
            .env("HELPER_FOLDER", folder.path());
        return assert!(dunnage_testkit::run(&mut again).contains("1 passed"));
    };
    let (server, file) = (with_tokens(|_| false), folder.join("config.json"));
    fs::write(
        &file,
        format!(r#"{{"credHelpers": {{"{}": "test"}}}}"#, server.host),
    )
    .unwrap();
    let repository = repository_with(
        Settings {
            credential_files: vec![file],
            ..settings()
        },
        &server.host,
        "app",
    );
    Workbench::new()
        .image(&[1])
        .copy_to(&*repository, Some("v1"))
        .unwrap();
    assert_eq!(server.count("POST", "/token"), 1);
}

#[test]
fn a_token_that_lapses_before_the_closing_put_is_renewed() {
    let mut is_first = first(1);
    let (server, bench) = (
        with_tokens(move |request| request.method == "PUT" && is_first()),
        Workbench::new(),
    );
    let (repository, blob) = (
        logged_in(&bench, &server, "app", LOGIN),
        bench.blob(&noise(MIB)),
    );
    repository.put_blob(blob, &bench.local).unwrap();
    assert_eq!(
        (
            server.count("GET", "/token"),
            server.count("POST", "/uploads/")
        ),
        (2, 1)
    );
    assert!(read_all(repository.blob(blob)).unwrap() == noise(MIB));
}

#[test]
fn a_blob_that_outlasts_every_token_goes_in_chunks() {
    let (server, bench) = (
        with_tokens(|request| request.body.len() > 4 * MIB),
        Workbench::new(),
    );
    logged_in(&bench, &server, "app", LOGIN)
        .put_blob(bench.blob(&noise(5 * MIB)), &bench.local)
        .unwrap();
    assert_eq!(
        server
            .take()
            .last()
            .map(|request| (request.method.clone(), request.body.len())),
        Some(("PUT".into(), 0))
    );
}

#[test]
fn wrong_or_missing_credentials_are_named_at_once_and_never_quoted() {
    let bench = Workbench::new();
    for server in [
        with_tokens(|_| false),
        with_basic(|request, model| model.answer(request)),
    ] {
        let wrong = logged_in(
            &bench,
            &server,
            "app",
            r#"{"username": "ann", "password": "swordfish"}"#,
        );
        let said = assert_says(
            wrong.tagged("v1"),
            &[
                "Environment",
                "401",
                "config.json are wrong",
                "docker login",
            ],
        );
        assert!(!said.contains("swordfish"), "{said}");
        assert_eq!(
            server.take().len(),
            2,
            "a greeting, and one try that could count towards a lock-out"
        );
        assert_says(
            repository(&server.host, "app").tagged("v1"),
            &["401", "no credentials were found"],
        );
    }
}

#[test]
fn a_broken_credential_file_matters_only_when_a_login_does() {
    let (server, bench) = (with_tokens(|_| false), Workbench::new());
    assert_eq!(
        logged_in(&bench, &server, "public", "{")
            .tagged("v1")
            .unwrap(),
        None
    );
    assert_says(
        logged_in(&bench, &server, "private", "{").tagged("v1"),
        &["401", "config.json: not JSON"],
    );
}

#[test]
fn no_credentials_follow_a_redirect_or_an_upload_to_a_second_server() {
    let (bench, mut stored) = (Workbench::new(), Vec::new());
    let second = Server::start(move |request| {
        stored.extend_from_slice(&request.body);
        Reply::new(if request.method == "PUT" { 201 } else { 200 }).body(&stored[..])
    });
    let elsewhere = format!("http://{}/bucket", second.host);
    let mut by_location = first(1);
    let server = with_basic(move |request, model| match request.method.as_str() {
        "POST" if by_location() => Reply::new(202).header("location", &elsewhere),
        "GET" | "PUT" => Reply::new(307).header("location", &elsewhere),
        _ => model.answer(request),
    });
    let repository = logged_in(&bench, &server, "app", LOGIN);
    repository
        .put_blob(bench.blob(b"by location, "), &bench.local)
        .unwrap();
    repository
        .put_blob(bench.blob(b"by redirect"), &bench.local)
        .unwrap();
    read_all(repository.blob(bench.blob(b"by location, by redirect"))).unwrap();
    let seen: Vec<_> = second
        .take()
        .iter()
        .map(|request| request.header("authorization").is_some())
        .collect();
    assert_eq!(seen, [false; 3]);
}

#[test]
fn a_second_server_cannot_ask_for_the_login() {
    let second = Server::start(|request| {
        Reply::new(401).header(
            "www-authenticate",
            format!(r#"Bearer realm="{}""#, request.url.join("/token").unwrap()),
        )
    });
    let (elsewhere, bench) = (format!("http://{}/bucket", second.host), Workbench::new());
    let server = with_basic(move |_, _| Reply::new(307).header("location", &elsewhere));
    assert_says(
        logged_in(&bench, &server, "app", LOGIN).blob(bench.blob(b"a")),
        &["/bucket answered 401"],
    );
    assert_eq!(second.count("GET", "/token"), 0);
}
