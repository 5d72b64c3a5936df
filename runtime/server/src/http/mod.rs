//! The HTTP server: start-up, routes and shutdown.

mod answer;
mod error;
mod fields;
mod native;
mod openai;
mod request;

use std::sync::OnceLock;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::{DefaultBodyLimit, FromRequestParts};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use engine::Shape;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

use crate::chat::ChatTemplate;
use crate::devices;
use crate::flags::Flags;
use crate::queue::Queue;
use crate::tokenizer::Tokenizer;
use error::{ApiError, ApiResult};

const MAX_BODY_BYTES: usize = 16 << 20;

/// Tokenising takes up to 50 times a text's size in memory, so only so many requests do it at once.
const THREADS_ASIDE: usize = 4;

/// A loaded model.
struct Service {
    name: String,
    context: usize,
    tokenizer: Tokenizer,
    /// A template that cannot be used fails chats alone: a front may render prompts itself.
    template: Result<ChatTemplate>,
    queue: Queue,
}

static SERVICE: OnceLock<Service> = OnceLock::new();

impl<S: Sync> FromRequestParts<S> for &'static Service {
    type Rejection = ApiError;

    async fn from_request_parts(_: &mut Parts, _: &S) -> ApiResult<Self> {
        SERVICE
            .get()
            .ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "Loading model"))
    }
}

/// Listens at once, answers 503 until the model is loaded, and returns on a signal or a failure of the device.
pub fn serve(flags: Flags) -> Result<()> {
    let runtime = Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(THREADS_ASIDE)
        .build()?;
    let result = runtime.block_on(listen(flags));
    runtime.shutdown_background();
    result
}

async fn listen(flags: Flags) -> Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let listener = TcpListener::bind((flags.host.as_str(), flags.port)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {} port {}", flags.host, flags.port))?;
    log::info!("listening on http://{}", listener.local_addr()?);
    // Without this, a token would wait in the kernel until the one before it was acknowledged.
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));

    let (report, engine_ended) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || report.send(load_and_work(&flags)));
    tokio::select! {
        served = axum::serve(listener, routes()) => Ok(served?),
        ended = engine_ended => ended?,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

fn load_and_work(flags: &Flags) -> Result<()> {
    let file = flags.open_model()?;
    let context = flags.context(&Shape::read(&file)?)?;
    let tokenizer = Tokenizer::read(&file)?;
    let source = flags
        .chat_template
        .as_deref()
        .or(file.get("tokenizer.chat_template")?)
        .unwrap_or_else(|| {
            log::warn!(
                "the model has no chat template, so chats use ChatML; --chat-template sets another"
            );
            "chatml"
        });
    let spellings = [tokenizer.bos, tokenizer.eos].map(|token| tokenizer.decode(token.as_slice()));
    let template = match ChatTemplate::new(source, spellings, tokenizer.added_bos().is_some()) {
        Err(error) if flags.chat_template.is_some() => return Err(error),
        template => template,
    };
    if flags.compatibility.context_shift {
        log::warn!("--context-shift has no effect: an answer ends when the context is full");
    }
    let (queue, work) = Queue::new(
        devices::load(flags, &file, context)?,
        flags.max_queue.into(),
    );
    drop(file);
    SERVICE.get_or_init(|| Service {
        name: flags.model_name(),
        context,
        tokenizer,
        template,
        queue,
    });
    log::info!("model loaded, with a context of {context} tokens");
    Ok(work()?)
}

fn routes() -> Router {
    let unknown = async |method: Method, uri: Uri| {
        ApiError::new(
            StatusCode::NOT_FOUND,
            format!("this server has no {method} {}", uri.path()),
        )
    };
    Router::new()
        .route("/health", get(native::health))
        .route("/v1/health", get(native::health))
        .route("/completion", post(native::completion))
        .route("/completions", post(native::completion))
        .route("/tokenize", post(native::tokenize))
        .route("/detokenize", post(native::detokenize))
        .route("/apply-template", post(native::apply_template))
        .route("/models", get(openai::models))
        .route("/v1/models", get(openai::models))
        .route("/v1/completions", post(openai::completion))
        .route("/chat/completions", post(openai::chat))
        .route("/v1/chat/completions", post(openai::chat))
        .fallback(unknown)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

fn reply(body: Value) -> Response {
    (
        [(CONTENT_TYPE, "application/json; charset=utf-8")],
        body.to_string(),
    )
        .into_response()
}

/// Runs work that grows with the request away from the one thread that serves every socket.
async fn aside<T: Send + 'static>(
    work: impl FnOnce() -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
}
