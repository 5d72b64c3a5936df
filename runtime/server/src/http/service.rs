//! The loaded model that every endpoint uses.

use std::sync::OnceLock;

use anyhow::Result;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use engine::Shape;
use gguf::Gguf;

use super::error::{ApiError, ApiResult};
use crate::chat::{ChatTemplate, SpecialTokens};
use crate::devices;
use crate::flags::Flags;
use crate::queue::Queue;
use crate::tokenizer::Tokenizer;

pub struct Service {
    pub name: String,
    pub context: usize,
    pub tokenizer: Tokenizer,
    /// If the model's template cannot be used, only chats fail: a front may render prompts itself.
    pub template: Result<ChatTemplate>,
    pub queue: Queue,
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

/// Loads the model, and then runs jobs on this thread until the device fails.
pub fn load_and_run(flags: &Flags) -> Result<()> {
    let file = flags.open_model()?;
    let context = flags.context(&Shape::read(&file)?)?;
    let tokenizer = Tokenizer::read(&file)?;

    let source = template_source(flags, &file)?;
    let template = ChatTemplate::new(source, special_tokens(&tokenizer));
    let is_from_command_line = flags.chat_template.is_some();
    let template = match template {
        Err(error) if is_from_command_line => return Err(error),
        template => template,
    };
    if flags.compatibility.context_shift {
        log::warn!("--context-shift has no effect: an answer ends when the context is full");
    }

    let engine = devices::load(flags, &file, context, 1)?;
    drop(file);
    let (queue, worker) = Queue::new(engine, flags.max_queue.into());
    SERVICE.get_or_init(|| Service {
        name: flags.model_name(),
        context,
        tokenizer,
        template,
        queue,
    });
    log::info!("model loaded, with a context of {context} tokens");

    Ok(worker.run()?)
}

fn template_source<'a>(flags: &'a Flags, file: &'a Gguf) -> Result<&'a str> {
    let in_file = file.get("tokenizer.chat_template")?;
    if let Some(source) = flags.chat_template.as_deref().or(in_file) {
        return Ok(source);
    }
    log::warn!("the model has no chat template, so chats use ChatML; --chat-template sets another");
    Ok("chatml")
}

fn special_tokens(tokenizer: &Tokenizer) -> SpecialTokens {
    SpecialTokens {
        bos: tokenizer.decode(tokenizer.bos.as_slice()),
        eos: tokenizer.decode(tokenizer.eos.as_slice()),
        adds_bos: tokenizer.added_bos().is_some(),
    }
}
