//! `host`, and the verbs that take or record a profile.

use dunnage_testkit::registry::Registry;
use serde_json::json;

use crate::shared_engine::have_docker;
use crate::support::Project;
use crate::swapping::{GATED, gated_demo};
use crate::tiny_service::TinyService;

const OTHER_PLATFORM: &str = r#"{"platform": "linux/riscv64"}"#;

#[test]
fn the_profile_agrees_with_the_systems_own_programs() {
    let project = Project::new();
    let host = project.sh_json("dunnage host");
    assert_eq!(host["kernel"], project.sh("uname -r"));
    assert_eq!(
        host["page_size"].to_string(),
        project.sh("getconf PAGESIZE")
    );

    if cfg!(target_arch = "x86_64") {
        let help = project.sh("/lib64/ld-linux-x86-64.so.2 --help");
        let is_supported = |line: &&str| line.contains("x86-64-v") && line.contains("supported");
        let best = help.lines().find(is_supported).unwrap();
        assert_eq!(host["cpu_level"], best.split_whitespace().next().unwrap());
        assert_eq!(host["platform"], "linux/amd64");
    }
}

#[test]
fn nvidias_gpus_come_from_the_drivers_library() {
    let project = Project::new();
    project.write("nvml.c", include_str!("nvml.c"));
    project.sh("cc -shared -fPIC -o libnvidia-ml.so.1 nvml.c");
    let host = project.sh_json("LD_LIBRARY_PATH=. dunnage host");
    assert_eq!(host["nvidia_driver"], "580.65.06");
    assert_eq!(
        host["gpus"][0],
        json!({"arch": "sm_120", "brand": "geforce"})
    );
    assert_eq!(host["gpus"][1], json!({"arch": "sm_75", "brand": "tesla"}));
}

#[test]
fn check_gives_a_verdict_for_each_host_and_the_gate_records_its_own() {
    let project = gated_demo();
    project.write("../other.json", OTHER_PLATFORM);
    project.write("../misspelt.json", r#"{"kernal": "6.8"}"#);
    project.sh("dunnage host > ../here.json");
    let check = format!("dunnage check {GATED} --host ../here.json");

    project.try_sh(&check).expect(0, &["here.json: will run"]);
    project
        .try_sh(&format!("{check} --host ../other.json"))
        .expect(1, &["here.json: will run", "other.json: will not run"]);
    project
        .try_sh(&format!("{check} --host ../misspelt.json"))
        .expect(2, &["misspelt.json", "`kernal`"]);

    let verified = project.json(&format!("dunnage verify {GATED}"));
    assert_eq!(verified["tested"]["host"], project.sh_json("dunnage host"));
}

#[test]
fn a_host_is_checked_against_the_image_of_an_index_that_it_would_pull() {
    let project = gated_demo();
    project.write("../other.json", OTHER_PLATFORM);
    project.sh("mkdir ../blank; tar -C ../blank -cf ../blank.tar .");
    let Some(registry) = Registry::crane() else {
        return;
    };
    let name = format!("{}/app", registry.host);
    project.sh(&format!(
        "dunnage copy {GATED} docker://{name}:own
        crane append --oci-empty-base -f ../blank.tar -t {name}:blank
        crane mutate --set-platform linux/riscv64 {name}:blank
        crane index append -m {name}:own -m {name}:blank -t {name}:both"
    ));
    let check = |tag: &str| {
        project.try_sh(&format!(
            "dunnage check docker://{name}:{tag} --host ../other.json"
        ))
    };
    check("both").expect(0, &["other.json: will run"]);
    check("own").expect(1, &["and the host is linux/riscv64"]);
}

#[test]
fn an_install_for_another_host_is_refused_before_anything_is_written() {
    let project = gated_demo();
    project.write("../other.json", OTHER_PLATFORM);
    project
        .try_sh(&format!(
            "dunnage deploy {GATED} --dir ../opt --host ../other.json"
        ))
        .expect(1, &["will not run", "linux/riscv64"]);
    assert!(!project.outside("opt").exists());
}

#[test]
fn the_engines_host_is_checked_before_its_container_is_stopped() {
    if !have_docker() {
        return;
    }
    let service = TinyService::new();
    service.sh("docker run -d --name NAME -p 127.0.0.1::80 NAME:old");
    let started = service.inspect()["State"]["StartedAt"].take();

    let needs_linux_99 = r#"__asm__(".pushsection .note.ABI-tag,\"a\",%note\n.balign 4\n"
        ".long 4, 16, 1\n.asciz \"GNU\"\n.long 0, 99, 0, 0\n.popsection");"#;
    let project = &service.project;
    project.write("../late.c", needs_linux_99);
    project.sh("cc -shared -nostdlib -o liblate.so ../late.c");
    project.append(
        "payloads/server.toml",
        "[[files]]\nfrom = 'liblate.so'\nto = '/liblate.so'\n",
    );
    service.build("late", "late");
    service.sh("dunnage gate tiny:late");

    service
        .try_sh("dunnage deploy tiny:late --container NAME")
        .expect(1, &["/liblate.so needs Linux 99.0"]);
    assert_eq!(service.inspect()["State"]["StartedAt"], started);

    project.write("../unknown.json", "{}");
    service.sh("dunnage deploy tiny:late --container NAME --host ../unknown.json");
    assert_eq!(service.answer()["version"], "late");
}
