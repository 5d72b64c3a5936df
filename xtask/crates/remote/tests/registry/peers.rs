use std::fs;
use std::process::Command;

use dunnage_oci::{Cache, Evidence, Opened, Source};
use dunnage_remote::registry::Settings;
use dunnage_testkit::registry::{CountingProxy, PASSWORD, Registry};
use dunnage_testkit::{have, run};

use crate::{
    MIB, NOTE, Workbench, assert_says, open_v1, push_v1, repository, repository_with, settings,
};

fn pull(host: &str, name: &str) -> Opened {
    open_v1(repository(host, name))
}

fn crane_skopeo_and_oras_agree(registry: Option<Registry>) {
    let Some(registry) = registry.filter(|_| have("crane") && have("skopeo") && have("oras"))
    else {
        return;
    };
    let bench = Workbench::new();
    let name = format!("{}/team/app:v1", registry.host);
    let image = bench.image(&[MIB, 10]);
    let notes = ["one", "two"].map(|text| bench.note(image.image.manifest(), text));
    push_v1(&image, &registry.host, "team/app").unwrap();

    let peer = |command: String| {
        let (program, arguments) = command.split_once(' ').unwrap();
        run(Command::new(program)
            .args(arguments.split(' '))
            .current_dir(&bench.folder))
    };
    assert!(peer(format!("crane validate --remote {name}")).contains("PASS"));
    peer(format!(
        "skopeo --insecure-policy copy --src-tls-verify=false docker://{name} dir:copy"
    ));
    assert_eq!(
        fs::read(bench.folder.path().join("copy/manifest.json")).unwrap(),
        image.image.manifest().bytes()
    );
    let discovered = peer(format!("oras discover --plain-http --format json {name}"));
    for note in notes {
        assert!(
            discovered.contains(&note.digest().to_string()),
            "{discovered}"
        );
    }

    fs::write(bench.folder.path().join("three"), "three").unwrap();
    peer(format!(
        "oras attach --plain-http --artifact-type {NOTE} {name} three"
    ));
    let pulled = pull(&registry.host, "team/app");
    let body = |note: &Evidence| dunnage_testkit::images::text_of(note, &*pulled.source);
    let mut bodies: Vec<_> = pulled.evidence(NOTE).unwrap().iter().map(body).collect();
    bodies.sort();
    assert_eq!(bodies, ["one", "three", "two"]);
    assert_eq!(
        pulled.tree::<()>(Cache::Distrust).unwrap().iter().count(),
        2
    );
}

#[test]
fn other_clients_agree_on_distribution() {
    crane_skopeo_and_oras_agree(Registry::distribution());
}

#[test]
fn other_clients_agree_on_crane_s_registry() {
    crane_skopeo_and_oras_agree(Registry::crane());
}

#[test]
fn a_copy_within_distribution_moves_no_layer() {
    let Some(registry) = Registry::distribution() else {
        return;
    };
    let proxy = CountingProxy::to(&registry.host);
    let bench = Workbench::new();
    push_v1(&bench.image(&[MIB]), &proxy.host, "staging").unwrap();
    assert!(proxy.take().up > MIB as u64);
    pull(&proxy.host, "staging")
        .copy_to(&*repository(&proxy.host, "release"), Some("v1"))
        .unwrap();
    let traffic = proxy.take();
    assert!(traffic.up + traffic.down < 20_000, "{traffic:?}");
    pull(&proxy.host, "release")
        .tree::<()>(Cache::Distrust)
        .unwrap();
}

#[test]
fn distribution_takes_chunks_and_serves_ranges_after_a_cut() {
    let Some(registry) = Registry::distribution() else {
        return;
    };
    let proxy = CountingProxy::to(&registry.host);
    let bench = Workbench::new();
    proxy.cut_once_after(MIB as u64);
    push_v1(&bench.image(&[18 * MIB]), &proxy.host, "app").unwrap();
    assert!(
        proxy.take().up > 18 * MIB as u64 + 900_000,
        "the first try was cut"
    );
    proxy.cut_once_after(9 * MIB as u64);
    pull(&proxy.host, "app")
        .tree::<()>(Cache::Distrust)
        .unwrap();
    assert!(
        proxy.take().down < 19 * MIB as u64,
        "the download went on where it was cut"
    );
}

#[test]
fn tls_and_a_password_are_both_checked() {
    let Some(registry) = Registry::secured() else {
        return;
    };
    let bench = Workbench::new();
    let certificates = bench.folder.path().join("certs.d");
    fs::create_dir_all(certificates.join(&registry.host)).unwrap();
    fs::copy(
        registry.authority(),
        certificates.join(&registry.host).join("ca.crt"),
    )
    .unwrap();
    let with_password = |password| {
        let credential_files = vec![registry.log_in(bench.folder.path(), password)];
        let settings = Settings {
            credential_files,
            certificate_folders: vec![certificates.clone()],
            ..settings()
        };
        repository_with(settings, &registry.host, "app")
    };
    let image = bench.image(&[5 * MIB]);
    assert_says(
        repository(&registry.host, "app").tagged("v1"),
        &["invalid peer certificate", "SSL_CERT_FILE"],
    );
    assert_says(
        image.copy_to(&*with_password("wrong"), Some("v1")),
        &["401", "docker login"],
    );
    let repository = with_password(PASSWORD);
    image.copy_to(&*repository, Some("v1")).unwrap();
    let pulled = open_v1(repository);
    assert_eq!(pulled.image.digest(), image.image.digest());
    pulled.tree::<()>(Cache::Distrust).unwrap();
}
