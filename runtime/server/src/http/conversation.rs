//! Reads a conversation in OpenAI's format, and renders it with the chat template.

use serde_json::{Map, Value};

use super::Service;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use crate::chat::{Call, Function, Message};
use crate::markup::Tags;

/// Takes the conversation out of the fields. It leaves the tools, which the answer needs too.
pub fn render(service: &Service, fields: &mut Fields) -> ApiResult<(String, Tags)> {
    let objects: Vec<Map<String, Value>> = fields.require("messages")?;
    if objects.is_empty() {
        return Err(ApiError::invalid("\"messages\" is empty"));
    }
    let mut messages = Vec::new();
    for object in objects {
        messages.push(read_message(Fields::new(object))?);
    }

    let mut variables: Map<String, Value> =
        fields.take("chat_template_kwargs")?.unwrap_or_default();
    let add_generation_prompt = fields.flag("add_generation_prompt", true)?;
    variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
    if let Some(Value::Array(tools)) = fields.peek("tools")
        && !tools.is_empty()
    {
        variables.insert("tools".into(), tools.clone().into());
    }

    let template = service.template.as_ref().map_err(ApiError::invalid)?;
    let prompt = template.render(messages, variables);
    Ok((prompt.map_err(ApiError::invalid)?, template.tags.clone()))
}

fn read_message(mut fields: Fields) -> ApiResult<Message> {
    let mut role: String = fields.require("role")?;
    if role == "developer" {
        role = "system".into();
    }
    let content = match fields.take("content")? {
        None => String::new(),
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => join_text_parts(&parts)?,
        Some(_) => {
            return Err(ApiError::invalid(
                "a message's \"content\" must be a text or an array of parts",
            ));
        }
    };
    let calls: Vec<Value> = fields.take("tool_calls")?.unwrap_or_default();

    let message = Message {
        role,
        content,
        reasoning_content: fields.take("reasoning_content")?.unwrap_or_default(),
        tool_calls: calls.iter().map(read_call).collect::<ApiResult<_>>()?,
        name: fields.take("name")?.unwrap_or_default(),
        tool_call_id: fields.take("tool_call_id")?.unwrap_or_default(),
    };
    fields.finish()?;
    Ok(message)
}

fn read_call(call: &Value) -> ApiResult<Call> {
    let function = &call["function"];
    let arguments = match &function["arguments"] {
        Value::String(encoded) => serde_json::from_str(encoded).ok(),
        decoded => decoded.as_object().cloned(),
    };
    let (Some(name), Some(arguments)) = (function["name"].as_str(), arguments) else {
        return Err(ApiError::invalid(
            "a tool call needs a function with a name, and arguments that are a JSON object",
        ));
    };
    Ok(Call {
        id: call["id"].as_str().unwrap_or_default().to_owned(),
        function: Function {
            name: name.to_owned(),
            arguments,
        },
    })
}

fn join_text_parts(parts: &[Value]) -> ApiResult<String> {
    let mut texts = Vec::new();
    for part in parts {
        let kind = &part["type"];
        match part["text"].as_str() {
            Some(text) if kind == "text" => texts.push(text),
            _ => {
                let message = format!("content of type {kind} is not supported; send text");
                return Err(ApiError::invalid(message));
            }
        }
    }
    Ok(texts.join("\n"))
}
