//! What survives a repack, what `--arch` leaves out, and what is refused.

use dunnage_store::Digest;
use dunnage_testkit::{have, require, smallest_program};
use serde_json::{Value, json};

use super::{BALLAST, layers_of};
use crate::shared_engine::{Turn, have_docker};
use crate::support::Project;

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
    let turn = Turn::take();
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
        turn.name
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
        repacked["images"][0]["left_out"],
        json!([{"path": data, "bytes": 5, "reason": reason}])
    );
    let files =
        project.with_functions("unpack ../out:it ../after; cat $(find ../after -type f | sort)");
    assert_eq!(files, "keptin the base");
}

#[test]
fn what_describes_the_old_layers_goes_and_every_platform_stays() {
    if !have("umoci") || !have("python3") {
        return;
    }
    let project = Project::new();
    project.write(
        "layers.py",
        r#"import tarfile
def write(name, entries):
    with tarfile.open(name, "w", format=tarfile.PAX_FORMAT) as tar:
        for path, fields in entries.items():
            entry = tarfile.TarInfo(path)
            for key, value in fields.items():
                setattr(entry, key, value)
            tar.addfile(entry)
opaque = dict(type=tarfile.DIRTYPE, mode=0o755, pax_headers={"SCHILY.xattr.user.overlay.opaque": "y"})
write("marked.tar", {
    ".wh..wh.plnk/1": {},
    "app": opaque,
    "app/linked": dict(type=tarfile.LNKTYPE, linkname=".wh..wh.plnk/1"),
    "app/owned": dict(uid=3_000_000, pax_headers={"SCHILY.xattr.user.note": "a\nb"}),
    "app/page": dict(mtime=1_000_000),
})
write("hiding.tar", {"app": opaque})"#,
    );
    project.with_functions(
        r#"python3 layers.py
        pack hiding marked.tar hiding.tar
        for architecture in amd64 arm64; do
            pack $architecture marked.tar
            umoci config --image ../in:$architecture --architecture $architecture
        done
        pack windows marked.tar; umoci config --image ../in:windows --os windows"#,
    );
    for (tag, cause) in [("hiding", "engines disagree"), ("windows", "Windows")] {
        let repack = format!("dunnage repack oci:../in:{tag} --to it");
        project.try_sh(&repack).expect(2, &[cause]);
    }

    let layout = project.outside("in");
    let store = |media_type: &str, document: &Value| {
        let bytes = document.to_string();
        let digest = Digest::of(&bytes);
        std::fs::write(layout.join("blobs/sha256").join(digest.hex()), &bytes).unwrap();
        let media_type = format!("application/vnd.oci.image.{media_type}.v1+json");
        json!({"mediaType": media_type, "digest": digest, "size": bytes.len()})
    };
    let blob = |layout: &str, descriptor: &Value| {
        let name = descriptor["digest"].as_str().unwrap().replace(':', "/");
        project.sh_json(&format!("cat ../{layout}/blobs/{name}"))
    };
    let mut images = Vec::new();
    for listed in project.sh_json("cat ../in/index.json")["manifests"]
        .as_array()
        .unwrap()
    {
        if listed["annotations"].to_string().contains("64") {
            let mut manifest = blob("in", listed);
            let mut config = blob("in", &manifest["config"]);
            config["moby.buildkit.cache.v0"] = "W10=".into();
            manifest["config"] = store("config", &config);
            images.push(store("manifest", &manifest));
        }
    }
    let mut both = store("index", &json!({"schemaVersion": 2, "manifests": images}));
    both["annotations"] = json!({"org.opencontainers.image.ref.name": "both"});
    project.write(
        "../in/index.json",
        json!({"schemaVersion": 2, "manifests": [both]}).to_string(),
    );

    let repacked = project.repack("both", "--keep-times /app/page");
    let images = blob("out", &repacked)["manifests"].clone();
    assert_eq!(images[1]["platform"]["architecture"], "arm64");
    let manifest = blob("out", &images[1]);
    assert_eq!(
        blob("out", &manifest["config"]).get("moby.buildkit.cache.v0"),
        None
    );

    let layer = manifest["layers"][0]["digest"]
        .as_str()
        .unwrap()
        .replace(':', "/");
    let listed = project.sh(&format!(
        "zcat ../out/blobs/{layer} > layer.tar; grep -c overlay layer.tar || true
        tar --utc --numeric-owner -tvf layer.tar | awk '{{ print $6, $2, $4 }}'"
    ));
    assert_eq!(
        listed,
        "0\napp/ 0/0 1970-01-01\napp/linked 0/0 1970-01-01\n\
         app/owned 3000000/0 1970-01-01\napp/page 0/0 1970-01-12"
    );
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

    project.damage_layers("../in");
    project.try_sh(repack).expect(2, &["digest mismatch"]);
    assert!(!project.outside("out/index.json").exists());
    assert_eq!(
        project.sh("find $DUNNAGE_CACHE/v1/tmp -type f -size +0"),
        ""
    );
}
