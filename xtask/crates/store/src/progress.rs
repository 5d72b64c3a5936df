//! Progress on stderr. Bars are drawn only on a terminal; notes are always printed.

use std::io::Write;
use std::sync::LazyLock;
use std::time::Duration;

pub use indicatif::ProgressBar;
use indicatif::{MultiProgress, ProgressFinish, ProgressStyle};

use crate::text;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Prints a line above the bars.
pub fn note(line: impl AsRef<str>) {
    let line = text::printable_lines(line.as_ref());
    // A closed stderr is no reason to stop a build.
    let _ = BARS.suspend(|| writeln!(std::io::stderr(), "{line}"));
}

/// A bar that counts bytes, and disappears when dropped.
pub fn bytes(label: &str, total: u64) -> ProgressBar {
    let template = "{msg:44!} {wide_bar} {decimal_bytes:>10} / {decimal_total_bytes:<10}";
    show(ProgressBar::new(total), template, label)
}

/// A spinner for work of unknown length.
pub fn waiting(label: &str) -> ProgressBar {
    let template = "{spinner} {msg} ({elapsed})";
    let spinner = show(ProgressBar::new_spinner(), template, label);
    spinner.enable_steady_tick(Duration::from_millis(120));
    spinner
}

fn show(bar: ProgressBar, template: &str, label: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates above are valid");
    BARS.add(bar)
        .with_style(style)
        .with_message(text::printable(label))
        .with_finish(ProgressFinish::AndClear)
}
