//! Reads a request's prompt: text, token ids, or both.

use serde_json::Value;

use super::Service;
use super::error::{ApiError, ApiResult};
use crate::tokenizer::Encoding;

pub fn token_id(service: &Service, value: &Value) -> ApiResult<u32> {
    let size = service.tokenizer.size() as u64;
    match value.as_u64() {
        Some(id) if id < size => Ok(id as u32),
        _ => {
            let last = size - 1;
            Err(ApiError::invalid(format!(
                "a token id must be from 0 to {last}"
            )))
        }
    }
}

/// A prompt is a text, or an array of token ids and texts.
fn parts(prompt: &Value) -> &[Value] {
    match prompt {
        Value::Array(parts) => parts,
        _ => std::slice::from_ref(prompt),
    }
}

pub fn encode(service: &Service, prompt: &Value, mut encoding: Encoding) -> ApiResult<Vec<u32>> {
    let mut tokens = Vec::new();
    for part in parts(prompt) {
        match part {
            Value::String(text) => {
                let encoded = service.tokenizer.encode(text, encoding);
                tokens.extend(encoded.map_err(ApiError::invalid)?);
            }
            Value::Number(_) => tokens.push(token_id(service, part)?),
            _ => {
                return Err(ApiError::invalid(
                    "a prompt is a text or an array of token ids; images are not supported",
                ));
            }
        }
        // As in llama-server, the beginning token is added only before a text that comes first.
        encoding.add_special = false;
    }
    Ok(tokens)
}

/// The tokens of a prompt that is not empty, and leaves room in the context for an answer.
pub fn encode_to_answer(service: &Service, prompt: &Value) -> ApiResult<Vec<u32>> {
    let parts = parts(prompt);
    let is_several_prompts = parts.len() > 1 && parts.iter().all(Value::is_string);
    if is_several_prompts {
        return Err(ApiError::invalid(
            "several prompts in one request are not supported; send one request for each",
        ));
    }

    // A text that cannot possibly fit is refused without the cost of tokenising it.
    let fewest = fewest_tokens(service, parts);
    if fewest > service.context {
        let count = format!("at least {fewest}");
        return Err(ApiError::beyond_context(count, service.context));
    }

    let tokens = encode(service, prompt, Encoding::PROMPT)?;
    if tokens.is_empty() {
        return Err(ApiError::invalid("the prompt is empty"));
    }
    if tokens.len() >= service.context {
        return Err(ApiError::beyond_context(tokens.len(), service.context));
    }
    Ok(tokens)
}

fn fewest_tokens(service: &Service, parts: &[Value]) -> usize {
    let fewest = |part: &Value| match part {
        Value::String(text) => service.tokenizer.fewest_tokens(text),
        _ => 1,
    };
    parts.iter().map(fewest).sum()
}
