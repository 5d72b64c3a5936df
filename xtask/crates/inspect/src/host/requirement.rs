//! The language of `NVIDIA_REQUIRE_CUDA`, by which NVIDIA's container toolkit refuses a host.
//!
//! Spaces separate alternatives, and commas the terms that must all hold, as in
//! `cuda>=12.4 brand=tesla,driver>=470`. The source is `src/cli/dsl.c` in libnvidia-container.

use std::cmp::Ordering;

use super::{Gpu, Release};
use crate::Target;
use crate::facts::Version;
use crate::gpu::cuda::Driver;

const OPERATOR_SIGNS: [char; 4] = ['<', '>', '=', '!'];

/// The least favourable sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    No,
    /// It turns on something that the profile does not say.
    Unknown,
    Yes,
}

/// The error is a term that the toolkit cannot read. Like the toolkit, this reads no further than
/// it must.
pub fn is_met<'a>(
    requirement: &'a str,
    driver: Option<&Driver>,
    gpu: Option<&Gpu>,
) -> Result<Answer, &'a str> {
    let mut best = None;
    for alternative in requirement.split(' ').filter(|it| !it.is_empty()) {
        let mut worst = Answer::Yes;
        for term in alternative.split(',').filter(|it| !it.is_empty()) {
            worst = worst.min(answer(term, driver, gpu).ok_or(term)?);
            if worst == Answer::No {
                break;
            }
        }
        if worst == Answer::Yes {
            return Ok(worst);
        }
        best = best.max(Some(worst));
    }
    Ok(best.unwrap_or(Answer::Yes))
}

/// The lowest release that it admits by `cuda>=`.
pub fn lowest_cuda(requirement: &str) -> Option<Version> {
    let terms = requirement.split([' ', ',']);
    terms
        .filter_map(|term| Version::parse(term.strip_prefix("cuda>=")?))
        .min()
}

/// `None` for a term that is not well formed.
fn answer(term: &str, driver: Option<&Driver>, gpu: Option<&Gpu>) -> Option<Answer> {
    let (name, rest) = term.split_at(term.find(OPERATOR_SIGNS)?);
    let value = rest.trim_start_matches(OPERATOR_SIGNS);
    let operator = &rest[..rest.len() - value.len()];
    let holds: fn(Ordering) -> bool = match operator {
        "=" => Ordering::is_eq,
        "!=" => Ordering::is_ne,
        "<" => Ordering::is_lt,
        "<=" => Ordering::is_le,
        ">" => Ordering::is_gt,
        ">=" => Ordering::is_ge,
        _ => return None,
    };

    let ordering = match name.to_ascii_lowercase().as_str() {
        "brand" if matches!(operator, "=" | "!=") && !value.is_empty() => {
            let brand = gpu.and_then(|gpu| gpu.brand.as_ref());
            brand.map(|it| it.to_ascii_lowercase().cmp(&value.to_ascii_lowercase()))
        }
        "driver" => {
            let wanted = version(value)?;
            driver.map(|driver| driver.release.numbers().cmp(wanted.numbers()))
        }
        "cuda" => {
            let wanted = major_and_minor(&version(value)?);
            driver.and_then(|driver| driver.compare_cuda(wanted))
        }
        "arch" => {
            let wanted = major_and_minor(&version(value)?);
            gpu.and_then(capability).map(|own| own.cmp(&wanted))
        }
        _ => return None,
    };
    Some(match ordering.map(holds) {
        Some(true) => Answer::Yes,
        Some(false) => Answer::No,
        None => Answer::Unknown,
    })
}

fn version(value: &str) -> Option<Release> {
    let is_dotted = value.chars().all(|c| c.is_ascii_digit() || c == '.');
    value.parse().ok().filter(|_| is_dotted)
}

fn major_and_minor(release: &Release) -> Version {
    let part = |index: usize| release.numbers().get(index).copied().unwrap_or_default();
    Version(part(0), part(1))
}

fn capability(gpu: &Gpu) -> Option<Version> {
    match gpu.arch {
        Target::Sm(number) => Some(Version(number / 10, number % 10)),
        _ => None,
    }
}
