//! The loaded model that every endpoint uses.

use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use engine::Shape;
use gguf::Gguf;

use super::error::{ApiError, ApiResult};
use crate::chat::{ChatTemplate, SpecialTokens};
use crate::constraint::GrammarCompiler;
use crate::flags::Flags;
use crate::queue::Queue;
use crate::tokenizer::Tokenizer;
use crate::{batching, devices};

pub struct Service {
    pub name: String,
    pub context: usize,
    pub tokenizer: Tokenizer,
    /// If the model's template cannot be used, only chats fail: a front may render prompts itself.
    pub template: Result<ChatTemplate>,
    pub queue: Queue,
    /// The defaults for a request's `context_shift` and `n_keep`.
    pub context_shift: bool,
    pub keep: i64,
    grammar_compiler: OnceLock<Result<GrammarCompiler>>,
}

impl Service {
    /// It sorts the whole vocabulary, so it is made only when a request needs it.
    pub fn grammar_compiler(&self) -> Result<&GrammarCompiler> {
        let make = || GrammarCompiler::new(&self.tokenizer);
        let compiler = self.grammar_compiler.get_or_init(make);
        compiler.as_ref().map_err(|error| anyhow!("{error:#}"))
    }
}

static SERVICE: OnceLock<Service> = OnceLock::new();

/// An endpoint that takes the service as an argument answers 503 until the model is loaded.
impl<S: Sync> FromRequestParts<S> for &'static Service {
    type Rejection = ApiError;

    async fn from_request_parts(_: &mut Parts, _: &S) -> ApiResult<Self> {
        SERVICE
            .get()
            .ok_or_else(|| ApiError::unavailable("Loading model"))
    }
}

/// Finds what would stop the model from loading on an empty device. It allocates nothing there.
pub fn check(flags: &Flags) -> Result<()> {
    let file = flags.open_model()?;
    let context = flags.context(&Shape::read(&file)?)?;
    Tokenizer::read(&file)?;
    devices::check(flags, &file, context, flags.parallel.get())
}

/// Loads the model, and then runs jobs on this thread until the device fails.
pub fn load_and_run(flags: &Flags) -> Result<()> {
    let file = flags.open_model()?;
    let context = flags.context(&Shape::read(&file)?)?;
    let sequences = flags.parallel.get();

    // Reading a large vocabulary takes a good part of the time that loading the weights does.
    let (language, engine) = std::thread::scope(|scope| {
        let language = scope.spawn(|| read_language(flags, &file));
        let engine = devices::load(flags, &file, context, sequences);
        (language.join().expect("the reader does not panic"), engine)
    });
    let (tokenizer, template) = language?;
    let engine = engine?;
    drop(file);

    let (queue, turns) = Queue::new(flags.max_queue.into(), sequences);
    SERVICE.get_or_init(|| Service {
        name: flags.model_name(),
        context,
        tokenizer,
        template,
        queue,
        context_shift: flags.context_shift,
        keep: flags.keep,
        grammar_compiler: OnceLock::new(),
    });
    log::info!("model loaded, for {sequences} at once with a context of {context} tokens");

    Ok(batching::run(engine, turns)?)
}

fn read_language(flags: &Flags, file: &Gguf) -> Result<(Tokenizer, Result<ChatTemplate>)> {
    let tokenizer = Tokenizer::read(file)?;
    let source = template_source(flags, file)?;
    let is_from_command_line = flags.chat_template.is_some();
    match ChatTemplate::new(source, special_tokens(&tokenizer)) {
        Err(error) if is_from_command_line => Err(error),
        template => Ok((tokenizer, template)),
    }
}

fn template_source<'a>(flags: &'a Flags, file: &'a Gguf) -> Result<&'a str> {
    let in_file = file.get("tokenizer.chat_template")?;
    if let Some(source) = flags.chat_template.as_deref().or(in_file) {
        return Ok(source);
    }
    log::info!("the file has no chat template, so /v1/chat/completions uses ChatML");
    Ok("chatml")
}

fn special_tokens(tokenizer: &Tokenizer) -> SpecialTokens {
    SpecialTokens {
        bos: tokenizer.decode(tokenizer.bos.as_slice()),
        eos: tokenizer.decode(tokenizer.eos.as_slice()),
        adds_bos: tokenizer.added_bos().is_some(),
    }
}
