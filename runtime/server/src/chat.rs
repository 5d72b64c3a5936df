//! Turns a conversation into a prompt with the model's Jinja template.

use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

const CHATML: &str = "\
    {% for message in messages %}\
    <|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

const TEMPLATE_NAME: &str = "chat";

/// Instructions that one rendering may take: enough for tens of thousands of messages.
const FUEL: u64 = 5_000_000;

pub struct Message {
    pub role: String,
    pub content: String,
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
        })
    }

    /// A last message from the assistant is left open, for the model to continue.
    pub fn render(
        &self,
        messages: &[Message],
        mut variables: Map<String, Value>,
    ) -> Result<String> {
        let (closed, open) = match messages.split_last() {
            Some((last, earlier)) if last.role == "assistant" => (earlier, last.content.as_str()),
            _ => (messages, ""),
        };
        let closed = closed
            .iter()
            .map(|message| json!({"role": message.role, "content": message.content}));
        variables.insert("messages".into(), closed.collect());
        variables
            .entry("add_generation_prompt")
            .or_insert(true.into());

        let template = self.environment.get_template(TEMPLATE_NAME)?;
        let prompt = template
            .render(variables)
            .context("the chat template failed")?;
        Ok(self.without_added_bos(&prompt).to_owned() + open)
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
    environment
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
        };
        ChatTemplate::new(source, special)?.render(&[message], Map::new())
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
