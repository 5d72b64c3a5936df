//! Finds the tool calls in an answer. From where they may start, the text is held until the answer
//! ends. If it then holds no call, it is content after all, so nothing is lost.

use serde_json::{Deserializer, Map, Value, json};

use super::{Parts, take_before};

pub struct ToolCall {
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl ToolCall {
    pub fn to_openai(&self, index: usize) -> Value {
        json!({
            "index": index,
            "id": format!("call_{:016x}", fastrand::u64(..)),
            "type": "function",
            "function": {"name": self.name, "arguments": json!(self.arguments).to_string()},
        })
    }
}

#[derive(PartialEq)]
enum Stage {
    Looking,
    Holding,
    /// The answer began with something other than a bare call.
    Passing,
}

pub struct ToolCallReader {
    tag: Option<String>,
    tools: Vec<String>,
    stage: Stage,
    held: String,
}

impl ToolCallReader {
    pub fn new(tag: Option<String>, tools: Vec<String>) -> Self {
        Self {
            // A bracket only starts a list of bare calls.
            tag: tag.filter(|tag| tag != "["),
            tools,
            stage: Stage::Looking,
            held: String::new(),
        }
    }

    pub fn push(&mut self, text: &str, is_last: bool, parts: &mut Parts) {
        self.held += text;
        if self.stage == Stage::Looking {
            self.stage = self.look(is_last, parts);
        }
        if self.stage == Stage::Holding && is_last {
            parts.calls = self.calls();
        }

        let is_settled = is_last || self.stage == Stage::Passing;
        if is_settled && parts.calls.is_empty() {
            parts.content += &std::mem::take(&mut self.held);
        }
    }

    fn look(&mut self, is_last: bool, parts: &mut Parts) -> Stage {
        let Some(tag) = &self.tag else {
            return match self.held.trim_start().chars().next() {
                None => Stage::Looking,
                Some('{' | '[') => Stage::Holding,
                Some(_) => Stage::Passing,
            };
        };
        parts.content += &take_before(&mut self.held, tag, is_last);
        if self.held.starts_with(tag) {
            Stage::Holding
        } else {
            Stage::Looking
        }
    }

    /// Reads JSON objects up to the first that is not whole.
    fn calls(&self) -> Vec<ToolCall> {
        let mut calls = Vec::new();
        let mut rest = self.held.as_str();
        while let Some(start) = rest.find('{') {
            let (before, json) = rest.split_at(start);
            let mut objects = Deserializer::from_str(json).into_iter::<Map<String, Value>>();
            let Some(Ok(object)) = objects.next() else {
                break;
            };
            rest = &json[objects.byte_offset()..];

            match self.tool_named_in(before) {
                Some(name) => calls.push(ToolCall {
                    name,
                    arguments: object,
                }),
                None => self.collect(&object.into(), &mut calls),
            }
        }
        calls
    }

    /// Some models write a tool's name, and then only its arguments as JSON.
    fn tool_named_in(&self, text: &str) -> Option<String> {
        let after_tag = text.rsplit(self.tag.as_ref()?).next()?;
        let is_separator = |c: char| !c.is_alphanumeric() && !"_-.".contains(c);
        let mut words = after_tag.rsplit(is_separator);
        words.find(|word| self.is_tool(word)).map(String::from)
    }

    /// Others write an object with a name and arguments, at times inside OpenAI's wrappers.
    fn collect(&self, value: &Value, calls: &mut Vec<ToolCall>) {
        if let Some(list) = value["tool_calls"].as_array() {
            for item in list {
                self.collect(item, calls);
            }
        } else if value["function"].is_object() {
            self.collect(&value["function"], calls);
        } else if let Some(name) = value["name"].as_str()
            && self.is_tool(name)
            && let Some(arguments) = arguments_of(value)
        {
            calls.push(ToolCall {
                name: name.to_owned(),
                arguments,
            });
        }
    }

    fn is_tool(&self, name: &str) -> bool {
        self.tools.iter().any(|tool| tool == name)
    }
}

fn arguments_of(call: &Value) -> Option<Map<String, Value>> {
    match call.get("arguments").unwrap_or(&call["parameters"]) {
        Value::Null => Some(Map::new()),
        Value::Object(arguments) => Some(arguments.clone()),
        Value::String(encoded) => serde_json::from_str(encoded).ok(),
        _ => None,
    }
}
