//! Loading, gating and deploying, on whichever engine `DOCKER_HOST` names: Docker with either of
//! its stores, or Podman.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::shared_engine::{Turn, have_docker, relay, watch_changes};
use crate::support::{EMPTY_KERNEL, Project};
use crate::tiny_service::TinyService;

const RUN_OLD: &str = "docker run -d --name NAME -p 127.0.0.1::80 --restart always";
const DEPLOY: &str = "dunnage deploy tiny:new --container NAME";

#[test]
fn an_image_is_loaded_swapped_deployed_and_rolled_back() {
    if !have_docker() {
        return;
    }
    let service = TinyService::new();
    service.sh(&format!("{RUN_OLD} --device /dev/null:/dev/gpu NAME:old"));
    let vanishes = "drift ONLY_IN_OLD: 1 -> (unset) (only the old image set it)";
    let deployed = service
        .try_sh(DEPLOY)
        .expect(0, &[vanishes, "tested on: cpu (smoke: service)"]);
    assert_eq!(service.answer(), json!({"version": "new", "gpu": true}));
    assert!(
        !deployed.stderr.contains("not in the recipe"),
        "{}",
        deployed.stderr
    );

    service.sh("cc -static -o server ../server.c -DVERSION='\"newer\"'
        VERSION=newer dunnage swap tiny:new --to docker-daemon:NAME:newer
        dunnage verify docker-daemon:NAME:newer
        dunnage deploy docker-daemon:NAME:newer --container NAME");
    assert_eq!(service.answer()["version"], "newer");
    service
        .try_sh("dunnage rollback --container NAME")
        .expect(0, &["probes passed"]);
    assert_eq!(service.answer(), json!({"version": "new", "gpu": true}));
}

#[test]
fn an_image_that_shares_layers_with_one_in_the_engine_loads_and_an_archive_keeps_its_name() {
    if !have_docker() {
        return;
    }
    let turn = Turn::take();
    let name = &turn.name;
    let project = Project::demo();
    project.write("vendor/libs/a.dat", name);
    project.sh(&format!(
        "for version in 1 2; do
            printf $version >> server
            dunnage image --arch cpu --to docker-daemon:{name}:$version
            docker run --rm --network none {name}:$version
        done
        printf 3 >> server
        dunnage image --arch cpu --to docker-archive:../a.tar:{name}/app:3
        docker load -i ../a.tar
        docker run --rm --network none {name}/app:3
        docker rmi {name}/app:3
        dunnage verify --bytes-only docker-archive:../a.tar:{name}/app:3"
    ));
}

#[test]
fn an_image_loads_although_the_one_that_it_shares_layers_with_is_removed_meanwhile() {
    if !have_docker() {
        return;
    }
    let turn = Turn::take();
    let name = &turn.name;
    let project = Project::demo();
    project.write("vendor/libs/a.dat", name);
    let first = format!("{name}:1");
    project.sh(&format!(
        "dunnage image --arch cpu --to docker-daemon:{first}"
    ));

    let address = watch_changes(&project, move || {
        let removal = Command::new("docker").args(["rmi", &first]).output();
        removal.unwrap();
    });
    // The new layer is too large to reach the engine in one piece, so the removal comes first.
    project.sh(&format!(
        "head -c 300000 /dev/urandom >> server
        DOCKER_HOST={address} dunnage image --arch cpu --to docker-daemon:{name}:2
        docker run --rm --network none {name}:2"
    ));
    let tags = project.sh(&format!("docker images --format '{{{{.Tag}}}}' {name}"));
    assert_eq!(tags, "2");
}

#[test]
fn a_container_whose_image_is_gone_is_refused_or_mirrored_rightly() {
    if !have_docker() {
        return;
    }
    let service = TinyService::new();
    service.sh(&format!("{RUN_OLD} NAME:old"));

    // The containerd store drops an image that loses its last name, even while it runs.
    service.try_sh(
        "dunnage copy tiny:new docker-daemon:NAME:old
        docker image prune --force --filter label=test=NAME",
    );
    let image = service.inspect()["Image"].as_str().unwrap().to_owned();
    let inspected = service.try_sh(&format!("docker image inspect {image}"));
    if inspected.status == 0 {
        service.sh(DEPLOY);
        let env = service.inspect()["Config"]["Env"].to_string();
        assert!(!env.contains("ONLY_IN_OLD"), "{env}");
    } else {
        service
            .try_sh(DEPLOY)
            .expect(1, &["no longer has the image"]);
        assert_eq!(service.answer()["version"], "old");
    }
}

#[test]
fn probes_go_to_the_host_of_a_remote_context() {
    if !have_docker() {
        return;
    }
    let service = TinyService::new();
    service.sh(&format!("{RUN_OLD} NAME:old"));

    // Another address of this machine stands for another machine.
    let listener = TcpListener::bind("127.0.0.2:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            relay(client.try_clone().unwrap(), client, || ());
        }
    });
    let in_context = format!(
        "unset DOCKER_HOST; export DOCKER_CONFIG=../config
        docker context create far --docker host=tcp://{address}; docker context use far
        {DEPLOY}"
    );
    let refusal = ["on the loopback of 127.0.0.2", "was not touched"];
    service.try_sh(&in_context).expect(3, &refusal);
}

/// Gives the engine a GPU that is only a device file, if it reads CDI specifications from a folder
/// that `cargo ci` made.
fn describe_a_gpu_by_cdi() -> bool {
    let Some(folder) = std::env::var_os("DUNNAGE_TEST_CDI") else {
        return false;
    };
    let node = json!({"path": "/dev/gpu", "hostPath": "/dev/null"});
    let device = json!({"name": "all", "containerEdits": {"deviceNodes": [node]}});
    let specification =
        json!({"cdiVersion": "0.6.0", "kind": "nvidia.com/gpu", "devices": [device]});
    let file = Path::new(&folder).join("gpu.json");
    dunnage_store::disk::replace(&file, specification.to_string().as_bytes()).unwrap();
    true
}

#[test]
fn a_self_test_counts_for_a_gpu_only_if_the_engine_gave_it_one() {
    if !have_docker() {
        return;
    }
    let has_cdi = describe_a_gpu_by_cdi();
    let turn = Turn::take();
    let project = Project::with_toolchains();
    let name = &turn.name;
    let image = format!(
        "name = '{name}'
        payloads = ['app']
        config.labels.test = '{name}'
        smoke.commands.self-test = {{ run = ['/test', 'gpu'], gpu_line = 'passed on {{arch}}' }}"
    );
    let payload = "kernels.k.source = 'k/k.cu'
        files = [{ step = 'k', to = '/k' }, { from = 'test', to = '/test' }]";
    project.write("images/app.toml", image);
    project.write("payloads/app.toml", payload);
    project.write("k/k.cu", EMPTY_KERNEL);
    project.write("../test.c", include_str!("tiny_service.c"));
    project.sh(&format!(
        r#"cc -static -o test ../test.c -DVERSION='""'
        dunnage lock
        VERSION=1 dunnage image --arch sm_90 --to docker-daemon:{name}"#
    ));

    // Docker looks for NVIDIA's hook, which is not here.
    let gate = project.try_sh(&format!("dunnage gate {name}:1-sm_90"));
    if has_cdi && project.sh("docker version").contains("Podman") {
        gate.expect(0, &["tested on: sm_90 (smoke: self-test)"]);
    } else if !Path::new("/dev/nvidiactl").exists() {
        gate.expect(1, &["no GPU to give", "nothing ran on sm_90"]);
    }
}

#[test]
fn a_gpu_of_a_cdi_specification_is_kept_by_a_deployment() {
    if !describe_a_gpu_by_cdi() {
        return;
    }

    let service = TinyService::new();
    service.sh(&format!("{RUN_OLD} --device nvidia.com/gpu=all NAME:old"));
    assert_eq!(service.answer(), json!({"version": "old", "gpu": true}));
    service.sh(DEPLOY);
    assert_eq!(service.answer(), json!({"version": "new", "gpu": true}));
}

#[test]
fn a_kill_at_every_step_leaves_one_working_container_after_the_next_run() {
    if !have_docker() {
        return;
    }
    let service = TinyService::new();
    service.sh(&format!("{RUN_OLD} NAME:old; {DEPLOY}"));

    // Each run has another setting, or it would find nothing to do.
    let anew = format!("{DEPLOY} --env RUN=$(date +%N)");
    let stride = 1;
    service.kill_at_each_step(&anew, stride, |step| {
        // Every other time the next run is refused, so that what it leaves is the recovery's work.
        let next = match step % 2 {
            0 => service.try_sh(DEPLOY).expect(0, &[]),
            _ => service
                .try_sh("dunnage deploy tiny:old --container NAME")
                .expect(1, &["no gate"]),
        };
        assert_eq!(
            service.running(),
            service.name(),
            "step {step}: {}",
            next.stderr
        );
        assert_eq!(service.answer()["version"], "new");
        let restart = &service.inspect()["HostConfig"]["RestartPolicy"]["Name"];
        assert_eq!(restart, "always", "step {step}");
    });

    let both = format!("{anew} & one=$!; {anew}; wait $one");
    service
        .try_sh(&both)
        .expect(0, &["waiting for another process"]);
    assert_eq!(service.running(), service.name());
}
