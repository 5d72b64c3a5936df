use std::path::PathBuf;

use dunnage_release::matrix::{Block, Freshness, Matrix, Records};
use dunnage_release::runs::Rules;
use dunnage_store::{Result, progress};
use serde_json::json;

use crate::context::Context;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// Preflight runs, JUnit reports and gate records
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Count only this stamp, or the clean build at this tag. With * at its end, any stamp that
    /// starts so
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
    pub fn run(&self, context: &Context) -> Result<Output> {
        let rules = match &self.rules {
            Some(file) => Rules::read(file)?,
            None => Rules::load(context.project_or_folder()?.root())?,
        };
        let matrix = Matrix::new(&rules, Records::read(&self.files)?, &self.version);
        for reason in &matrix.left_out {
            progress::note(format!("left out: {reason}"));
        }
        let Some(file) = &self.update else {
            return Ok(Output::new(matrix.to_string(), &matrix));
        };

        let block = Block::find(file)?;
        let freshness = match self.check {
            true => block.check(&matrix),
            false => block.update(&matrix)?,
        };
        let file = file.display();
        let text = match freshness {
            Freshness::Current => format!("{file} is current"),
            Freshness::Updated => format!("updated {file}"),
            Freshness::Stale => {
                format!("{matrix}\n{file} is stale: without --check, it gets the above")
            }
        };
        let mut json = json!(matrix);
        json["block"] = json!(freshness);
        Ok(Output::new(text, json).passed_if(freshness != Freshness::Stale))
    }
}
