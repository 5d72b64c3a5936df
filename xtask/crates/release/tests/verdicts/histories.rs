//! One history for each way in which a failure could be lost.

use dunnage_oci::Reference;
use dunnage_release::Keys;
use dunnage_release::verbs::copy::copy;
use dunnage_testkit::have;
use dunnage_testkit::images::assert_says;
use dunnage_testkit::registry::Registry;

use crate::world::{Trial, World, stored};

const ANYONE: &Keys = &Keys::NONE;

/// Version 1, gated on the machine `a`.
fn gated() -> World {
    let world = World::new();
    world.build("a", 1);
    world.gate("a", &stored(1), Trial::PASS);
    world
}

#[test]
fn a_failure_stands_until_a_gate_that_saw_it_passes_whatever_the_clocks_say() {
    let world = World::new();
    world.build("a", 1);
    let verdict = || world.verdict("a", &stored(1), ANYONE);

    assert_eq!(verdict(), "ungated");

    world.gate("a", &stored(1), Trial::PASS.with_skew(5));
    assert_eq!(verdict(), "fit");
    world.gate("a", &stored(1), Trial::FAIL);
    assert_eq!(verdict(), "failed");
    let last = world.gate("a", &stored(1), Trial::PASS.with_skew(-5));
    assert_eq!(last.overruled, 1);
    assert_eq!(
        world.verify("a", &stored(1), ANYONE).unwrap().gate,
        Some(last.digest)
    );
}

#[test]
fn a_pass_does_not_overrule_a_failure_that_came_while_it_ran() {
    let world = gated();
    let meanwhile = &|| drop(world.gate("a", &stored(1), Trial::FAIL));
    let slow_pass = Trial {
        meanwhile,
        ..Trial::PASS
    };
    world.gate("a", &stored(1), slow_pass);
    assert_eq!(world.verdict("a", &stored(1), ANYONE), "failed");
}

#[test]
fn a_failure_of_any_ancestor_reaches_a_swap_through_every_kind_of_place() {
    let Some(registry) = Registry::distribution() else {
        return;
    };
    let world = gated();
    world.swap("a", &stored(1), 2, ANYONE).unwrap();
    world.gate("a", &stored(2), Trial::PASS);
    world.swap("a", &stored(2), 3, ANYONE).unwrap();
    world.gate("a", &stored(1), Trial::FAIL);

    let places: [Reference; 3] = [
        world.layout("layout", 3),
        Reference::OciArchive(world.path("3.tar"), None),
        format!("docker://{}/demo:3", registry.host)
            .parse()
            .unwrap(),
    ];
    let mut from = stored(3);
    for (hop, place) in places.into_iter().enumerate() {
        let sender = if hop == 0 {
            "a".into()
        } else {
            format!("sender-{hop}")
        };
        world.copy(&sender, &from, &place);
        assert_says(
            world.verify("stranger", &place, ANYONE),
            &["is a swap", "failed"],
        );
        from = place;
    }

    // A gate of the swap itself saw that failure, and has tested the same payload.
    assert_eq!(world.gate("b", &from, Trial::PASS).overruled, 1);
    world.verify("stranger", &from, ANYONE).unwrap();
    assert_eq!(world.verdict("a", &stored(1), ANYONE), "failed");
}

#[test]
fn a_failure_that_only_the_store_knows_counts_and_is_carried() {
    let world = gated();
    let before = world.layout("before", 1);
    world.copy("a", &stored(1), &before);
    world.gate("a", &stored(1), Trial::FAIL);
    assert_eq!(world.verdict("stranger", &before, ANYONE), "fit");
    assert_says(
        world.swap("a", &before, 2, ANYONE),
        &["failed its last gate"],
    );

    let after = world.layout("after", 1);
    world.copy("a", &before, &after);
    assert_eq!(world.verdict("stranger", &after, ANYONE), "failed");
}

#[test]
fn swapping_from_another_image_does_not_shed_a_failure() {
    let world = gated();
    world.build("a", 2);
    world.gate("a", &stored(2), Trial::PASS);
    world.swap("a", &stored(1), 3, ANYONE).unwrap();
    world.gate("a", &stored(1), Trial::FAIL);
    assert_says(
        world.swap("a", &stored(2), 3, ANYONE),
        &["failed its last gate"],
    );
}

#[test]
fn only_what_the_key_signed_passes_fails_or_overrules() {
    if !have("openssl") {
        return;
    }
    let world = gated();
    let keys = &world.keys("ours");
    let other_keys = &world.keys("theirs");
    let verdict = || world.verdict("a", &stored(1), keys);
    assert_eq!(verdict(), "ungated");

    world.gate("a", &stored(1), Trial::PASS.signed_by(keys));
    world.gate("a", &stored(1), Trial::FAIL);
    assert_eq!(verdict(), "fit");
    world.gate("a", &stored(1), Trial::FAIL.signed_by(keys));
    world.gate("a", &stored(1), Trial::PASS);
    world.gate("a", &stored(1), Trial::PASS.signed_by(other_keys));
    assert_eq!(verdict(), "failed");
}

#[test]
fn a_gate_that_is_damaged_or_gone_counts_as_a_failure() {
    for damage_the_manifest in [false, true] {
        let world = gated();
        let failed = world.gate("a", &stored(1), Trial::FAIL).digest;
        let machine = world.machine("a");
        let manifest = std::fs::read(machine.store().blob_path(failed)).unwrap();
        let statement = dunnage_oci::Manifest::parse(&manifest).unwrap().layers[0].digest;
        let lost = if damage_the_manifest {
            failed
        } else {
            statement
        };
        std::fs::remove_file(machine.store().blob_path(lost)).unwrap();

        assert_says(world.verify("a", &stored(1), ANYONE), &["cannot be read"]);
        let copied = copy(&machine, &stored(1), &world.layout("out", 1));
        assert!(copied.is_err(), "a copy would leave it behind");
        world.gate("a", &stored(1), Trial::PASS);
        world.copy("a", &stored(1), &world.layout("out", 1));
        world
            .verify("stranger", &world.layout("out", 1), ANYONE)
            .unwrap();
    }
}

#[test]
fn swapping_back_neither_clears_a_failure_nor_passes_one_up() {
    let world = gated();
    world.swap("a", &stored(1), 2, ANYONE).unwrap();
    world.gate("a", &stored(2), Trial::PASS);
    world.swap("a", &stored(2), 1, ANYONE).unwrap();
    world.gate("a", &stored(2), Trial::FAIL);
    assert_eq!(world.verdict("a", &stored(1), ANYONE), "fit");

    world.gate("a", &stored(1), Trial::FAIL);
    world.gate("a", &stored(2), Trial::PASS);
    assert_says(
        world.swap("a", &stored(2), 1, ANYONE),
        &["failed its last gate"],
    );
    assert_eq!(world.verdict("a", &stored(1), ANYONE), "failed");
}

#[test]
fn a_failure_that_came_with_a_swap_counts_for_its_base_there_and_in_the_store() {
    let world = gated();
    let base = world.layout("out", 1);
    let elsewhere = world.layout("elsewhere", 1);
    world.copy("a", &stored(1), &base);
    world.copy("a", &stored(1), &elsewhere);
    world.swap("a", &stored(1), 2, ANYONE).unwrap();
    world.gate("a", &stored(1), Trial::FAIL);
    world.copy("a", &stored(2), &world.layout("out", 2));
    assert_eq!(world.verdict("stranger", &base, ANYONE), "failed");

    assert_eq!(world.verdict("b", &elsewhere, ANYONE), "fit");
    assert!(world.verify("b", &world.layout("out", 2), ANYONE).is_err());
    assert_eq!(world.verdict("b", &elsewhere, ANYONE), "failed");
}

#[test]
fn a_signed_failure_reaches_a_signed_swap_whose_proof_is_not_signed() {
    if !have("openssl") {
        return;
    }
    let world = gated();
    let keys = &world.keys("key");
    world.swap("a", &stored(1), 2, ANYONE).unwrap();
    world.gate("a", &stored(2), Trial::PASS.signed_by(keys));
    world.gate("a", &stored(1), Trial::FAIL.signed_by(keys));
    world.copy("a", &stored(2), &world.layout("out", 2));
    assert_eq!(
        world.verdict("stranger", &world.layout("out", 2), keys),
        "failed"
    );
}

#[test]
fn a_gated_swap_can_be_copied_after_its_base_is_gone() {
    let world = gated();
    let base = world.layout("base", 1);
    world.copy("a", &stored(1), &base);
    world.swap("b", &base, 2, ANYONE).unwrap();
    world.build("b", 2);
    world.gate("b", &stored(2), Trial::PASS);
    std::fs::remove_dir_all(world.path("base")).unwrap();

    world.copy("b", &stored(2), &world.layout("out", 2));
    world
        .verify("stranger", &world.layout("out", 2), ANYONE)
        .unwrap();
}
