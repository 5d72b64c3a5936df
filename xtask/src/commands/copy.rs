use dunnage_oci::Reference;
use dunnage_release::verbs::copy::{CopyVerdict, copy};
use dunnage_release::{Failure, Verdict};
use dunnage_store::{Result, progress};
use serde_json::json;

use crate::context::Context;
use crate::options::hinted;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "FROM", value_parser = hinted::<Reference>)]
    from: Reference,
    /// With no tag, it takes that of FROM
    #[arg(value_name = "TO", value_parser = hinted::<Reference>)]
    to: Reference,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let copied = copy(context.machine()?, &self.from, &self.to)?;
        let mut json = match &copied.verdict {
            CopyVerdict::OfImage(verdict) => {
                progress::note(sentence(verdict));
                let tested = verdict.tested();
                json!({"digest": copied.digest, "verdict": verdict.word(), "tested": tested})
            }
            CopyVerdict::OfIndex(verdict) => {
                progress::note(verdict.lines().join("\n"));
                verdict.to_json()
            }
        };
        json["written"] = json!([copied.written]);
        Ok(Output::new(
            format!("{}\n{}", copied.written, copied.digest),
            json,
        ))
    }
}

fn sentence(verdict: &Verdict) -> String {
    match verdict {
        Verdict::Fit(gated) => format!("it is gated\n{}", gated.tested()),
        Verdict::Failed(Failure(error)) => {
            format!("warning: {error}; the copy carries that failure")
        }
        Verdict::Ungated(_) => "it has no gate".into(),
    }
}
