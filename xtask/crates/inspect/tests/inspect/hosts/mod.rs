//! Whether an image will run on a host.

mod nvidia;
mod rocm;

use dunnage_inspect::{Acceptance, CheckOptions, Host, HostVerdict, Severity, check_host};
use serde_json::{Value, json};

use crate::formats::{bundle, fatbins};
use crate::support::*;

fn verdict(root: &Root, options: &CheckOptions, profile: &Value) -> HostVerdict {
    let host = Host::parse(&profile.to_string()).unwrap();
    check_host(&root.facts(), options, &host)
}

#[track_caller]
fn assert_verdict(verdict: &HostVerdict, runs: bool, words: &str) {
    let text = verdict.to_text("host");
    assert!(verdict.runs == runs && text.contains(words), "{text}");
    assert_eq!(verdict.suits(), runs, "{text}");
}

fn with_gpus(names: &str) -> Value {
    let gpus: Vec<_> = names.split(' ').map(|it| json!({"arch": it})).collect();
    json!({"gpus": gpus})
}

fn nvidia(names: &str, driver: &str) -> Value {
    let mut profile = with_gpus(names);
    profile["nvidia_driver"] = driver.into();
    profile
}

/// Each library is given as its path, and what its one fatbin holds.
fn with_cuda(libraries: &[(&str, &str)]) -> Root {
    let root = Root::with_glibc();
    for (path, contents) in libraries {
        root.library_with_section(path, ".nv_fatbin", &fatbins(&[contents]));
    }
    root
}

fn with_variables(pairs: &[&str]) -> CheckOptions {
    CheckOptions {
        env: strings(pairs),
        ..plain()
    }
}

#[test]
fn only_the_gpus_of_a_vendor_that_it_has_code_for_must_be_served() {
    let cuda = with_cuda(&[("/libk.so", "sm_90")]);
    let on = |root: &Root, host| verdict(root, &plain(), &host);
    assert_verdict(
        &on(&cuda, with_gpus("sm_90 gfx1036")),
        true,
        "no code for the host's gfx1036",
    );
    assert_verdict(
        &on(&cuda, with_gpus("gfx1151")),
        false,
        "no folder that serves gfx1151",
    );
    assert_verdict(&on(&cuda, json!({"gpus": []})), true, "the host has no GPU");
    assert_verdict(
        &on(&Root::with_glibc(), with_gpus("sm_90")),
        true,
        "no code for",
    );
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_platform_the_level_and_the_kernel_must_do() {
    let needs_linux_5_15 = r#"__asm__(".pushsection .note.ABI-tag,\"a\",%note\n.balign 4\n"
        ".long 4, 16, 1\n.asciz \"GNU\"\n.long 0, 5, 15, 0\n.popsection");"#;
    let root = Root::with_glibc();
    root.library("/libq.so", needs_linux_5_15, &["-Wl,-z,x86-64-v3"]);
    for (host, runs, words) in [
        (
            json!({"platform": "linux/amd64", "cpu_level": "x86-64-v3"}),
            true,
            "will run",
        ),
        (
            json!({"platform": "linux/arm64"}),
            false,
            "is for linux/amd64",
        ),
        (
            json!({"platform": "darwin/amd64"}),
            false,
            "is for linux/amd64",
        ),
        (
            json!({"cpu_level": "x86-64-v2"}),
            false,
            "/libq.so needs a processor of level x86-64-v3",
        ),
        (json!({"kernel": "5.15.0-91-generic"}), true, "will run"),
        (
            json!({"kernel": "5.4.0"}),
            false,
            "/libq.so needs Linux 5.15",
        ),
    ] {
        assert_verdict(&verdict(&root, &plain(), &host), runs, words);
    }
}

#[test]
fn code_for_small_pages_does_not_run_on_large_ones() {
    const E_MACHINE: usize = 18;
    const EM_AARCH64: u8 = 183;
    let root = Root::empty();
    root.library("/libq.so", "", &["-nostdlib", "-Wl,-z,max-page-size=4096"]);
    root.edit("/libq.so", |elf| elf[E_MACHINE] = EM_AARCH64);
    let on = |size: u32| verdict(&root, &plain(), &json!({"page_size": size}));
    assert_verdict(&on(4096), true, "will run");
    assert_verdict(&on(65_536), false, "pages of at most 4096 bytes");
}

#[test]
fn an_image_that_fails_anywhere_runs_on_no_host() {
    let verdict = verdict(&Root::with_chain(&[], &[]), &plain(), &json!({}));
    assert!(!verdict.runs && verdict.suits());
    assert!(
        verdict
            .findings
            .iter()
            .all(|it| it.severity != Severity::Failure)
    );
}

#[test]
fn a_profile_that_could_be_misread_is_refused() {
    let typed = "\u{feff}{\"gpus\": [{\"arch\": \" SM_90\"}],\r\n\"kernel\": \"6.8\"}\r\n";
    assert_eq!(Host::parse(typed).unwrap().to_string(), "sm_90, kernel 6.8");

    for (profile, words) in [
        (
            r#"{"nvidia-driver": "580"}"#,
            "unknown field `nvidia-driver`",
        ),
        (r#"{"nvidia_driver": 580.1}"#, "expected a string"),
        (r#"{"kernel": "latest"}"#, "`latest` is not a version"),
        (
            r#"{"gpus": [{"arch": "h100"}]}"#,
            "`h100` is not an architecture",
        ),
        (r#"{"gpus": [{"arch": "cpu"}]}"#, "not a GPU"),
        (r#"{"platform": "linux/x86_64"}"#, "not a platform"),
        (r#"{"platform": "amd64"}"#, "not a platform"),
        (r#"{"cpu_level": "v3"}"#, "x86-64-v3"),
        (r#"{"page_size": 64}"#, "in bytes"),
    ] {
        let message = Host::parse(profile).unwrap_err().message;
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn what_the_entrypoint_links_to_must_load_and_what_it_opens_need_not() {
    let root = Root::with_glibc();
    root.library("/usr/lib/libcudart.so.13", "", &[]);
    root.library("/opt/unused/libcudart.so.12", "", &[]);
    root.program("/app/main", &["/usr/lib/libcudart.so.13"]);
    root.library("/build/libcuda.so.1", "", &[]);
    root.library("/app/libbackend.so", "", &["/build/libcuda.so.1"]);
    root.remove("/build/libcuda.so.1");
    let options = CheckOptions {
        entrypoint: Some("/app/main".into()),
        ..main_opens("/app/libbackend.so", &[])
    };

    let on = |host| verdict(&root, &options, &host);
    assert_verdict(&on(nvidia("sm_90", "550")), false, "libcudart.so.13 needs");
    assert_verdict(&on(json!({"gpus": []})), true, "will run");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_file_for_a_later_processor_can_be_accepted_and_hides_no_other() {
    let root = Root::with_glibc();
    root.library("/libwide.so", "", &["-Wl,-z,x86-64-v4"]);
    let host = json!({"cpu_level": "x86-64-v2"});
    let name = &verdict(&root, &plain(), &host).findings[0].name;
    let options = CheckOptions {
        accept: vec![Acceptance::new(name, "chosen by cpuid").unwrap()],
        ..plain()
    };
    assert_verdict(
        &verdict(&root, &options, &host),
        true,
        "accepted: chosen by cpuid",
    );
    assert_eq!(root.check(&options).unmatched, []);

    root.library("/libother.so", "", &["-Wl,-z,x86-64-v3"]);
    assert_verdict(
        &verdict(&root, &options, &host),
        false,
        "/libother.so needs",
    );
}

#[test]
fn the_system_that_an_image_states_counts() {
    let options = CheckOptions {
        os: Some("windows".into()),
        architecture: Some("amd64".into()),
        ..plain()
    };
    let verdict = verdict(
        &Root::empty(),
        &options,
        &json!({"platform": "linux/amd64"}),
    );
    assert_verdict(&verdict, false, "is for windows/amd64");
}
