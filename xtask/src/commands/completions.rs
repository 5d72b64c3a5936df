use clap::CommandFactory;
use serde_json::json;

use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    shell: clap_complete::Shell,
}

impl Args {
    pub fn run(&self) -> Output {
        let mut command = crate::Cli::command();
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "dunnage", &mut script);

        let script = String::from_utf8_lossy(&script);
        Output::new(script.as_ref(), json!({"script": script}))
    }
}
