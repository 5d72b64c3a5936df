use std::path::PathBuf;

use dunnage_release::matrix::{Block, Freshness, Matrix, Records, Rules};
use dunnage_store::{Result, progress};
use serde_json::json;

use crate::context::Context;
use crate::output::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// Preflight runs and gate records
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Count only this stamp, or the clean build at this tag. With * at its end, any stamp that starts so
    #[arg(long, value_name = "V")]
    version: Vec<String>,
    /// The rows and columns [default: the project's matrix.toml]
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
    /// Rewrite what is between <!-- matrix:begin --> and <!-- matrix:end --> in this file
    #[arg(long, value_name = "FILE")]
    update: Option<PathBuf>,
    /// With --update: write nothing, and fail if the file is stale
    #[arg(long, requires = "update")]
    check: bool,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let rules = match &self.rules {
            Some(file) => Rules::read(file)?,
            None => Rules::load(Some(
                context
                    .project_if_any()?
                    .unwrap_or(context.folder()?)
                    .root(),
            ))?,
        };
        let matrix = Matrix::new(&rules, Records::read(&self.files)?, &self.version);
        matrix
            .left_out
            .iter()
            .for_each(|reason| progress::note(format!("left out: {reason}")));
        let Some(file) = &self.update else {
            return Ok(Outcome::new(matrix.to_string(), &matrix));
        };

        let block = Block::find(file)?;
        let freshness = if self.check {
            block.check(&matrix)
        } else {
            block.update(&matrix)?
        };
        let text = match freshness {
            Freshness::Current => format!("{} is current", file.display()),
            Freshness::Updated => format!("updated {}", file.display()),
            Freshness::Stale => format!(
                "{matrix}\n{} is stale: without --check, it gets the above",
                file.display()
            ),
        };
        let mut json = json!(matrix);
        json["block"] = json!(freshness);
        Ok(Outcome::new(text, json).passed_if(freshness != Freshness::Stale))
    }
}
