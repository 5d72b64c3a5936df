//! Turns a conversation into a prompt with the model's Jinja template.

use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::markup::Tags;
use crate::python_json;

const CHATML: &str = "\
    {% for message in messages %}\
    <|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

const TEMPLATE_NAME: &str = "chat";

/// Instructions that one rendering may take: enough for tens of thousands of messages.
const FUEL: u64 = 5_000_000;

/// As Hugging Face's templates read it. They test whether a field is there, so empty ones are not.
#[derive(Default, Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Call>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub tool_call_id: String,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
pub struct Call {
    pub id: String,
    pub function: Function,
}

#[derive(Serialize)]
pub struct Function {
    pub name: String,
    pub arguments: Map<String, Value>,
}

/// How the model spells the tokens that begin and end a sequence.
pub struct SpecialTokens {
    pub bos: String,
    pub eos: String,
    /// Whether the tokenizer puts `bos` before every prompt.
    pub adds_bos: bool,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    special: SpecialTokens,
    pub tags: Tags,
    /// Whether it offers tools, and has the model call them in JSON.
    takes_tools: bool,
    /// Some templates that offer tools leave it to the caller to write out earlier calls.
    writes_calls: bool,
}

impl ChatTemplate {
    pub fn new(source: &str, special: SpecialTokens) -> Result<Self> {
        let source = if source == "chatml" { CHATML } else { source };
        let is_jinja = source.contains("{{") || source.contains("{%");
        ensure!(
            is_jinja,
            "the chat template is neither Jinja source nor chatml"
        );

        let mut environment = hugging_face_environment();
        environment.set_fuel(Some(FUEL));
        environment.add_global("bos_token", special.bos.clone());
        environment.add_global("eos_token", special.eos.clone());
        environment
            .add_template_owned(TEMPLATE_NAME, source.to_owned())
            .context("the chat template cannot be parsed")?;
        Ok(Self {
            environment,
            special,
            tags: Tags::of_jinja_template(source),
            takes_tools: source.contains("tools") && !source.contains("<parameter="),
            writes_calls: source.contains("tool_calls"),
        })
    }

    /// A last message from the assistant is left open, for the model to continue.
    pub fn render(
        &self,
        mut messages: Vec<Message>,
        mut variables: Map<String, Value>,
    ) -> Result<String> {
        ensure!(
            self.takes_tools || !variables.contains_key("tools"),
            "the model's chat template does not support tools that are called in JSON"
        );
        let open = messages.pop_if(|last| last.role == "assistant" && last.tool_calls.is_empty());
        let open = open.unwrap_or_default().content;
        if !self.writes_calls {
            for message in &mut messages {
                self.move_calls_into_content(message)?;
            }
        }
        variables.insert("messages".into(), json!(messages));
        variables
            .entry("add_generation_prompt")
            .or_insert(true.into());

        let template = self.environment.get_template(TEMPLATE_NAME)?;
        let prompt = template
            .render(variables)
            .context("the chat template failed")?;
        Ok(self.without_added_bos(&prompt).to_owned() + &open)
    }

    fn move_calls_into_content(&self, message: &mut Message) -> Result<()> {
        let calls = message.tool_calls.drain(..);
        let functions: Vec<Function> = calls.map(|call| call.function).collect();
        if !functions.is_empty() {
            message.content += self.tags.tool_call.as_deref().unwrap_or_default();
            message.content += &python_json::to_string(&functions, None)?;
        }
        Ok(())
    }

    /// The model would otherwise see the token twice: from the template, and from the tokenizer.
    fn without_added_bos<'a>(&self, prompt: &'a str) -> &'a str {
        match prompt.strip_prefix(&self.special.bos) {
            Some(rest) if self.special.adds_bos => rest,
            _ => prompt,
        }
    }
}

/// The settings and functions that Hugging Face's templates are written for.
fn hugging_face_environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", to_json);
    environment
}

fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    python_json::to_string(&value, options.get("indent")?)
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

fn raise_exception(message: String) -> Result<(), Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: String) -> Result<String, Error> {
    // `to_string` would panic on a format that is not valid.
    let mut date = String::new();
    match write!(date, "{}", chrono::Utc::now().format(&format)) {
        Ok(()) => Ok(date),
        Err(_) => Err(Error::new(ErrorKind::InvalidOperation, format)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, content: &str) -> Result<String> {
        let special = SpecialTokens {
            bos: "<s>".into(),
            eos: "</s>".into(),
            adds_bos: true,
        };
        let message = Message {
            role: "user".into(),
            content: content.into(),
            ..Message::default()
        };
        ChatTemplate::new(source, special)?.render(vec![message], Map::new())
    }

    #[test]
    fn a_message_stays_text_and_the_beginning_token_is_not_doubled() {
        let prompt = render(
            "{{ bos_token + messages[0]['content'].strip() + eos_token }}",
            " {{ 1 + 1 }} <b> ",
        );
        assert_eq!(prompt.unwrap(), "{{ 1 + 1 }} <b></s>");
    }

    #[test]
    fn a_failing_template_says_why() {
        for (source, expected) in [
            (
                "{{ raise_exception('roles must alternate') }}",
                "roles must alternate",
            ),
            ("{{ strftime_now('%!') }}", "%!"),
            (
                "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
                "out of fuel",
            ),
            (
                "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
                "recursion limit",
            ),
            ("{% if %}", "cannot be parsed"),
            ("llama2", "neither Jinja source nor chatml"),
        ] {
            let error = format!("{:#}", render(source, "").unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
