//! Files that a step only copies or unpacks are a vendor's, and all others are its own.

use crate::steps::{BUILD, with_step};

/// The files that the image's gate holds to be our own.
const BUILT: &str =
    "dunnage gate oci:../out:v1 --exec true --record ../gate.json >&2; cat ../gate.json";

#[test]
fn only_what_no_vendor_gave_a_step_is_its_own() {
    let project = with_step(
        r#"[source.fetched]
        path = "fetched"

        [command.first]
        uses = ["fetched"]
        run = '''
        cp $DEPS/fetched/* $OUT
        echo made > $OUT/own
        echo packed > packed; tar -cf $OUT/own.tar packed
        '''

        [command.make]
        inputs = ["src"]
        uses = ["first"]
        run = '''
        cd $OUT
        cp $DEPS/first/plain $DEPS/first/own .
        cp $TOOLCHAIN/*/sysroot/usr/include/stdio.h from-toolchain
        tar -xf $DEPS/first/own.tar
        tar -xf $DEPS/first/vendor.tar
        cp $OLDPWD/src/input renamed
        tar -xf $OLDPWD/src/input.tar
        tr a b < renamed > edited
        printf 'in a wheel\n' > from-wheel
        '''"#,
    );
    project.sh(
        "mkdir -p fetched; echo plain > fetched/plain; echo an input > src/input
        echo one > member; tar -cf fetched/vendor.tar member
        echo two > unpacked; tar -cf src/input.tar unpacked
        echo in a wheel > zipped; python3 -m zipfile -c src/v.whl zipped
        echo no archive > src/broken.zip",
    );
    project.sh(&format!("{BUILD} --to oci:../out:v1"));

    let built = &project.sh_json(BUILT)["predicate"]["options"]["built"];
    assert_eq!(
        *built,
        serde_json::json!(["/app/edited", "/app/own", "/app/packed"])
    );
}
