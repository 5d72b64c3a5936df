//! The verbs.

mod cache;
mod check;
mod completions;
mod copy;
mod deploy;
mod diff;
mod gate;
mod host;
mod image;
mod init;
mod inspect;
mod lock;
mod matrix;
mod payload;
mod repack;
mod rollback;
mod schema;
mod swap;
mod verify;

use dunnage_store::Result;

use crate::context::Context;
use crate::output::Output;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Build a recipe, check it and store it
    Image(image::Args),
    /// The same build, as an archive for a native install
    Payload(payload::Args),
    /// What is in an image, and why is it large?
    Inspect(inspect::Args),
    /// Will it load, and on which GPUs?
    Check(check::Args),
    /// Print this machine's profile, for `check --host`
    Host,
    /// What differs between two images or folders?
    Diff(diff::Args),
    /// Write any image again in layers that follow its packages, so that updates are small
    Repack(repack::Args),
    /// Run the checks and the tests, and bind the result to the digest
    Gate(gate::Args),
    /// Put a new front on a gated image, and write the proof
    Swap(swap::Args),
    /// Trust no cache: rehash every byte and recheck the proof
    Verify(verify::Args),
    /// Move an image, with its evidence, between any two places
    Copy(copy::Args),
    /// Replace a running container or a native install safely
    Deploy(deploy::Args),
    /// Go back to what the last deploy replaced
    Rollback(rollback::Args),
    /// The release matrix, from recorded runs and gates
    Matrix(matrix::Args),
    /// Write first recipes and pins for a Cargo or Go project, or for an image
    Init(init::Args),
    /// Pin everything that the recipes fetch
    Lock(lock::Args),
    /// Show, verify and trim the store
    Cache(cache::Args),
    /// Print the JSON Schema of a kind of recipe
    Schema(schema::Args),
    /// Print completions for a shell
    Completions(completions::Args),
}

impl Verb {
    pub fn run(&self, context: &Context) -> Result<Output> {
        match self {
            Self::Image(args) => args.run(context),
            Self::Payload(args) => args.run(context),
            Self::Inspect(args) => args.run(context),
            Self::Check(args) => args.run(context),
            Self::Host => Ok(host::run()),
            Self::Diff(args) => args.run(context),
            Self::Repack(args) => args.run(context),
            Self::Gate(args) => args.run(context),
            Self::Swap(args) => args.run(context),
            Self::Verify(args) => args.run(context),
            Self::Copy(args) => args.run(context),
            Self::Deploy(args) => args.run(context),
            Self::Rollback(args) => args.run(context),
            Self::Matrix(args) => args.run(context),
            Self::Init(args) => args.run(context),
            Self::Lock(args) => args.run(context),
            Self::Cache(args) => args.run(context),
            Self::Schema(args) => Ok(args.run()),
            Self::Completions(args) => Ok(args.run()),
        }
    }
}
