//! A model that recites a script, so that tests know what it will say. Its next token depends on the
//! last one alone, and its templates end each prompt with a cue.

use engine::Shape;
use engine::synthetic::{self, SMALL};
use gguf::{Format, Tensor, Writer};

use crate::models::{self, CONTROL, END_TOKEN, USER_DEFINED};

/// Each line starts with its cue. Any token that has no successor here is followed by the end token.
const SCRIPT: &[&[&str]] = &[
    &["<say>", "Rome.", "<|stop|>", " Or Milan."],
    &["<ponder>", "<think>", "Italy?", "</think>", "\n\n", "Rome."],
    &["<muse>", "<think>Without end"],
    &["<json>", r#"{"city": "Rome"}"#],
    &["<ponder-call>", "<think>Add.</think>", "<tool_call>"],
    &[
        "<call>",
        "<tool_call>",
        r#"{"name": "add", "#,
        r#""arguments": {"a": 1, "b": 2}}"#,
        "</tool_call>",
    ],
];

const CONTROL_TOKENS: [&str; 4] = ["<|stop|>", "<think>", "</think>", "<tool_call>"];

/// It calls a tool if it has one whose result it has not just seen.
pub const GO_TEMPLATE: &str = r#"
{{- $role := "" }}{{ .System }}|{{ if .Tools }}{{ .Tools }}{{ end }}
{{- range .Tools }}{{ range $name, $it := .Function.Parameters.Properties }}
{{ $name }}: {{ $it.Type }} or {{ toTypeScriptType $it }}{{ end }}{{ end }}
{{- range .Messages }}{{ $role = .Role }}[{{ .Role }} {{ .ToolName }}]
{{- if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
{{- if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>{{ end }}
{{- end }}{{ .IsThinkSet }} {{ .ThinkLevel }}
{{- if and .Tools (ne $role "tool") }}{{ if .Think }}<ponder-call>{{ else }}<call>{{ end }}
{{- else if .Think }}<ponder>{{ else }}<say>{{ end }}"#;

pub const JINJA_TEMPLATE: &str = "\
{%- set thinks = enable_thinking is not defined or enable_thinking %}
{%- if tools %}{{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}{% endif %}
{%- for message in messages %}[{{ message.role }}]
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{\"name\": \"{{ call.function.name }}\", \
\"arguments\": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}
{%- endfor %}
{%- if not add_generation_prompt %}
{%- elif tools and messages[-1].role != 'tool' %}{{ '<ponder-call>' if thinks else '<call>' }}
{%- else %}{{ '<ponder>' if thinks else '<say>' }}{% endif %}";

/// The model, with no template.
pub fn model() -> Writer {
    let mut lines: Vec<&str> = SCRIPT.concat();
    lines.sort_unstable();
    lines.dedup();
    let mut vocabulary = models::sentence_piece_vocabulary();
    let first_line = vocabulary.len();
    for line in &lines {
        let is_control = CONTROL_TOKENS.contains(line);
        let kind = if is_control { CONTROL } else { USER_DEFINED };
        vocabulary.push((line.to_string(), kind));
    }

    // Each of the script's tokens has a dimension of its own, and all others share the last.
    let dimension = |token: usize| token.checked_sub(first_line).unwrap_or(SMALL.width - 1);
    let token_of = |line: &str| first_line + lines.binary_search(&line).unwrap();
    let mut successors = vec![END_TOKEN; SMALL.width];
    for pair in SCRIPT.iter().flat_map(|line| line.windows(2)) {
        successors[dimension(token_of(pair[0]))] = token_of(pair[1]);
    }

    let size = vocabulary.len();
    let shape = Shape {
        vocabulary: size,
        ..SMALL
    };
    let mut model = synthetic::model(&shape, &[Format::F32], false);
    let embeddings = matrix(size, SMALL.width, |token, at| at == dimension(token));
    let output = matrix(size, SMALL.width, |token, at| successors[at] == token);
    model.tensor("token_embd.weight", embeddings);
    model.tensor("output.weight", output);
    // The script's token gets a logit of 64 and the others 0, so sampling cannot stray.
    model.tensor("output_norm.weight", models::norm_weights(4.0));
    for layer in 0..SMALL.layers {
        for (name, columns) in [("attn_output", SMALL.width), ("ffn_down", SMALL.hidden)] {
            let zeros = matrix(SMALL.width, columns, |_, _| false);
            model.tensor(&format!("blk.{layer}.{name}.weight"), zeros);
        }
    }
    models::set_sentence_piece(&mut model, vocabulary);
    model
}

pub fn with_jinja_template() -> Writer {
    let mut model = model();
    model.set("tokenizer.chat_template", JINJA_TEMPLATE);
    model
}

fn matrix(rows: usize, columns: usize, is_one: impl Fn(usize, usize) -> bool) -> Tensor {
    let value = |at: usize| f32::from(is_one(at / columns, at % columns));
    let bytes = (0..rows * columns).map(value).flat_map(f32::to_le_bytes);
    Tensor::new(Format::F32, columns, bytes.collect())
}
