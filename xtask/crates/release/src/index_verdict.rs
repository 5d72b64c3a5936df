//! An index is fit to ship when each of its images is, by that image's own [`verdict`].
//!
//! No gate is ever about an index. So no platform can pass on the tests of another.

use dunnage_oci::{Opened, OpenedIndex, Platform, Reference};
use dunnage_store::{Digest, Error, Result};
use serde_json::{Value, json};

use crate::{Failure, Machine, Trust, Verdict, verdict};

pub struct IndexVerdict {
    pub digest: Digest,
    pub platforms: Vec<PlatformVerdict>,
    /// What is wrong with the index itself.
    defect: Option<Error>,
}

pub struct PlatformVerdict {
    pub platform: Platform,
    pub digest: Digest,
    pub verdict: Verdict,
}

impl IndexVerdict {
    /// From all that is known beside the index, in the store and at the `destinations`.
    pub(crate) fn of(
        machine: &Machine,
        index: &OpenedIndex,
        destinations: &[Reference],
        trust: &Trust,
    ) -> Result<Self> {
        let mut platforms = Vec::new();
        for opened in &index.images {
            let history = machine.history(opened, None, destinations, trust)?;
            platforms.push(PlatformVerdict {
                platform: opened.image.platform().clone(),
                digest: opened.image.digest(),
                verdict: verdict(&history)?,
            });
        }
        Ok(Self {
            digest: index.digest(),
            platforms,
            defect: index.require_sound().err(),
        })
    }

    pub fn is_fit(&self) -> bool {
        let is_fit = |one: &PlatformVerdict| matches!(one.verdict, Verdict::Fit(_));
        self.defect.is_none() && self.platforms.iter().all(is_fit)
    }

    /// The worst [`Verdict::word`] among its images.
    pub fn word(&self) -> &'static str {
        let has_failed = |one: &PlatformVerdict| matches!(one.verdict, Verdict::Failed(_));
        if self.platforms.iter().any(has_failed) {
            "failed"
        } else if self.is_fit() {
            "fit"
        } else {
            "ungated"
        }
    }

    /// The verdict on the whole, then each platform's with what was tested there.
    pub fn lines(&self) -> Vec<String> {
        let index = self.digest.short();
        let mut lines = vec![match self.is_fit() {
            true => format!("every platform of the index {index} is gated"),
            false => format!("the index {index} is NOT fit to ship"),
        }];
        lines.extend(self.defect.iter().map(|error| format!("  {error}")));
        for one in &self.platforms {
            let platform = &one.platform;
            match &one.verdict {
                Verdict::Fit(gated) => {
                    lines.push(format!("  {platform}: gated"));
                    let tested = gated.tested().lines();
                    lines.extend(tested.iter().map(|line| format!("    {line}")));
                }
                Verdict::Failed(Failure(error)) | Verdict::Ungated(error) => {
                    lines.push(format!("  {platform}: {error}"));
                }
            }
        }
        lines
    }

    pub fn to_json(&self) -> Value {
        let images = self.platforms.iter().map(|one| {
            json!({
                "platform": one.platform.to_string(),
                "digest": one.digest,
                "verdict": one.verdict.word(),
                "tested": one.verdict.tested(),
            })
        });
        json!({"digest": self.digest, "verdict": self.word(), "images": Value::from_iter(images)})
    }
}

/// If an image of `index` is refused for want of a gate, says how to gate that platform. A plain
/// `gate` would test this machine's again.
pub(crate) fn suggest_gating(
    error: &mut Error,
    machine: &Machine,
    index: &Reference,
    opened: &Opened,
    trust: &Trust,
) {
    let history = machine.history(opened, None, &[], trust);
    if let Ok(Verdict::Ungated(_)) = history.and_then(|history| verdict(&history)) {
        let platform = opened.image.platform();
        error.hint = Some(format!(
            "each platform needs its own gate: `dunnage gate {index} --platform {platform}`"
        ));
    }
}
