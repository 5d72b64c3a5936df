//! llama-server's own endpoints.

use axum::response::Response;
use serde_json::{Value, json};

use super::answer::{Answer, Ending, Progress, Said, message_fields, server_sent_event};
use super::error::ApiResult;
use super::fields::Fields;
use super::request::Request;
use super::{Service, conversation, prompt, reply, run_blocking};
use crate::tokenizer::Encoding;

pub async fn health(_: &'static Service) -> Response {
    reply(json!({"status": "ok"}))
}

pub async fn completion(service: &'static Service, mut fields: Fields) -> ApiResult<Response> {
    let return_tokens = fields.flag("return_tokens", false)?;
    let read = move || Request::read(service, fields.require("prompt")?, fields);
    let mut answer = Answer::start(service, read).await?;
    if answer.streamed {
        return Ok(answer.stream(render_event));
    }

    let said = answer.whole().await?;
    let tokens: &[u32] = if return_tokens { &answer.tokens } else { &[] };
    Ok(reply(final_body(&answer, said, tokens)))
}

fn render_event(answer: &Answer, progress: Progress) -> String {
    let body = match progress {
        Progress::Said(said) => {
            let latest_token = &answer.tokens[answer.tokens.len() - 1..];
            partial_body(answer, said, latest_token)
        }
        Progress::Finished => final_body(answer, Said::default(), &[]),
    };
    server_sent_event(body)
}

fn partial_body(answer: &Answer, said: Said, tokens: &[u32]) -> Value {
    let mut body = json!({
        "index": 0,
        "content": said.text,
        "tokens": tokens,
        "stop": false,
        "tokens_predicted": answer.tokens.len(),
        "tokens_evaluated": answer.prompt_tokens,
    });
    if answer.divider.divides() {
        body["parts"] = message_fields(&said.parts);
    }
    body
}

fn final_body(answer: &Answer, said: Said, tokens: &[u32]) -> Value {
    let (stop_type, stopping_word) = match &answer.ending {
        Some(Ending::StopSequence(word)) => ("word", word.as_str()),
        Some(Ending::EndToken) => ("eos", ""),
        Some(Ending::Limit) | None => ("limit", ""),
    };
    let mut body = partial_body(answer, said, tokens);
    body["stop"] = true.into();
    body["stop_type"] = stop_type.into();
    body["stopping_word"] = stopping_word.into();
    body["truncated"] = answer.filled_context().into();
    body["model"] = answer.model.as_str().into();
    body["timings"] = answer.timings();
    body
}

pub async fn tokenize(service: &'static Service, mut fields: Fields) -> ApiResult<Response> {
    let encoding = Encoding {
        add_special: fields.flag("add_special", false)?,
        parse_special: fields.flag("parse_special", true)?,
    };
    let content = fields.require("content")?;
    let with_pieces = fields.flag("with_pieces", false)?;
    fields.ignore(&["model"]);
    fields.finish()?;

    run_blocking(move || {
        let tokens = prompt::encode(service, &content, encoding)?;
        let describe = |token| token_with_piece(service, token);
        // Assigned, because `json!` would copy the whole array.
        let mut body = json!({});
        body["tokens"] = if with_pieces {
            tokens.into_iter().map(describe).collect()
        } else {
            tokens.into()
        };
        Ok(reply(body))
    })
    .await
}

/// A piece that is not whole characters is given as an array of bytes.
fn token_with_piece(service: &Service, token: u32) -> Value {
    let bytes = service.tokenizer.piece(token);
    match str::from_utf8(bytes) {
        Ok(text) => json!({"id": token, "piece": text}),
        Err(_) => json!({"id": token, "piece": bytes}),
    }
}

pub async fn detokenize(service: &'static Service, mut fields: Fields) -> ApiResult<Response> {
    run_blocking(move || {
        let ids: Vec<Value> = fields.require("tokens")?;
        fields.ignore(&["model"]);
        fields.finish()?;

        let mut tokens = Vec::new();
        for id in &ids {
            tokens.push(prompt::token_id(service, id)?);
        }
        Ok(reply(json!({"content": service.tokenizer.decode(&tokens)})))
    })
    .await
}

pub async fn apply_template(service: &'static Service, mut fields: Fields) -> ApiResult<Response> {
    run_blocking(move || {
        // Callers send a whole chat request, whose other fields cannot change the prompt.
        let (prompt, tags) = conversation::render(service, &mut fields)?;
        Ok(reply(json!({"prompt": prompt, "tags": tags})))
    })
    .await
}
