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
/// An index into [`PLACES`].
type Place = usize;
/// An index into [`Model::events`].
type EventId = usize;

fn is_store(place: Place) -> bool {
    place < MACHINES
}

#[derive(Clone, Debug)]
enum Event {
    Gate {
        subject: Version,
        passed: bool,
        saw: BTreeSet<EventId>,
        swap_of: BTreeSet<Version>,
    },
    Proof {
        subject: Version,
        base: Version,
    },
}

impl Event {
    fn subject(&self) -> Version {
        match self {
            Self::Gate { subject, .. } | Self::Proof { subject, .. } => *subject,
        }
    }

    fn is_pass(&self) -> bool {
        matches!(self, Self::Gate { passed: true, .. })
    }

    fn is_failure(&self) -> bool {
        matches!(self, Self::Gate { passed: false, .. })
    }

    fn saw(&self, other: EventId) -> bool {
        matches!(self, Self::Gate { saw, .. } if saw.contains(&other))
    }
}

#[derive(Default)]
struct Model {
    events: Vec<Event>,
    signed: BTreeSet<EventId>,
    /// What is attached to or enclosed beside each image in each place.
    known: BTreeMap<(Place, Version), BTreeSet<EventId>>,
    /// The images that have a name in each place.
    images: BTreeSet<(Place, Version)>,
    /// The machine, base and result of each swap that was tried.
    swaps: BTreeSet<(Place, Version, Version)>,
}

impl Model {
    fn add(&mut self, event: Event, is_signed: bool) -> EventId {
        let id = self.events.len();
        self.events.push(event);
        if is_signed {
            self.signed.insert(id);
        }
        id
    }

    fn learn(&mut self, place: Place, version: Version, events: impl IntoIterator<Item = EventId>) {
        self.known
            .entry((place, version))
            .or_default()
            .extend(events);
    }

    /// The events that `places` keep beside any of `versions`.
    fn known_in(&self, places: &[Place], versions: &BTreeSet<Version>) -> BTreeSet<EventId> {
        let mut found = BTreeSet::new();
        for ((place, version), events) in &self.known {
            if places.contains(place) && versions.contains(version) {
                found.extend(events);
            }
        }
        found
    }

    /// The trusted events that bear on an image, in the places that a verb looks at.
    fn sight(&self, places: &[Place], version: Version, needs_key: bool) -> BTreeSet<EventId> {
        let mut lineage = BTreeSet::from([version]);
        loop {
            let mut seen = self.known_in(places, &lineage);
            seen.retain(|id| {
                let is_trusted = !needs_key || self.signed.contains(id);
                is_trusted && lineage.contains(&self.events[*id].subject())
            });

            let size_before = lineage.len();
            for id in &seen {
                match &self.events[*id] {
                    Event::Proof { base, .. } => lineage.extend([base]),
                    Event::Gate { swap_of, .. } if needs_key => lineage.extend(swap_of),
                    Event::Gate { .. } => {}
                }
            }
            if lineage.len() == size_before {
                return seen;
            }
        }
    }

    fn bases(&self, sight: &BTreeSet<EventId>) -> BTreeSet<Version> {
        let base_of = |id: &EventId| match self.events[*id] {
            Event::Proof { base, .. } => Some(base),
            Event::Gate { .. } => None,
        };
        sight.iter().filter_map(base_of).collect()
    }

    /// A pass overrules the failures that it saw. Only a pass of `image` itself can overrule a
    /// failure of `image`.
    fn is_overruled(&self, failure: EventId, sight: &BTreeSet<EventId>, image: Version) -> bool {
        let is_own_failure = self.events[failure].subject() == image;
        sight.iter().any(|id| {
            let event = &self.events[*id];
            let may_overrule = !is_own_failure || event.subject() == image;
            may_overrule && event.is_pass() && event.saw(failure)
        })
    }

    fn has_standing_failure(&self, sight: &BTreeSet<EventId>, image: Version) -> bool {
        sight
            .iter()
            .any(|id| self.events[*id].is_failure() && !self.is_overruled(*id, sight, image))
    }

    /// A place that is told of a failure keeps all the gates in sight, each under its own subject.
    fn keep_failures(&mut self, place: Place, sight: &BTreeSet<EventId>) {
        if !sight.iter().any(|id| self.events[*id].is_failure()) {
            return;
        }
        for id in sight {
            if let Event::Gate { subject, .. } = self.events[*id] {
                self.learn(place, subject, [*id]);
            }
        }
    }

    fn has_own_pass(&self, sight: &BTreeSet<EventId>, version: Version) -> bool {
        let mut events = sight.iter().map(|id| &self.events[*id]);
        events.any(|event| event.is_pass() && event.subject() == version)
    }
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Build,
    Gate,
    /// A gate during which another one, with the opposite result, is recorded.
    RacingGates,
    Swap,
    Copy,
}

fn action() -> impl Strategy<Value = Action> {
    (0..10_u8).prop_map(|tenth| match tenth {
        0 => Action::Build,
        1..=3 => Action::Gate,
        4 => Action::RacingGates,
        5..=6 => Action::Swap,
        _ => Action::Copy,
    })
}

#[derive(Clone, Debug)]
struct Step {
    action: Action,
    machine: Place,
    /// Which of the images within the machine's reach it acts on.
    image: prop::sample::Index,
    /// What a build or a swap makes.
    version: Version,
    /// Where a copy goes.
    place: Place,
    passes: bool,
    with_key: bool,
    skew_hours: i64,
}

fn step() -> impl Strategy<Value = Step> {
    let choices = (
        action(),
        0..MACHINES,
        any::<prop::sample::Index>(),
        1..=VERSIONS,
        0..PLACES.len(),
    );
    let gate = (prop::bool::weighted(0.7), any::<bool>(), -3..=3_i64);
    (choices, gate).prop_map(
        |((action, machine, image, version, place), (passes, with_key, skew_hours))| Step {
            action,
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
        if is_store(place) {
            stored(version)
        } else {
            self.world.layout(PLACES[place], version)
        }
    }

    fn keys(&self, with_key: bool) -> &Keys {
        if with_key { &self.keys } else { &Keys::NONE }
    }

    /// The images that a machine can name: those in its store, and those in a layout.
    fn within_reach(&self, machine: Place) -> Vec<(Place, Version)> {
        let images = self.model.borrow().images.clone().into_iter();
        images
            .filter(|(place, _)| *place == machine || !is_store(*place))
            .collect()
    }

    fn apply(&self, step: &Step) {
        let reachable = self.within_reach(step.machine);
        if reachable.is_empty() {
            return self.build(step);
        }

        let (place, version) = *step.image.get(&reachable);
        match step.action {
            Action::Build => self.build(step),
            Action::Gate => self.gate(step, place, version, &|| {}),
            Action::RacingGates => {
                let rival = Step {
                    passes: !step.passes,
                    ..step.clone()
                };
                let meanwhile = || self.gate(&rival, place, version, &|| {});
                self.gate(step, place, version, &meanwhile);
            }
            Action::Swap => self.swap(step, place, version),
            Action::Copy => self.copy(step, place, version),
        }
    }

    fn build(&self, step: &Step) {
        self.world.build(PLACES[step.machine], step.version);
        let mut model = self.model.borrow_mut();
        model.images.insert((step.machine, step.version));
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
        let gate = Event::Gate {
            subject,
            passed: step.passes,
            saw,
            swap_of,
        };
        let id = model.add(gate, step.with_key);
        model.learn(step.machine, subject, [id]);
        model.learn(place, subject, [id]);
    }

    fn swap(&self, step: &Step, place: Place, from: Version) {
        // The model knows swaps of an image with a gate of its own, made once on each machine.
        let mut model = self.model.borrow_mut();
        let sight = model.sight(&[step.machine, place], from, step.with_key);
        let is_failed = model.has_standing_failure(&sight, from);
        let is_back = step.version == from || model.bases(&sight).contains(&step.version);
        let is_new = !is_back && model.swaps.insert((step.machine, from, step.version));
        let has_own_verdict = is_failed || model.has_own_pass(&sight, from);
        if !is_new || !has_own_verdict {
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
        let proof = Event::Proof {
            subject,
            base: from,
        };
        let id = model.add(proof, step.with_key && swapped.is_ok());
        model.learn(step.machine, subject, sight.into_iter().chain([id]));
        let result = model.sight(&[step.machine], subject, step.with_key);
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
        let to = if is_store(step.place) {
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
        for machine in 0..MACHINES {
            for (place, version) in self.within_reach(machine) {
                for with_key in [false, true] {
                    self.compare_verdict(machine, place, version, with_key);
                }
            }
        }
    }

    fn compare_verdict(&self, machine: Place, place: Place, version: Version, with_key: bool) {
        let name = PLACES[machine];
        let image = self.reference(place, version);
        let keys = self.keys(with_key);
        let verdict = self.world.verdict(name, &image, keys);
        *self.tally.borrow_mut().entry(verdict).or_default() += 1;

        let mut model = self.model.borrow_mut();
        let sight = model.sight(&[machine, place], version, with_key);
        let is_failed = model.has_standing_failure(&sight, version);
        let case = format!("{image} on {name}, with key {with_key}: {verdict}");
        assert_eq!(verdict == "failed", is_failed, "{case}");

        if is_failed {
            model.keep_failures(machine, &sight);
            assert!(self.world.verify(name, &image, keys).is_err(), "{case}");
            let admitted = admit(&self.world.machine(name), &image, None, &keys.trust);
            assert!(admitted.is_err(), "{case}");
        } else if model.has_own_pass(&sight, version) {
            assert_eq!(verdict, "fit", "{case}");
        }
    }
}

/// `DUNNAGE_TEST_SEQUENCES` sets how many sequences are tried.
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
