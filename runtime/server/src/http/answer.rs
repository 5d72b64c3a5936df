//! An answer in progress: the engine's tokens as text, until something ends it.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::error::{ApiError, ApiResult};
use super::request::Request;
use super::{Service, aside};
use crate::queue::Event;
use crate::text_stream::TextStream;

#[derive(Clone, PartialEq)]
pub enum Ending {
    /// The model ended its answer.
    Token,
    Stop(String),
    /// The request's limit, or the context, was reached.
    Limit,
}

/// Dropping it cancels the work.
pub struct Answer {
    service: &'static Service,
    events: UnboundedReceiver<Event>,
    text: TextStream,
    preserved: Vec<String>,
    limit: usize,
    pub model: String,
    pub streamed: bool,
    pub prompt_tokens: usize,
    /// Prompt tokens that were already in the cache.
    pub reused: usize,
    pub tokens: Vec<u32>,
    pub ending: Option<Ending>,
    prompt_time: Duration,
    answer_time: Duration,
}

impl Answer {
    /// Joins the queue, reads the request, and returns once the engine has taken it up.
    pub async fn start(
        service: &'static Service,
        read: impl FnOnce() -> ApiResult<Request> + Send + 'static,
    ) -> ApiResult<Self> {
        let full = || {
            ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the queue is full (--max-queue); try again later",
            )
        };
        let place = service.queue.join().ok_or_else(full)?;
        let Request {
            job,
            model,
            stream,
            stops,
            preserved,
        } = aside(read).await?;
        Ok(Self {
            service,
            text: TextStream::new(stops),
            preserved,
            limit: job.limit,
            model,
            streamed: stream,
            prompt_tokens: job.prompt.len(),
            reused: 0,
            tokens: Vec::new(),
            ending: None,
            prompt_time: Duration::ZERO,
            answer_time: Duration::ZERO,
            events: service.queue.start(place, job).await,
        })
    }

    /// The text that the next token releases, which may be empty. `None` once [`Self::ending`] is set.
    async fn next(&mut self) -> ApiResult<Option<String>> {
        while self.ending.is_none() {
            match self.events.recv().await {
                Some(Event::Prompt { reused, elapsed }) => {
                    (self.reused, self.prompt_time) = (reused, elapsed);
                    self.ending = (self.limit == 0).then_some(Ending::Limit);
                }
                Some(Event::Token { token, elapsed }) => {
                    self.answer_time = elapsed;
                    return Ok(Some(self.accept(token)));
                }
                Some(Event::Failed(error)) => return Err(error.into()),
                None => {
                    return Err(ApiError::new(
                        StatusCode::INTERNAL_SERVER_ERROR,
                        "the device failed; see the log",
                    ));
                }
            }
        }
        Ok(None)
    }

    fn accept(&mut self, token: u32) -> String {
        let tokenizer = &self.service.tokenizer;
        let piece = tokenizer.piece(token);
        let shown = !tokenizer.is_control(token)
            || self.preserved.iter().any(|text| text.as_bytes() == piece);
        let (text, stop) = self.text.push(if shown { piece } else { &[] });
        self.tokens.push(token);
        self.ending = match stop {
            Some(stop) => Some(Ending::Stop(stop)),
            None if tokenizer.ends.contains(&token) => Some(Ending::Token),
            None if self.tokens.len() == self.limit => Some(Ending::Limit),
            None => return text,
        };
        self.events.close();
        text + &self.text.finish()
    }

    pub async fn whole(&mut self) -> ApiResult<String> {
        let mut whole = String::new();
        while let Some(text) = self.next().await? {
            whole += &text;
        }
        Ok(whole)
    }

    /// Server-sent events: what `render` makes of each token's text, and then of `None`.
    pub fn stream(
        self,
        render: impl FnMut(&Self, Option<String>) -> String + Send + 'static,
    ) -> Response {
        let events = futures_util::stream::unfold(Some((self, render)), |state| async {
            let (mut answer, mut render) = state?;
            let (events, more) = match answer.next().await {
                Ok(Some(text)) => (render(&answer, Some(text)), true),
                Ok(None) => (render(&answer, None), false),
                Err(error) => (event(error.body()), false),
            };
            Some((
                Ok::<_, Infallible>(events),
                more.then_some((answer, render)),
            ))
        });
        (
            [
                (CONTENT_TYPE, "text/event-stream"),
                (CACHE_CONTROL, "no-cache"),
            ],
            Body::from_stream(events),
        )
            .into_response()
    }

    pub fn filled_context(&self) -> bool {
        self.prompt_tokens + self.tokens.len() == self.service.context
    }

    pub fn timings(&self) -> Value {
        let mut timings = json!({"cache_n": self.reused});
        for (phase, count, time) in [
            ("prompt", self.prompt_tokens - self.reused, self.prompt_time),
            ("predicted", self.tokens.len(), self.answer_time),
        ] {
            let milliseconds = (time.as_secs_f64() * 1e3).max(1e-3);
            timings[format!("{phase}_n")] = count.into();
            timings[format!("{phase}_ms")] = milliseconds.into();
            timings[format!("{phase}_per_token_ms")] = (milliseconds / count.max(1) as f64).into();
            timings[format!("{phase}_per_second")] = (count as f64 * 1e3 / milliseconds).into();
        }
        timings
    }
}

pub fn event(data: impl std::fmt::Display) -> String {
    format!("data: {data}\n\n")
}
