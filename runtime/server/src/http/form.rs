//! Reads what a request says about the form of its answer: a grammar, tools, and the model's tags.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Service;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use crate::constraint::{Constraint, Grammar};
use crate::markup::{Divider, Tags};

const MAX_TAG_BYTES: usize = 256;

pub struct Form {
    pub constraint: Option<Constraint>,
    pub divider: Divider,
    pub tags: Tags,
}

#[derive(Deserialize)]
struct Tool {
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    #[serde(default)]
    parameters: Value,
}

impl Form {
    pub fn read(service: &'static Service, prompt: &str, fields: &mut Fields) -> ApiResult<Self> {
        let tags = read_tags(fields)?;
        let thinking = tags.thinking_after(prompt);
        let mut call_tag = tags.tool_call.clone();
        let mut grammar = read_grammar(fields)?;

        let (tools, is_call_required) = read_tools(fields)?;
        let names = tools.iter().map(|(name, _)| name.clone()).collect();
        if is_call_required {
            grammar = Some(Grammar::Call(tools));
            call_tag = None;
        }

        let constraint = grammar.map(|grammar| {
            let matcher = service.grammar_compiler()?.compile(grammar)?;
            Constraint::new(matcher, &service.tokenizer, thinking.clone())
        });
        Ok(Self {
            constraint: constraint.transpose().map_err(ApiError::invalid)?,
            divider: Divider::new(thinking, call_tag, names),
            tags,
        })
    }
}

fn read_tags(fields: &mut Fields) -> ApiResult<Tags> {
    let tags: Tags = fields.take("tags")?.unwrap_or_default();
    let is_usable = |tag: &String| (1..=MAX_TAG_BYTES).contains(&tag.len());
    if !tags.spellings().all(is_usable) {
        return Err(ApiError::invalid(format!(
            "a tag for thinking or tool calls must have from 1 to {MAX_TAG_BYTES} bytes"
        )));
    }
    Ok(tags)
}

fn read_grammar(fields: &mut Fields) -> ApiResult<Option<Grammar>> {
    let mut given = Vec::new();
    given.extend(fields.take("json_schema")?.map(Grammar::Schema));
    given.extend(read_response_format(fields)?.map(Grammar::Schema));
    let gbnf: Option<String> = fields.take("grammar")?;
    given.extend(gbnf.filter(|text| !text.is_empty()).map(Grammar::Gbnf));

    if given.len() > 1 {
        return Err(ApiError::invalid(
            "give only one of \"json_schema\", \"response_format\" and \"grammar\"",
        ));
    }
    Ok(given.pop())
}

fn read_response_format(fields: &mut Fields) -> ApiResult<Option<Map<String, Value>>> {
    let format: Value = fields.take("response_format")?.unwrap_or_default();
    let schema = match format["type"].as_str() {
        None | Some("text") => return Ok(None),
        Some("json_object") => &format["schema"],
        Some("json_schema") => &format["json_schema"]["schema"],
        Some(_) => {
            return Err(ApiError::invalid(
                "\"response_format\" must be of type text, json_object or json_schema",
            ));
        }
    };
    match schema {
        Value::Null => Ok(json!({"type": "object"}).as_object().cloned()),
        Value::Object(schema) => Ok(Some(schema.clone())),
        _ => Err(ApiError::invalid("a schema must be an object")),
    }
}

/// The name and parameters of each tool that may be called, and whether one must be.
fn read_tools(fields: &mut Fields) -> ApiResult<(Vec<(String, Value)>, bool)> {
    let offered: Vec<Tool> = fields.take("tools")?.unwrap_or_default();
    let functions = offered.into_iter().map(|tool| tool.function);
    let mut tools: Vec<_> = functions.map(|it| (it.name, it.parameters)).collect();

    let choice: Value = fields.take("tool_choice")?.unwrap_or("auto".into());
    match choice.as_str() {
        Some("auto") => return Ok((tools, false)),
        Some("none") => return Ok((Vec::new(), false)),
        Some("required" | "any") => {}
        _ => tools.retain(|(name, _)| choice["function"]["name"] == *name),
    }
    if tools.is_empty() {
        return Err(ApiError::invalid(
            "\"tool_choice\" must be auto, none or required, or name one of \"tools\"",
        ));
    }
    Ok((tools, true))
}
