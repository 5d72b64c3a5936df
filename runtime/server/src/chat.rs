//! Turns a conversation into a prompt with the model's Jinja template.

use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Instructions that one rendering may take: enough for tens of thousands of messages.
const FUEL: u64 = 5_000_000;

pub struct Message {
    pub role: String,
    pub content: String,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// The spelling of a beginning token that the tokenizer adds itself.
    added_bos: String,
}

impl ChatTemplate {
    pub fn new(source: &str, [bos, eos]: [String; 2], adds_bos: bool) -> Result<Self> {
        let source = if source == "chatml" { CHATML } else { source };
        ensure!(
            source.contains("{{") || source.contains("{%"),
            "the chat template is neither Jinja source nor chatml"
        );
        // The settings and functions that Hugging Face's templates are written for.
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(invalid(message))
        });
        environment.add_function("strftime_now", |format: String| {
            let mut date = String::new();
            write!(date, "{}", chrono::Utc::now().format(&format))
                .map(|()| date)
                .map_err(|_| invalid(format))
        });
        environment.add_global("bos_token", bos.clone());
        environment.add_global("eos_token", eos);
        environment
            .add_template_owned("chat", source.to_owned())
            .context("the chat template cannot be parsed")?;
        Ok(Self {
            environment,
            added_bos: if adds_bos { bos } else { String::new() },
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
        let prompt = self
            .environment
            .get_template("chat")?
            .render(variables)
            .context("the chat template failed")?;
        Ok(prompt
            .strip_prefix(&self.added_bos)
            .unwrap_or(&prompt)
            .to_owned()
            + open)
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, content: &str) -> Result<String> {
        let template = ChatTemplate::new(source, ["<s>".into(), "</s>".into()], true)?;
        template.render(
            &[Message {
                role: "user".into(),
                content: content.into(),
            }],
            Map::new(),
        )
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
