//! The OpenAI-compatible endpoints.

use axum::response::Response;
use serde_json::{Value, json};

use super::answer::{Answer, Ending, event};
use super::error::ApiResult;
use super::fields::Fields;
use super::request::{self, Request};
use super::{Service, reply};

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
    let include_usage =
        Fields(fields.take("stream_options")?.unwrap_or_default()).flag("include_usage", false)?;
    let read = move || {
        let prompt = match kind {
            Kind::Chat => request::chat_prompt(service, &mut fields)?.into(),
            Kind::Text => fields.require("prompt")?,
        };
        Request::read(service, prompt, fields)
    };
    let mut answer = Answer::start(service, read).await?;
    let object = match kind {
        Kind::Chat if answer.streamed => "chat.completion.chunk",
        Kind::Chat => "chat.completion",
        Kind::Text => "text_completion",
    };
    let id = format!("chatcmpl-{:032x}", fastrand::u128(..));
    let frame = json!({"id": id, "object": object, "created": chrono::Utc::now().timestamp(), "model": answer.model});
    let body = move |choices: &[Value]| {
        let mut body = frame.clone();
        body["choices"] = choices.into();
        body
    };
    if !answer.streamed {
        let text = answer.whole().await?;
        let choice = choice(
            kind,
            "message",
            json!({"role": "assistant", "content": text}),
            Some(&answer),
        );
        return Ok(reply(with_usage(body(&[choice]), &answer)));
    }

    let mut opening = (kind == Kind::Chat).then(|| json!({"role": "assistant", "content": ""}));
    Ok(answer.stream(move |answer, text| {
        let chunk = |delta, finished| body(&[choice(kind, "delta", delta, finished)]);
        let mut chunks = Vec::from_iter(opening.take().map(|delta| chunk(delta, None)));
        match &text {
            Some(text) if text.is_empty() => {}
            Some(text) => chunks.push(chunk(json!({"content": text}), None)),
            None => {
                let mut last = chunk(json!({}), Some(answer));
                last["timings"] = answer.timings();
                chunks.push(last);
                chunks.extend(include_usage.then(|| with_usage(body(&[]), answer)));
            }
        }
        chunks
            .into_iter()
            .map(event)
            .chain(text.is_none().then(|| event("[DONE]")))
            .collect()
    }))
}

/// A chat's choice holds `message` under `key`; a plain completion's holds only its text.
fn choice(kind: Kind, key: &str, message: Value, finished: Option<&Answer>) -> Value {
    let reason = finished.map(|answer| {
        if answer.ending == Some(Ending::Limit) {
            "length"
        } else {
            "stop"
        }
    });
    let mut choice = json!({"index": 0, "finish_reason": reason});
    match kind {
        Kind::Chat => choice[key] = message,
        Kind::Text => choice["text"] = message["content"].as_str().unwrap_or_default().into(),
    }
    choice
}

fn with_usage(mut body: Value, answer: &Answer) -> Value {
    let (prompt, completion) = (answer.prompt_tokens, answer.tokens.len());
    body["usage"] = json!({
        "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": answer.reused},
    });
    body["timings"] = answer.timings();
    body
}
