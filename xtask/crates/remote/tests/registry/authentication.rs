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
    with_credentials(file, server, name)
}

fn with_credentials(file: PathBuf, server: &Server, name: &str) -> Arc<Repository> {
    let settings = Settings {
        credential_files: vec![file],
        ..settings()
    };
    repository_with(settings, &server.host, name)
}

/// A registry with its own token service. Anyone may pull `public`. Tokens lapse whenever `lapses`
/// says so.
fn with_tokens(mut lapses: impl FnMut(&Request) -> bool + Send + 'static) -> Server {
    let mut generation = 0;
    scripted(move |request, model| {
        if request.url.path() == "/token" {
            return issue_token(request, generation);
        }
        if lapses(request) {
            generation += 1;
        }
        if is_authorized(request, generation) {
            return model.answer(request);
        }

        let realm = request.url.join("/token").unwrap();
        let challenge = format!(r#"Bearer realm="{realm}",service="test""#);
        Reply::new(401).header("www-authenticate", challenge)
    })
}

/// A token is its generation, followed by its scopes.
fn issue_token(request: &Request, generation: u32) -> Reply {
    let is_oauth = request.method == "POST";
    let mut form = request.clone();
    if is_oauth {
        form.url.set_query(str::from_utf8(&request.body).ok());
    }
    assert_eq!(form.query("service"), ["test"]);

    let scopes = form.query("scope").join(" ");
    let is_known = request.header("authorization") == Some(BASIC)
        || form.query("refresh_token") == ["hunter2&"];
    let is_allowed = is_known || scopes == "repository:public:pull";
    let status = if is_allowed { 200 } else { 401 };
    let key = if is_oauth { "access_token" } else { "token" };
    Reply::new(status).body(format!(r#"{{"{key}": "{generation} {scopes}"}}"#))
}

fn is_authorized(request: &Request, generation: u32) -> bool {
    let name = request.url.path().split('/').nth(2).unwrap();
    let only_reads = ["GET", "HEAD"].contains(&request.method.as_str());
    let actions = if only_reads { "pull" } else { "pull,push" };
    let mut needed = vec![
        format!("Bearer {generation} "),
        format!("repository:{name}:{actions}"),
    ];
    for from in request.query("from") {
        needed.push(format!("repository:{from}:pull"));
    }

    let token = request.header("authorization").unwrap_or_default();
    needed.iter().all(|part| token.contains(part))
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
    let server = with_tokens(|_| false);
    let bench = Workbench::new();
    let image = bench.image(&[1, 2, 3, 4]);
    let staging = logged_in(&bench, &server, "staging", LOGIN);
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
    let server = with_tokens(|_| false);
    let bench = Workbench::new();
    let repository = logged_in(&bench, &server, "app", r#"{"identitytoken": "hunter2&"}"#);
    bench.image(&[1]).copy_to(&*repository, Some("v1")).unwrap();
    assert_eq!(server.count("POST", "/token"), 1);
    assert_eq!(server.count("GET", "/token"), 0);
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
    let server = with_tokens(|_| false);
    let file = folder.join("config.json");
    fs::write(
        &file,
        format!(r#"{{"credHelpers": {{"{}": "test"}}}}"#, server.host),
    )
    .unwrap();
    let repository = with_credentials(file, &server, "app");
    Workbench::new()
        .image(&[1])
        .copy_to(&*repository, Some("v1"))
        .unwrap();
    assert_eq!(server.count("POST", "/token"), 1);
}

#[test]
fn a_token_that_lapses_before_the_closing_put_is_renewed() {
    let mut is_first = first(1);
    let server = with_tokens(move |request| request.method == "PUT" && is_first());
    let bench = Workbench::new();
    let repository = logged_in(&bench, &server, "app", LOGIN);
    let blob = bench.blob(&noise(MIB));
    repository.put_blob(blob, &bench.local).unwrap();
    assert_eq!(server.count("GET", "/token"), 2);
    assert_eq!(server.count("POST", "/uploads/"), 1);
    assert!(read_all(repository.blob(blob)).unwrap() == noise(MIB));
}

#[test]
fn a_blob_that_outlasts_every_token_goes_in_chunks() {
    let server = with_tokens(|request| request.body.len() > 4 * MIB);
    let bench = Workbench::new();
    logged_in(&bench, &server, "app", LOGIN)
        .put_blob(bench.blob(&noise(5 * MIB)), &bench.local)
        .unwrap();
    let last = server.take().pop().unwrap();
    assert_eq!(last.method, "PUT");
    assert_eq!(last.body.len(), 0);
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
    let server = with_tokens(|_| false);
    let bench = Workbench::new();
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
    let bench = Workbench::new();
    let mut stored = Vec::new();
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
    let elsewhere = format!("http://{}/bucket", second.host);
    let bench = Workbench::new();
    let server = with_basic(move |_, _| Reply::new(307).header("location", &elsewhere));
    assert_says(
        logged_in(&bench, &server, "app", LOGIN).blob(bench.blob(b"a")),
        &["/bucket answered 401"],
    );
    assert_eq!(second.count("GET", "/token"), 0);
}
