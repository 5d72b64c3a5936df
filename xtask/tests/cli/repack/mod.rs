//! `repack`, on images that other tools make, and held against what they unpack.

mod fidelity;
mod generated;
mod sharing;

use serde_json::Value;

use crate::support::Project;

/// Shell functions. `pack TAG DIR…` makes an image in `../in` with a layer for each folder, or tar.
/// `listing` prints all that a file system holds but for times, with what is hard-linked to what.
const FUNCTIONS: &str = r#"
rootless=$([ "$(id -u)" = 0 ] || echo --rootless)
pack() {
    tag=$1; shift
    [ -d ../in ] || umoci init --layout ../in
    umoci new --image ../in:$tag
    for layer; do
        if [ -d $layer ]; then tar --format=posix --xattrs -C $layer -cf ../layer.tar .; layer=../layer.tar; fi
        umoci raw add-layer --image ../in:$tag $layer
    done
}
unpack() { rm -rf "$2"; umoci raw unpack $rootless --image "$1" "$2"; }
listing() (
    cd "$1"
    find . -mindepth 1 -printf '%p %y %m %U:%G %l\n' | sort
    find . -type f -printf '%p %i\n' | sort | awk '!($2 in first) { first[$2] = $1 } { print $1, first[$2] }'
    find . -type f -exec cksum {} + | sort
    find . \( -type c -o -type b \) -exec stat -c '%n %t:%T' {} + | sort
)
"#;

/// Four files of no package that are each worth a layer.
const BALLAST: &str = "mkdir -p $to; for name in a b c d; do
    echo $name > $to/$name; truncate -s 9000000 $to/$name; done";

impl Project {
    fn with_functions(&self, script: &str) -> String {
        self.sh(&format!("{FUNCTIONS}\n{script}"))
    }

    /// From `../in` to `../out`, under the same tag.
    fn repack(&self, tag: &str, options: &str) -> Value {
        self.json(&format!(
            "dunnage repack oci:../in:{tag} --to oci:../out {options}"
        ))
    }

    /// Leaves the repacked files in `../after`.
    #[track_caller]
    fn assert_unpacks_alike(&self, tag: &str) {
        self.with_functions(&format!(
            "unpack ../in:{tag} ../before; listing ../before > ../before.txt
            unpack ../out:{tag} ../after; listing ../after > ../after.txt
            diff ../before.txt ../after.txt"
        ));
    }
}

fn layers_of(repacked: &Value) -> &[Value] {
    repacked["images"][0]["layers"].as_array().unwrap()
}
