//! Finds the tool calls in an answer. From where they may start, the text is held until the answer
//! ends. What then turns out not to be a call is content after all.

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
    /// The spellings of the tag. With none, calls are bare.
    tags: Vec<String>,
    tools: Vec<String>,
    stage: Stage,
    held: String,
}

impl ToolCallReader {
    pub fn new(tag: Option<String>, tools: Vec<String>) -> Self {
        let tags = match tag.as_deref() {
            // A bracket only starts a list of bare calls.
            None | Some("[") => Vec::new(),
            // Granite 3.1's template asks for the first, and the model writes the second.
            Some(tag @ "<|tool_call|>") => vec![tag.into(), "<tool_call>".into()],
            Some(tag) => vec![tag.into()],
        };
        Self {
            tags,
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
            self.read_held(parts);
        } else if is_last || self.stage == Stage::Passing {
            parts.content += &std::mem::take(&mut self.held);
        }
    }

    fn look(&mut self, is_last: bool, parts: &mut Parts) -> Stage {
        if self.tags.is_empty() {
            return match self.held.trim_start().chars().next() {
                None => Stage::Looking,
                Some('{' | '[') => Stage::Holding,
                Some(_) => Stage::Passing,
            };
        }
        parts.content += &take_before(&mut self.held, &self.tags, is_last);
        if self.tags.iter().any(|tag| self.held.starts_with(tag)) {
            Stage::Holding
        } else {
            Stage::Looking
        }
    }

    /// Reads runs of calls. After anything else, it goes on at the next tag.
    fn read_held(&self, parts: &mut Parts) {
        let mut rest = self.held.as_str();
        while !rest.is_empty() {
            let after_calls = self.read_calls(rest, &mut parts.calls);
            let follows_a_call = after_calls.len() < rest.len();
            let (unread, later) = after_calls.split_at(self.next_tag(after_calls));
            if follows_a_call {
                parts.content += self.without_call_syntax(unread);
            } else {
                parts.content += unread;
            }
            rest = later;
        }
    }

    /// Reads JSON objects for as long as they are calls, and returns the text after the last.
    fn read_calls<'a>(&self, mut rest: &'a str, calls: &mut Vec<ToolCall>) -> &'a str {
        while let Some(start) = rest.find('{') {
            let (before, json) = rest.split_at(start);
            let mut objects = Deserializer::from_str(json).into_iter::<Map<String, Value>>();
            let Some(Ok(object)) = objects.next() else {
                break;
            };

            let known = calls.len();
            match self.tool_named_in(before) {
                Some(name) => calls.push(ToolCall {
                    name,
                    arguments: object,
                }),
                None => self.collect(&object.into(), calls),
            }
            if calls.len() == known {
                break;
            }
            rest = &json[objects.byte_offset()..];
        }
        rest
    }

    /// Where the first tag is that is not at the very start, or else the end.
    fn next_tag(&self, text: &str) -> usize {
        let next = |tag: &String| text.match_indices(tag).map(|(at, _)| at).find(|&at| at > 0);
        self.tags
            .iter()
            .filter_map(next)
            .min()
            .unwrap_or(text.len())
    }

    /// A model that opens calls with a tag closes them with others, which are not known here.
    fn without_call_syntax<'a>(&self, after_call: &'a str) -> &'a str {
        if !self.tags.is_empty() && !after_call.contains('{') {
            return "";
        }
        after_call.trim_start_matches([']', ',', ';', ' ', '\n'])
    }

    /// Some models write a tool's name, and then only its arguments as JSON.
    fn tool_named_in(&self, text: &str) -> Option<String> {
        let after_tag = text.rsplit(self.tags.first()?).next()?;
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
        // With other fields it is more likely a remark about the tool.
        Value::Null if call.as_object()?.len() == 1 => Some(Map::new()),
        Value::Object(arguments) => Some(arguments.clone()),
        Value::String(encoded) => serde_json::from_str(encoded).ok(),
        _ => None,
    }
}
