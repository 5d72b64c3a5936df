//! The order of versions, as deb-version(7) gives it.

use std::cmp::Ordering;

pub fn compare(a: &str, b: &str) -> Ordering {
    let pairs = parts(a).into_iter().zip(parts(b));
    let mut orders = pairs.map(|(a, b)| compare_part(a, b));
    orders.find(|it| it.is_ne()).unwrap_or(Ordering::Equal)
}

/// The epoch, the upstream version and the revision.
fn parts(version: &str) -> [&str; 3] {
    let (epoch, rest) = version.split_once(':').unwrap_or(("", version));
    let (upstream, revision) = rest.rsplit_once('-').unwrap_or((rest, ""));
    [epoch, upstream, revision]
}

/// Compares runs of other characters and runs of digits in turn.
fn compare_part(mut a: &str, mut b: &str) -> Ordering {
    while !a.is_empty() || !b.is_empty() {
        let by_text = weights(take_run(&mut a, false)).cmp(weights(take_run(&mut b, false)));
        let by_number = compare_numbers(take_run(&mut a, true), take_run(&mut b, true));
        let order = by_text.then(by_number);
        if order.is_ne() {
            return order;
        }
    }
    Ordering::Equal
}

/// Removes the leading digits from `text`, or else the leading characters that are not digits.
pub fn take_run<'a>(text: &mut &'a str, of_digits: bool) -> &'a str {
    let end = text.find(|c: char| c.is_ascii_digit() != of_digits);
    let (run, rest) = text.split_at(end.unwrap_or(text.len()));
    *text = rest;
    run
}

/// A tilde comes before the end of the text, and letters come before all else.
fn weights(text: &str) -> impl Iterator<Item = i32> {
    let weight = |byte: u8| match byte {
        b'~' => -1,
        _ if byte.is_ascii_alphabetic() => i32::from(byte),
        _ => i32::from(byte) + 256,
    };
    text.bytes().map(weight).chain([0])
}

/// The numbers may be too long for any integer.
fn compare_numbers(a: &str, b: &str) -> Ordering {
    let a = a.trim_start_matches('0');
    let b = b.trim_start_matches('0');
    a.len().cmp(&b.len()).then(a.cmp(b))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn versions_are_ordered_as_dpkg_orders_them() {
        if !dunnage_testkit::have("dpkg") {
            return;
        }
        let versions = "1.0~~ 1.0~rc1 1.0 0:1.0-0 1.00 1.0-1 1.0-1+b1 1.0-1~bpo1 1.0a 1.0+x 1.0.1 \
            1.10 1.9 1:0.1 1-2-3 1.99999999999999999999999";
        for a in versions.split(' ') {
            for b in versions.split(' ') {
                let operator = match compare(a, b) {
                    Ordering::Less => "lt",
                    Ordering::Equal => "eq",
                    Ordering::Greater => "gt",
                };
                let arguments = ["--compare-versions", a, operator, b];
                dunnage_testkit::run(Command::new("dpkg").args(arguments));
            }
        }
    }
}
