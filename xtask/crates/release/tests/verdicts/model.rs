//! Random gates, swaps and copies between machines and places, with keys and skewed clocks, beside
//! a model that only keeps sets. No sequence may ship a digest with a standing failure in sight.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use dunnage_oci::Reference;
use dunnage_release::Keys;
use dunnage_release::verbs::verify::admit;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::world::{Trial, World, stored};

/// The first two are the stores of two machines, and the others are layouts.
const PLACES: [&str; 4] = ["a", "b", "left", "right"];
const MACHINES: usize = 2;
/// Each version has one digest, whether it is built or swapped.
const VERSIONS: u32 = 3;

type Version = u32;
type Place = usize;

#[derive(Clone, Debug)]
enum Event {
    Gate {
        subject: Version,
        passed: bool,
        saw: BTreeSet<usize>,
        swap_of: BTreeSet<Version>,
    },
    Proof {
        subject: Version,
        base: Version,
    },
}

/// Events are known by their numbers.
#[derive(Default)]
struct Model {
    events: Vec<(Event, bool)>,
    /// What is attached to or enclosed beside each image in each place.
    known: BTreeMap<(Place, Version), BTreeSet<usize>>,
    /// The images that have a name in each place.
    images: BTreeSet<(Place, Version)>,
    swaps: BTreeSet<(Place, Version, Version)>,
}

impl Model {
    fn add(&mut self, event: Event, is_signed: bool) -> usize {
        self.events.push((event, is_signed));
        self.events.len() - 1
    }

    fn learn(&mut self, place: Place, version: Version, events: impl IntoIterator<Item = usize>) {
        self.known
            .entry((place, version))
            .or_default()
            .extend(events);
    }

    /// The trusted events that bear on an image, in the places that a verb looks at.
    fn sight(&self, places: &[Place], version: Version, needs_key: bool) -> BTreeSet<usize> {
        let mut lineage = BTreeSet::from([version]);
        loop {
            let keys = lineage
                .iter()
                .flat_map(|it| places.iter().map(|place| (*place, *it)));
            let mut seen: BTreeSet<_> = keys
                .filter_map(|key| self.known.get(&key))
                .flatten()
                .copied()
                .collect();
            seen.retain(|number| {
                let (Event::Gate { subject, .. } | Event::Proof { subject, .. }, is_signed) =
                    &self.events[*number];
                lineage.contains(subject) && (*is_signed || !needs_key)
            });
            let size = lineage.len();
            for number in &seen {
                match &self.events[*number].0 {
                    Event::Proof { base, .. } => lineage.extend([base]),
                    Event::Gate { swap_of, .. } if needs_key => lineage.extend(swap_of),
                    Event::Gate { .. } => {}
                }
            }
            if lineage.len() == size {
                return seen;
            }
        }
    }

    fn bases(&self, sight: &BTreeSet<usize>) -> BTreeSet<Version> {
        let events = sight.iter().map(|number| &self.events[*number].0);
        let bases = events.filter_map(|event| match event {
            Event::Proof { base, .. } => Some(*base),
            Event::Gate { .. } => None,
        });
        bases.collect()
    }

    fn has_standing_failure(&self, sight: &BTreeSet<usize>, image: Version) -> bool {
        let events = || sight.iter().map(|number| (number, &self.events[*number].0));
        let is_overruled = |failure, failed: Version| {
            events().any(|(_, event)| match event {
                Event::Gate {
                    passed: true,
                    saw,
                    subject,
                    ..
                } => saw.contains(failure) && (failed != image || *subject == image),
                _ => false,
            })
        };
        events().any(|(number, event)| match event {
            Event::Gate {
                passed: false,
                subject,
                ..
            } => !is_overruled(number, *subject),
            _ => false,
        })
    }

    /// A place that is told of a failure keeps all the gates in sight, each under its own subject.
    fn keep_failures(&mut self, place: Place, sight: &BTreeSet<usize>) {
        let gates = sight
            .iter()
            .filter_map(|number| match self.events[*number].0 {
                Event::Gate {
                    subject, passed, ..
                } => Some((*number, subject, passed)),
                Event::Proof { .. } => None,
            });
        let gates: Vec<_> = gates.collect();
        if gates.iter().any(|(_, _, passed)| !passed) {
            for (number, subject, _) in gates {
                self.learn(place, subject, [number]);
            }
        }
    }

    fn has_own_pass(&self, sight: &BTreeSet<usize>, version: Version) -> bool {
        let mut events = sight.iter().map(|number| &self.events[*number].0);
        events.any(
            |it| matches!(it, Event::Gate { passed: true, subject, .. } if *subject == version),
        )
    }
}

#[derive(Clone, Debug)]
struct Step {
    kind: u8,
    machine: Place,
    image: prop::sample::Index,
    version: Version,
    place: Place,
    passes: bool,
    with_key: bool,
    skew_hours: i64,
}

fn step() -> impl Strategy<Value = Step> {
    let choices = (
        0..10_u8,
        0..MACHINES,
        any::<prop::sample::Index>(),
        1..=VERSIONS,
        0..PLACES.len(),
    );
    let gate = (prop::bool::weighted(0.7), any::<bool>(), -3..=3_i64);
    (choices, gate).prop_map(
        |((kind, machine, image, version, place), (passes, with_key, skew_hours))| Step {
            kind,
            machine,
            image,
            version,
            place,
            passes,
            with_key,
            skew_hours,
        },
    )
}

struct Simulation {
    world: World,
    keys: Keys,
    model: RefCell<Model>,
    /// How often each verdict was met, to show that the sequences reach them all.
    tally: RefCell<BTreeMap<&'static str, usize>>,
}

impl Simulation {
    fn reference(&self, place: Place, version: Version) -> Reference {
        match place < MACHINES {
            true => stored(version),
            false => self.world.layout(PLACES[place], version),
        }
    }

    fn keys(&self, with_key: bool) -> &Keys {
        if with_key { &self.keys } else { &Keys::NONE }
    }

    /// The images that a machine can name: those in its store, and those in a layout.
    fn within_reach(&self, machine: Place) -> Vec<(Place, Version)> {
        let images = self.model.borrow().images.clone().into_iter();
        images
            .filter(|(place, _)| *place == machine || *place >= MACHINES)
            .collect()
    }

    fn apply(&self, step: &Step) {
        let reachable = self.within_reach(step.machine);
        if step.kind == 0 || reachable.is_empty() {
            self.world.build(PLACES[step.machine], step.version);
            self.model
                .borrow_mut()
                .images
                .insert((step.machine, step.version));
            return;
        }
        let (place, version) = *step.image.get(&reachable);
        match step.kind {
            1..=3 => self.gate(step, place, version, &|| {}),
            4 => {
                let rival = Step {
                    passes: !step.passes,
                    ..step.clone()
                };
                self.gate(step, place, version, &|| {
                    self.gate(&rival, place, version, &|| {})
                });
            }
            5..=6 => self.swap(step, place, version),
            _ => self.copy(step, place, version),
        }
    }

    fn gate(&self, step: &Step, place: Place, subject: Version, meanwhile: &dyn Fn()) {
        let saw = self
            .model
            .borrow()
            .sight(&[step.machine, place], subject, false);
        let swap_of = self.model.borrow().bases(&saw);
        self.model.borrow_mut().keep_failures(step.machine, &saw);
        let trial = Trial {
            passes: step.passes,
            keys: self.keys(step.with_key),
            skew_hours: step.skew_hours,
            meanwhile,
        };
        self.world
            .gate(PLACES[step.machine], &self.reference(place, subject), trial);

        let mut model = self.model.borrow_mut();
        let passed = step.passes;
        let number = model.add(
            Event::Gate {
                subject,
                passed,
                saw,
                swap_of,
            },
            step.with_key,
        );
        model.learn(step.machine, subject, [number]);
        model.learn(place, subject, [number]);
    }

    fn swap(&self, step: &Step, place: Place, from: Version) {
        // The model knows swaps of an image with a gate of its own, made once on each machine.
        let mut model = self.model.borrow_mut();
        let sight = model.sight(&[step.machine, place], from, step.with_key);
        let is_failed = model.has_standing_failure(&sight, from);
        let is_back = step.version == from || model.bases(&sight).contains(&step.version);
        let is_new = !is_back && model.swaps.insert((step.machine, from, step.version));
        if !is_new || !(is_failed || model.has_own_pass(&sight, from)) {
            return;
        }

        model.keep_failures(step.machine, &sight);
        let gated = self.reference(place, from);
        let swapped = self.world.swap(
            PLACES[step.machine],
            &gated,
            step.version,
            self.keys(step.with_key),
        );
        if is_failed {
            assert!(swapped.is_err(), "a failed image was swapped");
            return;
        }

        let subject = step.version;
        let number = model.add(
            Event::Proof {
                subject,
                base: from,
            },
            step.with_key && swapped.is_ok(),
        );
        model.learn(step.machine, subject, sight.into_iter().chain([number]));
        let result = model.sight(&[step.machine, step.machine], subject, step.with_key);
        model.keep_failures(step.machine, &result);
        if swapped.is_ok() {
            assert!(
                !model.has_standing_failure(&result, subject),
                "a swap made a failed image"
            );
            model.images.insert((step.machine, subject));
            *self.tally.borrow_mut().entry("swapped").or_default() += 1;
        }
    }

    fn copy(&self, step: &Step, from: Place, version: Version) {
        let to = if step.place < MACHINES {
            step.machine
        } else {
            step.place
        };
        let source = self.reference(from, version);
        self.world
            .copy(PLACES[step.machine], &source, &self.reference(to, version));

        let mut model = self.model.borrow_mut();
        let everywhere = model.sight(&[step.machine, from, to], version, false);
        model.keep_failures(step.machine, &everywhere);
        let sight = model.sight(&[step.machine, from], version, false);
        model.keep_failures(step.machine, &sight);
        model.keep_failures(to, &sight);
        model.learn(to, version, sight);
        model.images.insert((to, version));
    }

    /// Asks every machine about every image that it can reach.
    fn compare(&self) {
        for (machine, name) in PLACES[..MACHINES].iter().enumerate() {
            for (place, version) in self.within_reach(machine) {
                for with_key in [false, true] {
                    let image = self.reference(place, version);
                    let keys = self.keys(with_key);
                    let verdict = self.world.verdict(name, &image, keys);
                    *self.tally.borrow_mut().entry(verdict).or_default() += 1;

                    let mut model = self.model.borrow_mut();
                    let sight = model.sight(&[machine, place], version, with_key);
                    let case = format!("{image} on {name}, with key {with_key}: {verdict}");
                    assert_eq!(
                        verdict == "failed",
                        model.has_standing_failure(&sight, version),
                        "{case}"
                    );
                    if verdict == "failed" {
                        model.keep_failures(machine, &sight);
                        assert!(self.world.verify(name, &image, keys).is_err(), "{case}");
                        assert!(
                            admit(&self.world.machine(name), &image, &keys.trust).is_err(),
                            "{case}"
                        );
                    } else if model.has_own_pass(&sight, version) {
                        assert_eq!(verdict, "fit", "{case}");
                    }
                }
            }
        }
    }
}

/// `DUNNAGE_TEST_SEQUENCES` makes it a long one.
#[test]
fn no_sequence_ships_a_digest_with_a_standing_failure_in_sight() {
    if !dunnage_testkit::have("openssl") {
        return;
    }
    let cases = std::env::var("DUNNAGE_TEST_SEQUENCES").map_or(16, |it| it.parse().unwrap());
    let mut runner = TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(13),
        failure_persistence: None,
        max_shrink_iters: 60,
        ..Config::default()
    });

    let tally = RefCell::new(BTreeMap::<&str, usize>::new());
    let outcome = runner.run(&prop::collection::vec(step(), 15..40), |steps| {
        let world = World::new();
        let simulation = Simulation {
            keys: world.keys("key"),
            world,
            model: RefCell::default(),
            tally: tally.take().into(),
        };
        for (number, step) in steps.iter().enumerate() {
            simulation.apply(step);
            if number % 5 == 4 {
                simulation.compare();
            }
        }
        simulation.compare();
        tally.replace(simulation.tally.take());
        Ok(())
    });
    outcome.unwrap();

    let tally = tally.take();
    for wanted in ["fit", "failed", "ungated", "swapped"] {
        assert!(tally.contains_key(wanted), "{tally:?}");
    }
}
