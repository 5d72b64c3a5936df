use dunnage_oci::Reference;
use dunnage_release::verbs::copy::copy;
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
        let (verdict, tested) = match &copied.verdict {
            Verdict::Fit(gated) => {
                progress::note(format!("it is gated\n{}", gated.tested()));
                ("fit", Some(gated.tested()))
            }
            Verdict::Failed(Failure(error)) => {
                progress::note(format!("warning: {error}; the copy carries that failure"));
                ("failed", None)
            }
            Verdict::Ungated(_) => {
                progress::note("it has no gate");
                ("ungated", None)
            }
        };

        let json = json!({
            "digest": copied.digest,
            "written": [copied.written],
            "verdict": verdict,
            "tested": tested,
        });
        Ok(Output::new(
            format!("{}\n{}", copied.written, copied.digest),
            json,
        ))
    }
}
