//! The HTTP server: start-up, routes and shutdown.

mod answer;
mod conversation;
mod error;
mod fields;
mod form;
mod native;
mod openai;
mod prompt;
mod request;
mod service;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

use crate::constraint;
use crate::flags::Flags;
use error::{ApiError, ApiResult};
use service::Service;
pub use service::check;

const MAX_BODY_MIB: usize = 16;

/// Tokenising takes up to 50 times a text's size in memory, so few requests may do it at once.
const MAX_BLOCKING_THREADS: usize = 4;

/// Listens at once, and answers 503 until the model is loaded. Returns on a signal, or when the
/// device fails.
pub fn serve(flags: Flags) -> Result<()> {
    let runtime = Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .thread_stack_size(constraint::COMPILER_STACK_BYTES)
        .build()?;
    let result = runtime.block_on(listen(flags));
    runtime.shutdown_background();
    result
}

async fn listen(flags: Flags) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let listener = TcpListener::bind((flags.host.as_str(), flags.port))
        .await
        .with_context(|| format!("cannot listen on {} port {}", flags.host, flags.port))?;
    log::info!("listening on http://{}", listener.local_addr()?);
    // Without this, a token would wait in the kernel until the one before it was acknowledged.
    let listener = listener.tap_io(|connection| {
        let _ = connection.set_nodelay(true);
    });

    let (report, engine_ended) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || report.send(service::load_and_run(&flags)));
    tokio::select! {
        served = axum::serve(listener, routes()) => Ok(served?),
        ended = engine_ended => ended.context("the engine panicked")?,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

fn routes() -> Router {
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
        .fallback(not_found)
        .layer(DefaultBodyLimit::max(MAX_BODY_MIB << 20))
}

async fn not_found(method: Method, uri: Uri) -> ApiError {
    let message = format!("this server has no {method} {}", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, message)
}

fn reply(body: Value) -> Response {
    let headers = [(CONTENT_TYPE, "application/json; charset=utf-8")];
    (headers, body.to_string()).into_response()
}

/// One thread serves every socket, so work that grows with the request runs on another.
async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(ApiError::internal)?
}
