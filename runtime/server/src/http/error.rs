//! Errors in the shape that llama-server and OpenAI's clients share.

use std::fmt::Display;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type ApiResult<T> = Result<T, ApiError>;

pub struct ApiError {
    status: StatusCode,
    kind: &'static str,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let kind = match status {
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable_error",
            _ if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        Self {
            status,
            kind,
            message: format!("{message:#}"),
        }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn unsupported(field: &str) -> Self {
        Self::invalid(format!(
            "{field:?} is not supported by this server; leave it out"
        ))
    }

    pub fn beyond_context(tokens: impl Display, context: usize) -> Self {
        let message = format!(
            "request ({tokens} tokens) exceeds the available context size ({context} tokens); \
             shorten it, or raise the context (--ctx-size, or num_ctx in Ollama's API)"
        );
        Self {
            kind: "exceed_context_size_error",
            ..Self::invalid(message)
        }
    }

    pub fn body(&self) -> Value {
        json!({
            "error": {
                "code": self.status.as_u16(),
                "message": self.message,
                "type": self.kind,
            },
        })
    }
}

impl From<engine::Error> for ApiError {
    fn from(error: engine::Error) -> Self {
        match error {
            engine::Error::Input(_) => Self::invalid(error),
            _ => Self::internal(error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, super::reply(self.body())).into_response()
    }
}
