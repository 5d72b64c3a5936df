//! Reads the fields that every way of asking for text shares.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::Service;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use crate::chat::Message;
use crate::queue::Job;
use crate::sampler::Sampling;
use crate::tokenizer::Encoding;

const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;

/// Labels, and settings of features that are refused when they are switched on.
const WITHOUT_EFFECT: &[&str] = &[
    "user",
    "metadata",
    "id_slot",
    "n_keep",
    "parallel_tool_calls",
    "mirostat_tau",
    "mirostat_eta",
    "dynatemp_exponent",
    "xtc_threshold",
    "dry_base",
    "dry_allowed_length",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
];

pub struct Request {
    pub job: Job,
    /// The name that the reply carries.
    pub model: String,
    pub stream: bool,
    pub stops: Vec<String>,
    /// Control tokens whose spelling goes into the answer.
    pub preserved: Vec<String>,
}

impl Request {
    /// Takes all the fields that are left.
    pub fn read(service: &Service, prompt: Value, mut fields: Fields) -> ApiResult<Self> {
        let mut sampling = sampling(service, &mut fields)?;
        if fields.flag("ignore_eos", false)? {
            sampling.biases.extend(
                service
                    .tokenizer
                    .ends
                    .iter()
                    .map(|&token| (token, f32::NEG_INFINITY)),
            );
        }
        let limits = [
            fields.limit("n_predict")?,
            fields.limit("max_completion_tokens")?,
            fields.limit("max_tokens")?,
        ];
        let reuse_prefix = fields.flag("cache_prompt", true)?;
        let model = fields
            .take("model")?
            .unwrap_or_else(|| service.name.clone());
        let (stream, stops) = (fields.flag("stream", false)?, stops(&mut fields)?);
        let preserved = fields.take("preserved_tokens")?.unwrap_or_default();
        fields.ignore(WITHOUT_EFFECT);
        for (name, neutral) in [
            ("n", json!(1)),
            ("best_of", json!(1)),
            ("tool_choice", json!("none")),
            ("tool_choice", json!("auto")),
            ("response_format", json!({"type": "text"})),
        ] {
            fields.allow(name, neutral);
        }
        if fields.0.get("json_schema") == Some(&json!({})) {
            // The one empty value that asks for something: any JSON.
            return Err(ApiError::unsupported("json_schema"));
        }
        fields.finish()?;

        let prompt = prompt_tokens(service, &prompt)?;
        let limit = limits
            .into_iter()
            .flatten()
            .fold(service.context - prompt.len(), usize::min);
        let job = Job {
            prompt,
            reuse_prefix,
            sampling,
            limit,
            ends: service.tokenizer.ends.clone(),
        };
        Ok(Self {
            job,
            model,
            stream,
            stops,
            preserved,
        })
    }
}

fn sampling(service: &Service, fields: &mut Fields) -> ApiResult<Sampling> {
    let default = Sampling::default();
    // llama.cpp's seeds are 32 bits wide, so its -1 also arrives as 4294967295.
    let seed = fields
        .take::<i64>("seed")?
        .filter(|&seed| seed != -1 && seed != i64::from(u32::MAX));
    Ok(Sampling {
        seed: seed.map(i64::cast_unsigned),
        temperature: fields
            .number("temperature", default.temperature, -100.0..=100.0)?
            .max(0.0),
        top_k: fields
            .take::<i64>("top_k")?
            .map_or(default.top_k, |count| count.try_into().unwrap_or(0)),
        typical_p: fields.number("typical_p", default.typical_p, 0.0..=1.0)?,
        top_p: fields.number("top_p", default.top_p, 0.0..=1.0)?,
        min_p: fields.number("min_p", default.min_p, 0.0..=1.0)?,
        repeat_last_n: fields
            .limit("repeat_last_n")?
            .unwrap_or(default.repeat_last_n),
        repeat_penalty: fields.number("repeat_penalty", default.repeat_penalty, 0.01..=100.0)?,
        presence_penalty: fields.number(
            "presence_penalty",
            default.presence_penalty,
            -100.0..=100.0,
        )?,
        frequency_penalty: fields.number(
            "frequency_penalty",
            default.frequency_penalty,
            -100.0..=100.0,
        )?,
        biases: biases(service, fields)?,
    })
}

/// OpenAI's `{"id": bias}` or llama.cpp's `[[id, bias]]`. A bias of `false` rules a token out.
fn biases(service: &Service, fields: &mut Fields) -> ApiResult<BTreeMap<u32, f32>> {
    let invalid = || {
        ApiError::invalid(
            "\"logit_bias\" must map token ids to numbers from -1000 to 1000, or to false",
        )
    };
    let pairs: Vec<(Value, Value)> = match fields.take("logit_bias")? {
        None => Vec::new(),
        Some(Value::Object(map)) => map
            .into_iter()
            .map(|(id, bias)| (id.parse().unwrap_or_default(), bias))
            .collect(),
        Some(pairs) => serde_json::from_value(pairs).map_err(|_| invalid())?,
    };
    let read = |(id, bias): (Value, Value)| {
        let bias = match bias {
            Value::Bool(false) => f32::NEG_INFINITY,
            _ => bias
                .as_f64()
                .filter(|bias| bias.abs() <= 1000.0)
                .ok_or_else(invalid)? as f32,
        };
        Ok((token_id(service, &id).map_err(|_| invalid())?, bias))
    };
    pairs.into_iter().map(read).collect()
}

fn stops(fields: &mut Fields) -> ApiResult<Vec<String>> {
    let stops: Vec<String> = match fields.0.get("stop") {
        Some(Value::String(_)) => vec![fields.require("stop")?],
        _ => fields.take("stop")?.unwrap_or_default(),
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(ApiError::invalid(format!(
            "\"stop\" holds at most {MAX_STOPS} texts of {MAX_STOP_BYTES} bytes"
        )));
    }
    Ok(stops)
}

pub fn token_id(service: &Service, value: &Value) -> ApiResult<u32> {
    let size = service.tokenizer.size();
    let id = value.as_u64().filter(|&id| id < size as u64);
    id.map(|id| id as u32)
        .ok_or_else(|| ApiError::invalid(format!("a token id must be from 0 to {}", size - 1)))
}

/// A prompt is a text, or an array of token ids and texts.
fn parts(prompt: &Value) -> &[Value] {
    prompt
        .as_array()
        .map_or(std::slice::from_ref(prompt), Vec::as_slice)
}

/// As in llama-server, the beginning token is added only before a text that comes first.
pub fn tokens(service: &Service, prompt: &Value, mut encoding: Encoding) -> ApiResult<Vec<u32>> {
    let mut tokens = Vec::new();
    for part in parts(prompt) {
        match part {
            Value::String(text) => tokens.extend(
                service
                    .tokenizer
                    .encode(text, encoding)
                    .map_err(ApiError::invalid)?,
            ),
            Value::Number(_) => tokens.push(token_id(service, part)?),
            _ => {
                return Err(ApiError::invalid(
                    "a prompt is a text or an array of token ids; images are not supported",
                ));
            }
        }
        encoding.add_special = false;
    }
    Ok(tokens)
}

fn prompt_tokens(service: &Service, prompt: &Value) -> ApiResult<Vec<u32>> {
    if parts(prompt).len() > 1 && parts(prompt).iter().all(Value::is_string) {
        return Err(ApiError::invalid(
            "several prompts in one request are not supported; send one request for each",
        ));
    }
    let fewest = |part: &Value| {
        part.as_str()
            .map_or(1, |text| service.tokenizer.fewest_tokens(text))
    };
    let fewest: usize = parts(prompt).iter().map(fewest).sum();
    if fewest > service.context {
        return Err(ApiError::beyond_context(
            format!("at least {fewest}"),
            service.context,
        ));
    }
    let tokens = tokens(
        service,
        prompt,
        Encoding {
            add_special: true,
            parse_special: true,
        },
    )?;
    match tokens.len() {
        0 => Err(ApiError::invalid("the prompt is empty")),
        count if count >= service.context => Err(ApiError::beyond_context(count, service.context)),
        _ => Ok(tokens),
    }
}

/// Takes the conversation and renders it.
pub fn chat_prompt(service: &Service, fields: &mut Fields) -> ApiResult<String> {
    let messages: Vec<Map<String, Value>> = fields.require("messages")?;
    if messages.is_empty() {
        return Err(ApiError::invalid("\"messages\" is empty"));
    }
    let messages = messages
        .into_iter()
        .map(Fields)
        .map(message)
        .collect::<ApiResult<Vec<_>>>()?;
    let mut variables: Map<String, Value> =
        fields.take("chat_template_kwargs")?.unwrap_or_default();
    variables.insert(
        "add_generation_prompt".into(),
        fields.flag("add_generation_prompt", true)?.into(),
    );
    service
        .template
        .as_ref()
        .map_err(ApiError::invalid)?
        .render(&messages, variables)
        .map_err(ApiError::invalid)
}

fn message(mut fields: Fields) -> ApiResult<Message> {
    let role = match fields.require::<String>("role")?.as_str() {
        "developer" => "system".into(),
        role @ ("system" | "user" | "assistant") => role.into(),
        role => {
            return Err(ApiError::invalid(format!(
                "role {role:?} is not supported; use system, user or assistant"
            )));
        }
    };
    let content = fields.take("content")?;
    fields.ignore(&["name"]);
    fields.finish()?;
    let text = |part: &Value| match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text.to_owned()),
        _ => Err(ApiError::invalid(format!(
            "content of type {} is not supported; send text",
            part["type"]
        ))),
    };
    let content = match content {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => parts
            .iter()
            .map(text)
            .collect::<ApiResult<Vec<_>>>()?
            .join("\n"),
        _ => {
            return Err(ApiError::invalid(
                "a message's \"content\" must be a text or an array of parts",
            ));
        }
    };
    Ok(Message { role, content })
}
