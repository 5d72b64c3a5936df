//! Divides an answer into thinking, content and tool calls, by the tags that the model writes.
//! Every endpoint of the server and of the front gets these parts from here.

mod thinking;
mod tool_calls;

use serde::{Deserialize, Serialize};

use crate::text_stream::unambiguous_length;
use thinking::ThinkingReader;
pub use tool_calls::ToolCall;
use tool_calls::ToolCallReader;

/// What chat templates put before a tool call. Those with none of these use bare JSON.
const TOOL_CALL_TAGS: [&str; 4] = [
    "<tool_call>",
    "<|tool_call|>",
    "[TOOL_CALLS]",
    "<｜tool▁calls▁begin｜>",
];

const THINKING_TAGS: [&str; 2] = ["<think>", "</think>"];

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Tags {
    /// The opening tag and the closing one.
    pub thinking: Option<[String; 2]>,
    /// Without one, a call is bare JSON at the start of the answer.
    pub tool_call: Option<String>,
}

impl Tags {
    pub fn of_jinja_template(source: &str) -> Self {
        let [_, closing] = THINKING_TAGS;
        let tool_call = TOOL_CALL_TAGS.into_iter().find(|tag| source.contains(tag));
        Self {
            thinking: source
                .contains(closing)
                .then(|| THINKING_TAGS.map(String::from)),
            tool_call: tool_call.map(String::from),
        }
    }

    pub fn spellings(&self) -> impl Iterator<Item = &String> {
        self.thinking.iter().flatten().chain(&self.tool_call)
    }

    /// `None` if the model does not think, or the prompt has already closed its thinking.
    pub fn thinking_after(&self, prompt: &str) -> Option<Thinking> {
        let [opening, closing] = self.thinking.clone()?;
        let prompt = prompt.trim_end();
        (!prompt.ends_with(&closing)).then(|| Thinking {
            is_open: prompt.ends_with(&opening),
            opening,
            closing,
        })
    }
}

/// The thinking that may come first in an answer.
#[derive(Clone)]
pub struct Thinking {
    pub opening: String,
    pub closing: String,
    /// Whether the prompt ends with the opening tag.
    pub is_open: bool,
}

#[derive(Default)]
pub struct Parts {
    pub thinking: String,
    pub content: String,
    pub calls: Vec<ToolCall>,
}

impl Parts {
    pub fn append(&mut self, later: Self) {
        self.thinking += &later.thinking;
        self.content += &later.content;
        self.calls.extend(later.calls);
    }

    pub fn is_empty(&self) -> bool {
        self.thinking.is_empty() && self.content.is_empty() && self.calls.is_empty()
    }
}

/// However the text is cut into pieces, the parts add up to the same.
pub struct Divider {
    thinking: Option<ThinkingReader>,
    tool_calls: Option<ToolCallReader>,
}

impl Divider {
    /// With no `tools`, nothing is a call.
    pub fn new(thinking: Option<Thinking>, call_tag: Option<String>, tools: Vec<String>) -> Self {
        Self {
            thinking: thinking.map(ThinkingReader::new),
            tool_calls: (!tools.is_empty()).then(|| ToolCallReader::new(call_tag, tools)),
        }
    }

    /// Whether the parts can be anything but the text itself.
    pub fn divides(&self) -> bool {
        self.thinking.is_some() || self.tool_calls.is_some()
    }

    /// The parts that are certain by now. With `is_last`, that is all that was held back.
    pub fn push(&mut self, text: &str, is_last: bool) -> Parts {
        let mut parts = Parts::default();
        match &mut self.thinking {
            Some(reader) => reader.push(text, is_last, &mut parts),
            None => parts.content = text.to_owned(),
        }
        if let Some(reader) = &mut self.tool_calls {
            let answer = std::mem::take(&mut parts.content);
            reader.push(&answer, is_last, &mut parts);
        }
        parts
    }
}

/// Takes the text that is certain to come before any of the tags out of `held`.
fn take_before(held: &mut String, tags: &[String], is_last: bool) -> String {
    let length = match tags.iter().filter_map(|tag| held.find(tag)).min() {
        Some(at) => at,
        None if is_last => held.len(),
        None => unambiguous_length(held, tags),
    };
    held.drain(..length).collect()
}

#[cfg(test)]
mod tests;
