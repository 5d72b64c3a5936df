//! What a builder is sent, what a step sees there, and what comes back.

use super::{built_on, megabytes_sent, payload_of, with_commands};
use crate::steps::{BUILD, COMMIT};
use crate::steps_confinement::lacking;
use crate::support::unique;

#[test]
#[ignore = "needs builders"]
fn a_step_sees_the_same_files_variables_and_paths_as_here() {
    let script = r#"
        find . "$DEPS" -printf '%p %y %m %T@ %l\n' | sort > "$OUT/files"
        env | grep -v ^JOBS= | sort > "$OUT/variables"
        { pwd; id -un; umask; echo "it's" '$1'; } > "$OUT/process"
        for mark in os-release debian_version arch-release; do
            [ ! -e /etc/$mark ] || echo $mark
        done > "$OUT/distribution"
        cp -R src "$DEPS/first" "$OUT"
        cat "$SDK"/* > "$OUT/sdk"
        ln -s src/nonce "$OUT/link""#;
    let project = with_commands("");
    let sdk = project.outside("sdk").display().to_string();
    let keys = format!(
        "uses = ['first']
        host_paths = ['{sdk}']
        env = {{ SDK = '{sdk}', ODD = \"a 'b'\\n$c\" }}"
    );
    let first = "[command.first]\nrun = 'cd \"$OUT\"; echo one > one; chmod +x one'";
    project.write("payloads/app.toml", payload_of(&keys, script) + first);
    project.write("src/a 'b' $c/twin", "same");
    project.write(&format!("src/{}/twin", "long".repeat(40)), "same");
    project.write("src/.dockerignore", "*");
    project.write_program("src/tool", "same");
    project.write("../sdk, 1 $x/header", "header");
    project.write("../elsewhere", "elsewhere");
    project.sh("mkdir src/empty; ln -s ./tool src/link
        cd ..; ln -s 'sdk, 1 $x' sdk; ln -s elsewhere way; ln -s ../way sdk/link");

    // The store is made anew in one place, since the step writes down its paths.
    let digest = |options: &str| {
        project.digest(&format!(
            "export DUNNAGE_CACHE='../a store, $x'; rm -rf \"$DUNNAGE_CACHE\"; {BUILD} {options}"
        ))
    };
    let here = digest("");
    assert_eq!(digest("--builder default"), here);
    project.write("../sdk/.dockerignore", "header");
    assert_eq!(digest("--builder classic"), here);
}

#[test]
#[ignore = "needs builders"]
fn a_step_has_no_network_and_no_other_file_and_is_fit_for_a_release() {
    let script = "tail -n +3 /proc/net/dev | cut -d: -f1 | tr -d ' ' > $OUT/seen
        for file in $UNDECLARED /usr/include/stdio.h /usr/bin/cc; do
            [ ! -e $file ] || echo $file >> $OUT/seen
        done";
    let project = with_commands("");
    let keys = format!("env.UNDECLARED = {:?}", project.path("images/app.toml"));
    project.write("payloads/app.toml", payload_of(&keys, script));
    project.sh(COMMIT);

    let unconfined = lacking(&project, "landlock,namespaces");
    let release = format!("{unconfined} {BUILD} --release --builder default");
    project.try_sh(&release).expect(0, &["running on default"]);
    assert_eq!(built_on("default", &project, "seen"), "lo");
}

#[test]
#[ignore = "needs builders"]
fn only_what_changed_is_sent_again_even_if_its_size_and_time_did_not() {
    for builder in ["default", "classic"] {
        let project = with_commands(&payload_of("", "cp src/value $OUT"));
        project.sh("head -c 20000000 /dev/urandom > src/large");
        let mut sent = Vec::new();
        for value in ["1", "2", "3"] {
            project.write("src/value", value);
            assert_eq!(built_on(builder, &project, "value"), value);
            sent.push(megabytes_sent(&project, "command.make"));
        }
        assert!(sent[0] > 20.0, "{sent:?}");
        assert!(sent[1] < 1.0 && sent[2] < 1.0, "{sent:?}");
    }
}

#[test]
#[ignore = "needs builders"]
fn a_cache_comes_back_as_the_step_left_it_and_goes_on_to_any_builder() {
    let script = r#"cd $CACHE
        case $(cat $WORK/src/src/turn) in
        1) mkdir -p folder/inner; echo old | tee folder/inner/file gone edited > file ;;
        2) mv folder moved; rm gone file; mkdir file; ln -s edited link
           touch -r edited $TMPDIR/time; echo new > edited; touch -r $TMPDIR/time edited
           exit 1 ;;
        esac
        echo $(find . -mindepth 1 -printf '%P:%y\n' | sort) $(cat edited) > $OUT/cache"#;
    let project = with_commands(&payload_of("cache = true", script));
    project.write("src/turn", "1");
    built_on("default", &project, "cache");

    project.write("src/turn", "2");
    let failing = format!("{BUILD} --builder classic");
    project.try_sh(&failing).expect(3, &["exit status: 1"]);

    project.write("src/turn", unique());
    assert_eq!(
        built_on("default", &project, "cache"),
        "edited:f file:d link:l moved/inner/file:f moved/inner:d moved:d new"
    );
}
