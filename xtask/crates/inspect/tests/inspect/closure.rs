//! What `closure` takes from a tree.

use dunnage_inspect::closure;

use crate::support::*;

#[test]
fn a_closure_has_every_link_on_the_way_and_nothing_else() {
    let root = Root::empty();
    root.library("/real/libdep.so.1.0", "", &["-Wl,-soname,libdep.so.1"]);
    root.link("/real/libdep.so.1", "libdep.so.1.0");
    root.link("/real/libdep.so", "libdep.so.1");
    root.link("/deps", "real");
    root.library("/lib/libsibling.so", "", &[]);
    root.library("/lib/libunused.so", "", &[]);
    root.library("/lib/libcuda.so.1", "", &[]);
    let flags = [
        "/real/libdep.so.1",
        "/lib/libsibling.so",
        "/lib/libcuda.so.1",
        "-Wl,-soname,libtop.so.2,-rpath,$ORIGIN/../deps",
    ];
    root.library("/lib/libtop.so.2.1", "", &flags);
    root.link("/lib/libtop.so.2", "libtop.so.2.1");

    let tree = root.facts();
    let taken = closure(&tree, "/lib/libtop.so.2.1", &plain()).unwrap();
    assert_eq!(
        Vec::from_iter(taken),
        [
            "/deps",
            "/lib/libsibling.so",
            "/lib/libtop.so.2",
            "/lib/libtop.so.2.1",
            "/real/libdep.so.1",
            "/real/libdep.so.1.0",
        ]
    );
    assert!(closure(&tree, "/lib/libnone.so", &plain()).is_err());
}
