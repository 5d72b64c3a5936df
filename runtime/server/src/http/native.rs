//! llama-server's own endpoints.

use axum::response::Response;
use serde_json::{Value, json};

use super::answer::{Answer, Ending, event};
use super::error::ApiResult;
use super::fields::Fields;
use super::request::{self, Request};
use super::{Service, aside, reply};
use crate::tokenizer::Encoding;

pub async fn health(_: &'static Service) -> Response {
    reply(json!({"status": "ok"}))
}

pub async fn completion(service: &'static Service, mut fields: Fields) -> ApiResult<Response> {
    let return_tokens = fields.flag("return_tokens", false)?;
    let mut answer = Answer::start(service, move || {
        Request::read(service, fields.require("prompt")?, fields)
    })
    .await?;
    if answer.streamed {
        return Ok(answer.stream(|answer, text| match text {
            Some(text) => event(progress(
                answer,
                text,
                &answer.tokens[answer.tokens.len() - 1..],
            )),
            None => event(closing(answer, String::new(), &[])),
        }));
    }
    let text = answer.whole().await?;
    Ok(reply(closing(
        &answer,
        text,
        if return_tokens { &answer.tokens } else { &[] },
    )))
}

fn progress(answer: &Answer, text: String, tokens: &[u32]) -> Value {
    json!({
        "index": 0, "content": text, "tokens": tokens, "stop": false,
        "tokens_predicted": answer.tokens.len(), "tokens_evaluated": answer.prompt_tokens,
    })
}

fn closing(answer: &Answer, text: String, tokens: &[u32]) -> Value {
    let (stop_type, word) = match &answer.ending {
        Some(Ending::Stop(word)) => ("word", word.as_str()),
        Some(Ending::Token) => ("eos", ""),
        _ => ("limit", ""),
    };
    let mut body = progress(answer, text, tokens);
    body["stop"] = true.into();
    body["stop_type"] = stop_type.into();
    body["stopping_word"] = word.into();
    body["truncated"] = answer.filled_context().into();
    body["model"] = answer.model.as_str().into();
    body["timings"] = answer.timings();
    body
}

pub async fn tokenize(service: &'static Service, mut fields: Fields) -> ApiResult<Response> {
    let (add_special, parse_special) = (
        fields.flag("add_special", false)?,
        fields.flag("parse_special", true)?,
    );
    let (content, with_pieces) = (
        fields.require("content")?,
        fields.flag("with_pieces", false)?,
    );
    fields.ignore(&["model"]);
    fields.finish()?;
    let with_piece = |token: u32| {
        let bytes = service.tokenizer.piece(token);
        json!({"id": token, "piece": str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from)})
    };
    aside(move || {
        let tokens = request::tokens(
            service,
            &content,
            Encoding {
                add_special,
                parse_special,
            },
        )?;
        let mut body = json!({});
        body["tokens"] = if with_pieces {
            tokens.into_iter().map(with_piece).collect()
        } else {
            tokens.into()
        };
        Ok(reply(body))
    })
    .await
}

pub async fn detokenize(service: &'static Service, mut fields: Fields) -> ApiResult<Response> {
    aside(move || {
        let ids: Vec<Value> = fields.require("tokens")?;
        fields.ignore(&["model"]);
        fields.finish()?;
        let tokens = ids
            .iter()
            .map(|id| request::token_id(service, id))
            .collect::<ApiResult<Vec<_>>>()?;
        Ok(reply(json!({"content": service.tokenizer.decode(&tokens)})))
    })
    .await
}

/// Callers send a whole chat request here, so fields are refused only if they would have changed the prompt.
pub async fn apply_template(service: &'static Service, mut fields: Fields) -> ApiResult<Response> {
    aside(move || {
        let prompt = request::chat_prompt(service, &mut fields)?;
        fields.0.retain(|name, _| name == "tools");
        fields.finish()?;
        Ok(reply(json!({"prompt": prompt})))
    })
    .await
}
