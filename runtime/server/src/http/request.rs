//! Reads the fields that every way of asking for text shares.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::form::Form;
use super::{Service, prompt};
use crate::markup::Divider;
use crate::queue::Job;
use crate::sampler::{Sampler, Sampling};

const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;
const MAX_BIAS: f64 = 1000.0;

/// With a context that shifts, an answer may fill it this many times. The bound is Ollama's.
const MAX_CONTEXTS: usize = 10;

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
    pub divider: Divider,
    /// A control token goes into the answer's text only if one of these spells it.
    pub markers: Vec<String>,
}

impl Request {
    /// Takes all the fields that are left.
    pub fn read(service: &'static Service, prompt: Value, mut fields: Fields) -> ApiResult<Self> {
        let mut sampler = Sampler::new(read_sampling(service, &mut fields)?);
        let limit = read_limit(&mut fields)?;
        let reuse_prefix = fields.flag("cache_prompt", true)?;
        let may_shift = fields.flag("context_shift", service.context_shift)?;
        let keep = fields.take("n_keep")?.unwrap_or(service.keep);
        let model: Option<String> = fields.take("model")?;
        let stream = fields.flag("stream", false)?;
        let stops = read_texts(&mut fields, "stop")?;
        let form = Form::read(service, prompt.as_str().unwrap_or_default(), &mut fields)?;
        let mut markers = read_texts(&mut fields, "preserved_tokens")?;
        markers.extend(stops.iter().chain(form.tags.spellings()).cloned());
        refuse_unsupported(fields)?;

        let prompt = prompt::encode_to_answer(service, &prompt)?;
        let room = if may_shift {
            MAX_CONTEXTS * service.context
        } else {
            service.context - prompt.len()
        };
        let added_first = usize::from(service.tokenizer.added_bos().is_some());
        sampler.constraint = form.constraint;
        let job = Job {
            keep: usize::try_from(keep).map_or(prompt.len(), |count| count + added_first),
            prompt,
            reuse_prefix,
            sampler,
            limit: limit.min(room),
            end_tokens: service.tokenizer.end_tokens.clone(),
        };
        Ok(Self {
            job,
            model: model.unwrap_or_else(|| service.name.clone()),
            stream,
            stops,
            divider: form.divider,
            markers,
        })
    }
}

fn refuse_unsupported(mut fields: Fields) -> ApiResult<()> {
    fields.ignore(WITHOUT_EFFECT);

    // These values ask for what the server does anyway.
    fields.allow("n", json!(1));
    fields.allow("best_of", json!(1));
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

/// The field is one text, or an array of them.
fn read_texts(fields: &mut Fields, name: &str) -> ApiResult<Vec<String>> {
    let texts: Vec<String> = match fields.peek(name) {
        Some(Value::String(_)) => vec![fields.require(name)?],
        _ => fields.take(name)?.unwrap_or_default(),
    };
    let has_long_text = texts.iter().any(|text| text.len() > MAX_STOP_BYTES);
    if texts.len() > MAX_STOPS || has_long_text {
        return Err(ApiError::invalid(format!(
            "{name:?} holds at most {MAX_STOPS} texts of {MAX_STOP_BYTES} bytes"
        )));
    }
    Ok(texts)
}
