//! The OpenAI-compatible endpoints.

use axum::response::Response;
use serde_json::{Value, json};

use super::answer::{Answer, Ending, Progress, message_fields, server_sent_event};
use super::error::ApiResult;
use super::fields::Fields;
use super::request::Request;
use super::{Service, conversation, reply};
use crate::markup::Parts;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Chat,
    Text,
}

pub async fn models(service: &'static Service) -> Response {
    let model = json!({"id": service.name, "object": "model", "created": 0, "owned_by": "local"});
    reply(json!({"object": "list", "data": [model]}))
}

pub async fn chat(service: &'static Service, fields: Fields) -> ApiResult<Response> {
    complete(service, Kind::Chat, fields).await
}

pub async fn completion(service: &'static Service, fields: Fields) -> ApiResult<Response> {
    complete(service, Kind::Text, fields).await
}

async fn complete(
    service: &'static Service,
    kind: Kind,
    mut fields: Fields,
) -> ApiResult<Response> {
    let stream_options = fields.take("stream_options")?.unwrap_or_default();
    let include_usage = Fields::new(stream_options).flag("include_usage", false)?;
    let read = move || {
        let prompt = match kind {
            Kind::Chat => {
                let (prompt, tags) = conversation::render(service, &mut fields)?;
                fields.set("tags", json!(tags));
                prompt.into()
            }
            Kind::Text => fields.require("prompt")?,
        };
        Request::read(service, prompt, fields)
    };
    let mut answer = Answer::start(service, read).await?;

    let mut completion = Completion::new(kind, include_usage);
    if answer.streamed {
        return Ok(answer.stream(move |answer, progress| completion.events(answer, progress)));
    }
    let said = answer.whole().await?;
    Ok(reply(completion.whole(&answer, &said.parts)))
}

/// Writes one answer in OpenAI's format, whole or as a stream of chunks.
struct Completion {
    kind: Kind,
    id: String,
    created: i64,
    /// Whether a stream ends with a chunk that counts the tokens.
    include_usage: bool,
    has_sent_role: bool,
}

impl Completion {
    fn new(kind: Kind, include_usage: bool) -> Self {
        Self {
            kind,
            id: format!("chatcmpl-{:032x}", fastrand::u128(..)),
            created: chrono::Utc::now().timestamp(),
            include_usage,
            has_sent_role: false,
        }
    }

    fn whole(&self, answer: &Answer, parts: &Parts) -> Value {
        let mut message = message_fields(parts);
        message["role"] = "assistant".into();
        let choice = self.choice("message", message, Some(finish_reason(answer)));
        with_usage(self.body(answer, &[choice]), answer)
    }

    fn events(&mut self, answer: &Answer, progress: Progress) -> String {
        let mut events = String::new();
        if self.kind == Kind::Chat && !self.has_sent_role {
            let role = json!({"role": "assistant", "content": ""});
            events += &server_sent_event(self.chunk(answer, role, None));
            self.has_sent_role = true;
        }

        match progress {
            Progress::Said(said) if said.parts.is_empty() => {}
            Progress::Said(said) => {
                let delta = message_fields(&said.parts);
                events += &server_sent_event(self.chunk(answer, delta, None));
            }
            Progress::Finished => events += &self.closing_events(answer),
        }
        events
    }

    fn closing_events(&self, answer: &Answer) -> String {
        let mut last = self.chunk(answer, json!({}), Some(finish_reason(answer)));
        last["timings"] = answer.timings();

        let mut events = server_sent_event(last);
        if self.include_usage {
            events += &server_sent_event(with_usage(self.body(answer, &[]), answer));
        }
        events + &server_sent_event("[DONE]")
    }

    fn chunk(&self, answer: &Answer, delta: Value, finish_reason: Option<&str>) -> Value {
        self.body(answer, &[self.choice("delta", delta, finish_reason)])
    }

    /// A chat's choice holds `message` under `key`. A plain completion's holds only its text.
    fn choice(&self, key: &str, message: Value, finish_reason: Option<&str>) -> Value {
        let mut choice = json!({"index": 0, "finish_reason": finish_reason});
        match self.kind {
            Kind::Chat => choice[key] = message,
            Kind::Text => choice["text"] = message["content"].as_str().unwrap_or_default().into(),
        }
        choice
    }

    fn body(&self, answer: &Answer, choices: &[Value]) -> Value {
        let object = match self.kind {
            Kind::Chat if answer.streamed => "chat.completion.chunk",
            Kind::Chat => "chat.completion",
            Kind::Text => "text_completion",
        };
        json!({
            "id": self.id,
            "object": object,
            "created": self.created,
            "model": answer.model,
            "choices": choices,
        })
    }
}

fn finish_reason(answer: &Answer) -> &'static str {
    match answer.ending {
        Some(Ending::Limit) => "length",
        _ if answer.has_called_a_tool => "tool_calls",
        _ => "stop",
    }
}

fn with_usage(mut body: Value, answer: &Answer) -> Value {
    body["usage"] = json!({
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.tokens.len(),
        "total_tokens": answer.prompt_tokens + answer.tokens.len(),
        "prompt_tokens_details": {"cached_tokens": answer.reused},
    });
    body["timings"] = answer.timings();
    body
}
