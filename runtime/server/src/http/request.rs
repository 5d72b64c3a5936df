//! Reads the fields that every way of asking for text shares.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::{Service, prompt};
use crate::queue::Job;
use crate::sampler::Sampling;

const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;
const MAX_BIAS: f64 = 1000.0;

const PROBABILITY: RangeInclusive<f32> = 0.0..=1.0;
const PENALTY: RangeInclusive<f32> = -100.0..=100.0;

/// Seeds that ask for a fresh one. llama.cpp's are 32 bits wide, so -1 also arrives unsigned.
const RANDOM_SEEDS: [i64; 2] = [-1, u32::MAX as i64];

/// Fields that cannot change an answer: labels, and the settings of features whose own switch is
/// refused.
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
    pub preserved_tokens: Vec<String>,
}

impl Request {
    /// Takes all the fields that are left.
    pub fn read(service: &Service, prompt: Value, mut fields: Fields) -> ApiResult<Self> {
        let sampling = read_sampling(service, &mut fields)?;
        let limit = read_limit(&mut fields)?;
        let reuse_prefix = fields.flag("cache_prompt", true)?;
        let model: Option<String> = fields.take("model")?;
        let stream = fields.flag("stream", false)?;
        let stops = read_stops(&mut fields)?;
        let preserved_tokens = fields.take("preserved_tokens")?.unwrap_or_default();
        refuse_unsupported(fields)?;

        let prompt = prompt::encode_to_answer(service, &prompt)?;
        let room = service.context - prompt.len();
        let job = Job {
            prompt,
            reuse_prefix,
            sampling,
            limit: limit.min(room),
            end_tokens: service.tokenizer.end_tokens.clone(),
        };
        Ok(Self {
            job,
            model: model.unwrap_or_else(|| service.name.clone()),
            stream,
            stops,
            preserved_tokens,
        })
    }
}

fn refuse_unsupported(mut fields: Fields) -> ApiResult<()> {
    fields.ignore(WITHOUT_EFFECT);

    // These values ask for what the server does anyway.
    fields.allow("n", json!(1));
    fields.allow("best_of", json!(1));
    fields.allow("tool_choice", json!("none"));
    fields.allow("tool_choice", json!("auto"));
    fields.allow("response_format", json!({"type": "text"}));

    // An empty schema is the one empty value that asks for something: any JSON.
    if fields.peek("json_schema") == Some(&json!({})) {
        return Err(ApiError::unsupported("json_schema"));
    }
    fields.finish()
}

/// The most tokens to generate. The field has three names, and the lowest value counts.
fn read_limit(fields: &mut Fields) -> ApiResult<usize> {
    let mut lowest = usize::MAX;
    for name in ["n_predict", "max_completion_tokens", "max_tokens"] {
        if let Some(limit) = fields.limit(name)? {
            lowest = lowest.min(limit);
        }
    }
    Ok(lowest)
}

fn read_sampling(service: &Service, fields: &mut Fields) -> ApiResult<Sampling> {
    let default = Sampling::default();
    let seed: Option<i64> = fields.take("seed")?;
    let seed = seed.filter(|seed| !RANDOM_SEEDS.contains(seed));

    // A negative temperature or top_k means the same as 0.
    let temperature = fields.number("temperature", default.temperature, -100.0..=100.0)?;
    let top_k = match fields.take::<i64>("top_k")? {
        Some(count) => usize::try_from(count).unwrap_or(0),
        None => default.top_k,
    };

    Ok(Sampling {
        seed: seed.map(i64::cast_unsigned),
        temperature: temperature.max(0.0),
        top_k,
        typical_p: fields.number("typical_p", default.typical_p, PROBABILITY)?,
        top_p: fields.number("top_p", default.top_p, PROBABILITY)?,
        min_p: fields.number("min_p", default.min_p, PROBABILITY)?,
        repeat_last_n: fields
            .limit("repeat_last_n")?
            .unwrap_or(default.repeat_last_n),
        repeat_penalty: fields.number("repeat_penalty", default.repeat_penalty, 0.01..=100.0)?,
        presence_penalty: fields.number("presence_penalty", default.presence_penalty, PENALTY)?,
        frequency_penalty: fields.number(
            "frequency_penalty",
            default.frequency_penalty,
            PENALTY,
        )?,
        biases: read_biases(service, fields)?,
    })
}

fn read_biases(service: &Service, fields: &mut Fields) -> ApiResult<BTreeMap<u32, f32>> {
    let mut biases = BTreeMap::new();
    if let Some(logit_bias) = fields.take("logit_bias")? {
        biases = parse_logit_bias(service, logit_bias).ok_or_else(|| {
            ApiError::invalid(format!(
                "\"logit_bias\" must map token ids to numbers from -{MAX_BIAS} to {MAX_BIAS}, \
                 or to false"
            ))
        })?;
    }
    if fields.flag("ignore_eos", false)? {
        for &token in &service.tokenizer.end_tokens {
            biases.insert(token, f32::NEG_INFINITY);
        }
    }
    Ok(biases)
}

/// Reads OpenAI's `{"id": bias}` or llama.cpp's `[[id, bias]]`. `None` if it is not valid.
fn parse_logit_bias(service: &Service, logit_bias: Value) -> Option<BTreeMap<u32, f32>> {
    let mut pairs: Vec<(Value, Value)> = Vec::new();
    if let Value::Object(object) = logit_bias {
        for (id, bias) in object {
            pairs.push((id.parse().ok()?, bias));
        }
    } else {
        pairs = serde_json::from_value(logit_bias).ok()?;
    }

    let mut biases = BTreeMap::new();
    for (id, bias) in pairs {
        let token = prompt::token_id(service, &id).ok()?;
        biases.insert(token, parse_bias(&bias)?);
    }
    Some(biases)
}

/// A bias of `false` rules a token out.
fn parse_bias(bias: &Value) -> Option<f32> {
    if bias.as_bool() == Some(false) {
        return Some(f32::NEG_INFINITY);
    }
    let bias = bias.as_f64().filter(|bias| bias.abs() <= MAX_BIAS)?;
    Some(bias as f32)
}

/// `stop` is one text, or an array of them.
fn read_stops(fields: &mut Fields) -> ApiResult<Vec<String>> {
    let stops: Vec<String> = match fields.peek("stop") {
        Some(Value::String(_)) => vec![fields.require("stop")?],
        _ => fields.take("stop")?.unwrap_or_default(),
    };
    let has_long_stop = stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES);
    if stops.len() > MAX_STOPS || has_long_stop {
        return Err(ApiError::invalid(format!(
            "\"stop\" holds at most {MAX_STOPS} texts of {MAX_STOP_BYTES} bytes"
        )));
    }
    Ok(stops)
}
