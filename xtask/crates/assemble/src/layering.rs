//! Divides a payload into layers that follow its packages, so that an update costs what changed.
//!
//! Docker's classic store pulls again every layer above one that changed. So the large and stable
//! come first, and the layers that a small change touches come last. A package that shares a layer
//! finds it by a hash of its name, and so never by its neighbours.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use dunnage_steps::Package;
use dunnage_store::{Digest, Entry, Tree, path};

/// Engines take 127 layers. This leaves room for `layer_limit`, and for images built on this one.
const MOST_LAYERS: usize = 100;
/// What is kept back for each later payload that may hold packages.
const KEPT_FOR_PAYLOAD: usize = 16;
/// With fewer bytes of packages than this, a payload stays one layer.
const WORTH_DIVIDING: u64 = 32_000_000;
/// A package of this many bytes gets a layer of its own.
pub(crate) const LARGE: u64 = 8_000_000;
/// Packages of this many bytes share no layer with smaller ones, and lie below them.
const MEDIUM: u64 = 1_000_000;

/// Files that stay together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Group {
    /// The file at this path, alone.
    Uncompressed(String),
    Package {
        name: Arc<str>,
        is_from_nvidia: bool,
    },
    /// The files of this package that record when it was installed, and so differ in every build.
    Dated(Arc<str>),
    /// What the payload has from elsewhere than packages.
    Own,
    /// What comes with packages and belongs to none, such as indexes and empty folders.
    Unowned,
    /// The program or the application of an image that is repacked.
    Front,
}

impl Group {
    pub fn of(package: &Package) -> Self {
        Self::Package {
            name: package.name.as_str().into(),
            is_from_nvidia: package.is_from_nvidia(),
        }
    }

    fn package(&self) -> Option<Arc<str>> {
        match self {
            Self::Package { name, .. } => Some(name.clone()),
            _ => None,
        }
    }
}

/// By path, for files and links. What is not listed is [`Group::Own`]. A file of several packages
/// goes into the layer of each, or one's layer would depend on whether the other is there.
pub(crate) type Groups = HashMap<String, Vec<Group>>;

/// What becomes one layer, unless it is over the limit.
pub(crate) struct Part<F> {
    pub tree: Tree<F>,
    /// What it holds, if that is not the whole payload.
    pub label: Option<String>,
    pub is_uncompressed: bool,
    /// The names of the packages in it.
    pub packages: Vec<Arc<str>>,
}

impl<F> Part<F> {
    pub fn whole(tree: Tree<F>) -> Self {
        Self {
            tree,
            label: None,
            is_uncompressed: false,
            packages: Vec::new(),
        }
    }
}

/// A layer. They are stacked in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Slot<'a> {
    Uncompressed(&'a str),
    /// These outlast several releases of the frameworks that use them.
    LargeFromNvidia(SizeRank<'a>),
    Large(SizeRank<'a>),
    /// Large packages for which no layer of their own is left.
    Overflow(u8),
    Own,
    Medium(u8),
    Small(u8),
    Dated(u8),
    Rest,
    Front,
}

/// Largest first. It goes by powers of two, so that a new version seldom moves a package.
type SizeRank<'a> = (Reverse<u32>, &'a str);

fn size_rank(name: &str, size: u64) -> SizeRank<'_> {
    (Reverse(size.max(1).ilog2()), name)
}

impl Slot<'_> {
    fn label(&self) -> String {
        match self {
            Self::Uncompressed(file) => path::file_name(file).into(),
            Self::LargeFromNvidia((_, name)) | Self::Large((_, name)) => (*name).into(),
            Self::Overflow(number) => format!("large packages {number}"),
            Self::Own => "its own files".into(),
            Self::Medium(number) => format!("medium packages {number}"),
            Self::Small(number) => format!("small packages {number}"),
            Self::Dated(number) => format!("files with times {number}"),
            Self::Rest => "the rest".into(),
            Self::Front => "the front".into(),
        }
    }
}

/// How many layers a payload may have. `later` says of each payload above it whether that one may
/// hold packages.
pub(crate) fn allowance(layers_below: usize, later: &[bool]) -> usize {
    let left = MOST_LAYERS.saturating_sub(layers_below);
    let with_packages = later.iter().filter(|may| **may).count();
    let left = left.saturating_sub(later.len() - with_packages);
    let fair_share = left / (with_packages + 1);
    fair_share.max(left.saturating_sub(with_packages * KEPT_FOR_PAYLOAD))
}

#[derive(Default)]
struct Members<'a> {
    names: Vec<&'a str>,
    size: u64,
}

pub(crate) fn divide<F: Clone>(
    tree: Tree<F>,
    groups: &Groups,
    size_of: impl Fn(&F) -> u64,
    allowance: usize,
) -> Vec<Part<F>> {
    if groups.is_empty() {
        return vec![Part::whole(tree)];
    }

    let mut members: BTreeMap<&Group, Members> = BTreeMap::new();
    for (name, entry) in tree.iter() {
        let of_entry = match groups.get(name) {
            Some(listed) => listed.as_slice(),
            None if !entry.is_folder() => &[Group::Own],
            None if tree.inside(name).next().is_none() => &[Group::Unowned],
            // It comes with what is inside it.
            None => &[],
        };
        for group in of_entry {
            let members = members.entry(group).or_default();
            members.names.push(name);
            members.size += entry.as_file().map_or(0, &size_of);
        }
    }

    let budget = Budget::new(&members, allowance);
    let mut slots: BTreeMap<Slot, Vec<&Group>> = BTreeMap::new();
    for (group, members) in &members {
        let slot = slot_of(group, members.size, budget.as_ref());
        slots.entry(slot).or_default().push(group);
    }

    let is_divided = slots.len() > 1;
    let part = |(slot, groups): (Slot, Vec<&Group>)| {
        let names = groups.iter().flat_map(|group| &members[group].names);
        Part {
            tree: with_their_folders(&tree, names.copied()),
            label: is_divided.then(|| slot.label()),
            is_uncompressed: matches!(slot, Slot::Uncompressed(_)),
            packages: groups.iter().filter_map(|it| it.package()).collect(),
        }
    };
    slots.into_iter().map(part).collect()
}

/// How a payload's allowance of layers is spent.
struct Budget<'a> {
    /// The number of layers for each of the three sizes of package that share.
    buckets: u8,
    /// The packages that get a layer each, in order.
    alone: Vec<SizeRank<'a>>,
}

impl<'a> Budget<'a> {
    /// `None` if the packages are to stay together.
    fn new(members: &BTreeMap<&'a Group, Members>, allowance: usize) -> Option<Self> {
        // Changing this moves every package that shares, so it has few steps.
        let buckets: u8 = match allowance {
            56.. => 8,
            32.. => 4,
            16.. => 2,
            _ => 1,
        };
        // The two are for `Slot::Own` and `Slot::Rest`.
        let mut taken = 3 * usize::from(buckets) + 2;
        if members.keys().any(|it| matches!(it, Group::Dated(_))) {
            taken += usize::from(buckets);
        }

        let mut total = 0;
        let mut alone = Vec::new();
        for (group, Members { size, .. }) in members {
            match group {
                Group::Package { name, .. } => {
                    total += size;
                    if *size >= LARGE {
                        alone.push(size_rank(name, *size));
                    }
                }
                Group::Dated(_) => total += size,
                Group::Uncompressed(_) | Group::Front => taken += 1,
                Group::Own | Group::Unowned => {}
            }
        }
        alone.sort();
        alone.truncate(allowance.checked_sub(taken)?);
        (total >= WORTH_DIVIDING).then_some(Self { buckets, alone })
    }

    fn bucket_of(&self, name: &str) -> u8 {
        Digest::of(name).as_bytes()[0] % self.buckets
    }
}

fn slot_of<'a>(group: &'a Group, size: u64, budget: Option<&Budget>) -> Slot<'a> {
    let (name, is_from_nvidia, budget) = match (group, budget) {
        (Group::Uncompressed(file), _) => return Slot::Uncompressed(file),
        (Group::Front, _) => return Slot::Front,
        (Group::Dated(name), Some(budget)) => return Slot::Dated(budget.bucket_of(name)),
        (Group::Own, Some(_)) if size >= MEDIUM => return Slot::Own,
        (
            Group::Package {
                name,
                is_from_nvidia,
            },
            Some(budget),
        ) => (name, *is_from_nvidia, budget),
        _ => return Slot::Rest,
    };

    let rank = size_rank(name, size);
    let bucket = budget.bucket_of(name);
    match size {
        ..MEDIUM => Slot::Small(bucket),
        MEDIUM..LARGE => Slot::Medium(bucket),
        _ if !budget.alone.contains(&rank) => Slot::Overflow(bucket),
        _ if is_from_nvidia => Slot::LargeFromNvidia(rank),
        _ => Slot::Large(rank),
    }
}

pub(crate) fn with_their_folders<'a, F: Clone>(
    tree: &Tree<F>,
    names: impl IntoIterator<Item = &'a str>,
) -> Tree<F> {
    let mut entries = BTreeMap::new();
    for name in names {
        for name in [name].into_iter().chain(path::ancestors(name)) {
            let Some(entry) = tree.get(name) else {
                continue;
            };
            if entries.insert(name, entry).is_some() {
                break;
            }
        }
    }
    let owned = |(name, entry): (&str, &Entry<F>)| (name.to_owned(), entry.clone());
    entries.into_iter().map(owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1_000_000;

    type Sizes = BTreeMap<String, u64>;

    fn many(count: usize, size: u64) -> Sizes {
        (0..count)
            .map(|it| (format!("p{it}-{size}"), size))
            .collect()
    }

    /// Each package has one file of its size, and all have one more in common.
    fn layers(packages: &Sizes, allowance: usize) -> Vec<Tree<u64>> {
        let mut tree = Tree::new();
        let mut groups = Groups::new();
        for (name, size) in packages {
            let group = Group::Package {
                name: name.as_str().into(),
                is_from_nvidia: name.starts_with("nvidia"),
            };
            for (file, size) in [
                (format!("/site/{name}/data"), *size),
                ("/site/common".into(), 0),
            ] {
                tree.insert(file.clone(), Entry::file(size, false));
                groups.entry(file).or_default().push(group.clone());
            }
        }
        tree.insert("/empty".into(), Entry::folder());

        let parts = divide(tree.clone(), &groups, |size| *size, allowance);
        let layers: Vec<_> = parts.into_iter().map(|part| part.tree).collect();
        assert_eq!(
            layers.iter().cloned().flatten().collect::<Tree<u64>>(),
            tree
        );
        assert!(layers.len() <= allowance.max(1));
        layers
    }

    fn size<'a>(layers: impl Iterator<Item = &'a Tree<u64>>) -> u64 {
        layers.flat_map(Tree::files).map(|(_, size)| size).sum()
    }

    /// The bytes to pull on the containerd store, and on the classic one.
    fn to_pull(old: &Sizes, name: &str, new_size: u64) -> (u64, u64) {
        let mut new = old.clone();
        new.insert(name.into(), new_size);
        let old = layers(old, MOST_LAYERS);
        let new = layers(&new, MOST_LAYERS);
        let same = old.iter().zip(&new).take_while(|(a, b)| a == b).count();
        let changed = new.iter().filter(|layer| !old.contains(layer));
        (size(changed), size(new[same..].iter()))
    }

    #[test]
    fn a_change_to_one_package_costs_little_more_than_that_package() {
        let mut stack = many(15, MB / 4);
        stack.extend(many(8, 3 * MB));
        stack.extend(many(6, 40 * MB));
        stack.extend([
            ("torch".into(), 1200 * MB),
            ("nvidia-cublas".into(), 600 * MB),
        ]);

        for (name, size) in stack.iter().filter(|(_, size)| **size < LARGE) {
            let (_, on_classic) = to_pull(&stack, name, size + 1);
            assert!(on_classic < 28 * MB);
        }
        assert_eq!(to_pull(&stack, "added", 20 * MB).0, 20 * MB);
        let (changed, on_classic) = to_pull(&stack, "torch", 1201 * MB);
        assert_eq!(changed, 1201 * MB);
        assert!(on_classic < 1500 * MB, "NVIDIA's libraries lie below");
    }

    #[test]
    fn hundreds_of_packages_fit_and_a_change_touches_a_small_share() {
        for (count, size) in [(300, MB / 2), (150, 20 * MB)] {
            let packages = many(count, size);
            let total = count as u64 * size;
            for name in packages
                .keys()
                .map(String::as_str)
                .step_by(17)
                .chain(["added"])
            {
                assert!(to_pull(&packages, name, size + 1).0 < total / 5);
            }
            for allowance in 0..MOST_LAYERS {
                layers(&packages, allowance);
            }
        }
    }

    #[test]
    fn little_data_stays_one_layer() {
        assert_eq!(layers(&many(3, 10 * MB), MOST_LAYERS).len(), 1);
    }

    #[test]
    fn every_payload_gets_layers_however_many_the_lower_ones_take() {
        let later = [true, true, true, true, true, true, true, false];
        let mut used = 20;
        for number in 0..later.len() {
            let allowed = allowance(used, &later[number + 1..]);
            assert!(allowed >= 1);
            used += allowed;
        }
        assert_eq!(used, MOST_LAYERS);
    }
}
