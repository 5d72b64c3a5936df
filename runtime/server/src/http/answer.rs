//! An answer in progress: the engine's tokens as text, until something ends it.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::error::{ApiError, ApiResult};
use super::request::Request;
use super::{Service, run_blocking};
use crate::markup::{Divider, Parts};
use crate::queue::Event;
use crate::text_stream::TextStream;

/// Rates are divided by the time taken, so it is never reported as less than this.
const MIN_MILLISECONDS: f64 = 1e-3;

pub enum Ending {
    /// The model ended its answer.
    EndToken,
    StopSequence(String),
    /// The request's limit, or the context, was reached.
    Limit,
}

/// What an answer reports as it goes.
pub enum Progress {
    /// What one more token released, which may be nothing.
    Said(Said),
    Finished,
}

#[derive(Default)]
pub struct Said {
    /// As the model wrote it, with its tags.
    pub text: String,
    pub parts: Parts,
}

/// Dropping it cancels the work.
pub struct Answer {
    service: &'static Service,
    events: UnboundedReceiver<Event>,
    text: TextStream,
    pub divider: Divider,
    markers: Vec<String>,
    limit: usize,
    pub model: String,
    pub streamed: bool,
    pub prompt_tokens: usize,
    /// Prompt tokens that were already in the cache.
    pub reused: usize,
    pub tokens: Vec<u32>,
    pub has_called_a_tool: bool,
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
        let Some(place) = service.queue.join() else {
            return Err(ApiError::unavailable(
                "the queue is full (--max-queue); try again later",
            ));
        };
        let request = run_blocking(read).await?;
        let limit = request.job.limit;
        let prompt_tokens = request.job.prompt.len();
        let events = service.queue.start(place, request.job).await;

        Ok(Self {
            service,
            events,
            text: TextStream::new(request.stops),
            divider: request.divider,
            markers: request.markers,
            limit,
            model: request.model,
            streamed: request.stream,
            prompt_tokens,
            reused: 0,
            tokens: Vec::new(),
            has_called_a_tool: false,
            ending: None,
            prompt_time: Duration::ZERO,
            answer_time: Duration::ZERO,
        })
    }

    async fn next(&mut self) -> ApiResult<Progress> {
        while self.ending.is_none() {
            let Some(event) = self.events.recv().await else {
                return Err(ApiError::internal("the device failed; see the log"));
            };
            match event {
                Event::Prompt { reused, elapsed } => {
                    self.reused = reused;
                    self.prompt_time = elapsed;
                    if self.limit == 0 {
                        self.ending = Some(Ending::Limit);
                    }
                }
                Event::Token { token, elapsed } => {
                    self.answer_time = elapsed;
                    let text = self.accept(token);
                    let parts = self.divider.push(&text, self.ending.is_some());
                    self.has_called_a_tool |= !parts.calls.is_empty();
                    return Ok(Progress::Said(Said { text, parts }));
                }
                Event::Failed(error) => return Err(error.into()),
            }
        }
        Ok(Progress::Finished)
    }

    /// Adds a token to the answer, and returns the text that can be sent.
    fn accept(&mut self, token: u32) -> String {
        self.tokens.push(token);
        let bytes = self.visible_bytes(token);
        let (text, stop) = self.text.push(bytes);

        let ending = if let Some(stop) = stop {
            Ending::StopSequence(stop)
        } else if self.service.tokenizer.end_tokens.contains(&token) {
            Ending::EndToken
        } else if self.tokens.len() == self.limit {
            Ending::Limit
        } else {
            return text;
        };
        self.ending = Some(ending);
        // The engine knows nothing of stop sequences, and stops when it finds the channel closed.
        self.events.close();
        text + &self.text.finish()
    }

    /// A control token is left out of the text, unless the request is looking for it.
    fn visible_bytes(&self, token: u32) -> &'static [u8] {
        let tokenizer = &self.service.tokenizer;
        let piece = tokenizer.piece(token);
        let spells_it = |marker: &String| marker.contains(&*String::from_utf8_lossy(piece));
        let is_hidden = tokenizer.end_tokens.contains(&token)
            || (tokenizer.is_control(token) && !self.markers.iter().any(spells_it));
        if is_hidden { &[] } else { piece }
    }

    pub async fn whole(&mut self) -> ApiResult<Said> {
        let mut whole = Said::default();
        while let Progress::Said(said) = self.next().await? {
            whole.text += &said.text;
            whole.parts.append(said.parts);
        }
        Ok(whole)
    }

    /// Replies with the server-sent events that `render` makes of the answer's progress.
    pub fn stream(
        self,
        render: impl FnMut(&Self, Progress) -> String + Send + 'static,
    ) -> Response {
        // The state becomes `None` with the last event, which ends the stream.
        let events = futures_util::stream::unfold(Some((self, render)), |state| async {
            let (mut answer, mut render) = state?;
            let mut events = String::new();
            let mut has_more = true;
            // Tokens that are already waiting go out in one write.
            while has_more && (events.is_empty() || !answer.events.is_empty()) {
                let progress = answer.next().await;
                has_more = matches!(progress, Ok(Progress::Said(_)));
                events += &match progress {
                    Ok(progress) => render(&answer, progress),
                    Err(error) => server_sent_event(error.body()),
                };
            }
            let next_state = has_more.then_some((answer, render));
            Some((Ok::<_, Infallible>(events), next_state))
        });

        let headers = [
            (CONTENT_TYPE, "text/event-stream"),
            (CACHE_CONTROL, "no-cache"),
        ];
        (headers, Body::from_stream(events)).into_response()
    }

    pub fn filled_context(&self) -> bool {
        self.prompt_tokens + self.tokens.len() >= self.service.context
    }

    pub fn timings(&self) -> Value {
        let evaluated = self.prompt_tokens - self.reused;
        let generated = self.tokens.len();
        let mut timings = json!({"cache_n": self.reused});
        add_timing(&mut timings, "prompt", evaluated, self.prompt_time);
        add_timing(&mut timings, "predicted", generated, self.answer_time);
        timings
    }
}

fn add_timing(timings: &mut Value, phase: &str, tokens: usize, time: Duration) {
    let milliseconds = (time.as_secs_f64() * 1e3).max(MIN_MILLISECONDS);
    let per_token = milliseconds / tokens.max(1) as f64;
    let per_second = tokens as f64 * 1e3 / milliseconds;
    timings[format!("{phase}_n")] = tokens.into();
    timings[format!("{phase}_ms")] = milliseconds.into();
    timings[format!("{phase}_per_token_ms")] = per_token.into();
    timings[format!("{phase}_per_second")] = per_second.into();
}

pub fn server_sent_event(data: impl std::fmt::Display) -> String {
    format!("data: {data}\n\n")
}

/// The parts as the fields of one of OpenAI's messages.
pub fn message_fields(parts: &Parts) -> Value {
    let mut fields = json!({"content": parts.content});
    if !parts.thinking.is_empty() {
        fields["reasoning_content"] = parts.thinking.as_str().into();
    }
    if !parts.calls.is_empty() {
        let calls = parts.calls.iter().enumerate();
        fields["tool_calls"] = calls.map(|(index, call)| call.to_openai(index)).collect();
    }
    fields
}
