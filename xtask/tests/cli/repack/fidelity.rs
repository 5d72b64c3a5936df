//! What survives a repack, what `--arch` leaves out, and what is refused.

use dunnage_testkit::{have, require, smallest_program};
use serde_json::json;

use super::{BALLAST, layers_of};
use crate::support::{Project, Sweep, have_docker};

/// `cap_dac_override,cap_fowner+ep`, whose value holds a line break.
const CAPABILITY: &str = "010000020a000000000000000000000000000000";

/// `../in:it` has everything that a tar can hold, in several groups.
fn image_with_every_kind() -> Option<Project> {
    let project = Project::new();
    let can_make_devices = project.try_sh("mknod ../probe c 1 3").status == 0;
    if !have("umoci") || !have("python3") || !require("root", can_make_devices) {
        return None;
    }
    project.write_program("root/bin/app", smallest_program());
    project.with_functions(&format!(
        r#"to=root/opt; {BALLAST}
        cd root
        mkdir -m 1777 tmp; mkdir -m 700 private; mkdir devices
        mknod devices/null c 1 3; mknod devices/disk b 259 70000; mkfifo devices/pipe
        chown 1000:3000000 private bin/app; chmod 4755 bin/app
        python3 -c 'import os; os.setxattr("bin/app", "security.capability", bytes.fromhex("{CAPABILITY}"))'
        ln bin/app private/app; ln opt/a private/$(printf 'long%.0s' $(seq 40))
        ln -s "x$(printf '//%.0s' $(seq 60))y" slashes; echo > "$(printf 'caf\351')"
        cd ..
        pack it root
        umoci config --image ../in:it --config.entrypoint /bin/app --config.env A=b --config.label c=d"#
    ));
    Some(project)
}

#[test]
fn owners_modes_links_devices_and_attributes_survive_with_no_root() {
    let Some(project) = image_with_every_kind() else {
        return;
    };
    let as_nobody = "chmod -R a+rX .. ; chmod a+w ..; cp $(command -v dunnage) ../dunnage
        setpriv --reuid 65534 --regid 65534 --clear-groups ../dunnage repack oci:../in:it --to oci:../out";
    let repacked = project.json(as_nobody);
    assert!(layers_of(&repacked).len() > 5);
    project.assert_unpacks_alike("it");

    let read = r#"python3 -c 'import os; print(os.getxattr("../after/private/app", "security.capability").hex())'"#;
    assert_eq!(project.sh(read), CAPABILITY);
    assert_eq!(project.sh("find ../after -type f -newermt 1971-01-01"), "");
    project.sh("dunnage diff oci:../in:it oci:../out:it");

    // Neither the store, the threads nor the layers that it came in change the result.
    let elsewhere = "DUNNAGE_CACHE=../other RAYON_NUM_THREADS=1 dunnage repack";
    for from in ["in", "out"] {
        let again = project.digest(&format!("{elsewhere} oci:../{from}:it --to again"));
        assert_eq!(again, repacked["digest"]);
    }
}

#[test]
fn docker_runs_a_repacked_image_and_holds_the_same_files() {
    let Some(project) = image_with_every_kind().filter(|_| have_docker()) else {
        return;
    };
    let sweep = Sweep::new();
    project.with_functions(&format!(
        "name={}
        dunnage copy oci:../in:it docker-daemon:$name:before
        dunnage repack docker-daemon:$name:before --to docker-daemon:$name:after
        for tag in before after; do
            docker run --network none --name $name-$tag $name:$tag
            mkdir ../$tag; docker export $name-$tag | tar -xC ../$tag
            listing ../$tag > ../$tag.txt
        done
        diff ../before.txt ../after.txt",
        sweep.name
    ));
}

#[test]
fn arch_leaves_out_what_serves_other_gpus_and_a_failed_check_writes_nothing() {
    if !have("umoci") {
        return;
    }
    let project = Project::new();
    let data = "/lib/rocblas/library/TensileLibrary_lazy_gfx942.dat";
    project.write(
        &format!("base{}", data.replace("942", "906")),
        "in the base",
    );
    project.write(&format!("top{data}"), "12345");
    project.write("top/lib/notes", "kept");
    project.with_functions("tar -C base -cf base.tar .; pack it base.tar top; pack base base.tar");

    project
        .try_sh("dunnage repack oci:../in:it --to oci:../out --arch sm_90")
        .expect(1, &["sm_90", "was not repacked"]);
    assert!(!project.outside("out/index.json").exists());

    let repacked = project.repack("it", "--arch cpu --keep-base oci:../in:base");
    let reason = "rocBLAS or hipBLASLt data for gfx942";
    assert_eq!(
        repacked["left_out"],
        json!([{"path": data, "bytes": 5, "reason": reason}])
    );
    let files =
        project.with_functions("unpack ../out:it ../after; cat $(find ../after -type f | sort)");
    assert_eq!(files, "keptin the base");
}

#[test]
fn another_base_and_a_damaged_layer_are_refused() {
    if !have("umoci") {
        return;
    }
    let project = Project::new();
    project.write("one/file", "one");
    project.write("two/file", "two");
    project.with_functions("pack it one; pack base two");
    let repack = "dunnage repack oci:../in:it --to oci:../out";
    project
        .try_sh(&format!("{repack} --keep-base oci:../in:base"))
        .expect(2, &["not built on that base"]);

    project.sh("for blob in ../in/blobs/sha256/*; do
        if gzip -t < $blob 2> /dev/null; then printf x | dd of=$blob bs=1 seek=40 conv=notrunc; fi
    done");
    project.try_sh(repack).expect(2, &["digest mismatch"]);
    assert!(!project.outside("out/index.json").exists());
    assert_eq!(
        project.sh("find $DUNNAGE_CACHE/v1/tmp -type f -size +0"),
        ""
    );
}
