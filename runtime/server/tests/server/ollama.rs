//! The same requests, given to the real Ollama and to our front, on one model store.

use serde_json::{Value, json};

use crate::front::Front;
use crate::store::Store;
use crate::support::{OURS, assert_contains, with};

const GENERATE: &str = "/api/generate";
const CHAT: &str = "/api/chat";
const OPENAI_CHAT: &str = "/v1/chat/completions";
const OPENAI_TEXT: &str = "/v1/completions";

const TURN_TEMPLATE: &str = "{{ if .System }}S: {{ .System }} {{ end }}U: {{ .Prompt }} \
    {{ if .Response }}(continued){{ end }}A: {{ .Response }};";

struct Pair {
    ours: Front,
    store: Store,
}

impl Pair {
    fn start() -> Option<Self> {
        let store = Store::start()?;
        let variables = [("OLLAMA_MAX_LOADED_MODELS", "2")];
        let ours = Front::start(OURS.as_ref(), &store.folder(), &variables)?;
        Some(Self { ours, store })
    }

    /// Checks that the replies are equal at each JSON pointer, and returns ours.
    #[track_caller]
    fn agree(&self, path: &str, request: &Value, pointers: &[&str]) -> Value {
        let mut theirs = self.store.ollama.post(path, request);
        let mut ours = self.ours.server.post(path, request);
        remove_call_ids(&mut theirs);
        remove_call_ids(&mut ours);
        for pointer in pointers {
            let expected = theirs.pointer(pointer).expect(pointer);
            assert_eq!(ours.pointer(pointer), Some(expected), "{path} {request}");
        }
        ours
    }

    #[track_caller]
    fn render_alike(&self, path: &str, request: &Value) -> String {
        const PROMPT: &str = "/_debug_info/rendered_template";
        let request = with(request, "_debug_render_only", true);
        let reply = self.agree(path, &request, &[PROMPT]);
        reply.pointer(PROMPT).unwrap().as_str().unwrap().to_owned()
    }
}

/// They are random.
fn remove_call_ids(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, value| name != "id" || !value.to_string().contains("call_"));
            fields.values_mut().for_each(remove_call_ids);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_call_ids),
        _ => {}
    }
}

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

pub fn tools() -> Value {
    let point = json!({"y": {"type": "number", "title": "Y"}, "x": {"type": ["number", "null"]}});
    let properties = json!({
        "b": {"type": "integer", "description": "a < b", "enum": [2, 3]},
        "a": {"anyOf": [{"type": "integer"}, {"type": "object", "properties": point}]},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["a", "b"]});
    json!([{"type": "function", "function": {"name": "add", "parameters": parameters}}])
}

#[test]
fn prompts_are_rendered_alike() {
    let Some(pair) = Pair::start() else { return };
    let extras = "SYSTEM terse\nMESSAGE user hi\nMESSAGE assistant ho";
    pair.store.derive("turns", "bare", TURN_TEMPLATE, extras);
    let actor = crate::actor::GO_TEMPLATE;
    pair.store.derive("primed", "bare", actor, extras);

    let question = said("user", "{{ .System }} <a>");
    let chats = [
        json!([question]),
        json!([said("system", "mine"), question]),
        json!([question, said("System", "late"), question, question]),
        json!([question, said("assistant", "Once upon")]),
        json!([
            said("control", "thinking"),
            said("tool", "1"),
            said("tool", "2")
        ]),
    ];
    for model in ["bare", "actor", "turns", "primed"] {
        for messages in &chats {
            let chat = json!({"model": model, "messages": messages});
            pair.render_alike(CHAT, &chat);
            pair.render_alike(OPENAI_CHAT, &chat);
        }
        let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
        let in_parts = json!({"model": model, "messages": [said("user", parts)]});
        pair.render_alike(OPENAI_CHAT, &in_parts);

        let generate = json!({"model": model, "prompt": "q"});
        pair.render_alike(GENERATE, &generate);
        pair.render_alike(GENERATE, &with(&generate, "system", "mine"));
        pair.render_alike(GENERATE, &with(&generate, "think", false));
        pair.render_alike(GENERATE, &with(&generate, "raw", true));
        pair.render_alike(GENERATE, &with(&generate, "context", vec![300, 301]));
    }
    let own = json!({"model": "turns", "prompt": "q", "template": "{{ .Prompt }}{{ .Nope }}"});
    pair.render_alike(GENERATE, &own);

    let middle = "{{ if .Suffix }}{{ .Prompt }}_{{ .Suffix }}{{ end }}";
    pair.store.derive("middle", "bare", middle, "");
    let insert = json!({"model": "middle", "prompt": "a", "suffix": "c"});
    assert_eq!(pair.render_alike(GENERATE, &insert), "a_c");

    tools_are_rendered_alike(&pair);
    long_chats_are_shortened_alike(&pair);
}

fn tools_are_rendered_alike(pair: &Pair) {
    let chat = |arguments: Value| {
        let call = json!({"id": "call_1", "function": {"name": "add", "arguments": arguments}});
        let messages = json!([
            said("user", "1 + 2?"),
            {"role": "assistant", "thinking": "Hm.", "reasoning": "Hm.", "tool_calls": [call]},
            {"role": "tool", "content": "3", "tool_call_id": "call_1"},
        ]);
        json!({"model": "actor", "messages": messages, "tools": tools()})
    };
    let arguments = json!({"b": 2, "a": {"y": 1.5}});
    let prompt = pair.render_alike(CHAT, &with(&chat(arguments.clone()), "think", "high"));
    assert_contains(&prompt, r#""arguments": {"a":{"y":1.5},"b":2}"#);

    let encoded = chat(arguments.to_string().into());
    assert_contains(&pair.render_alike(OPENAI_CHAT, &encoded), "[tool add]3");
    pair.render_alike(OPENAI_CHAT, &with(&encoded, "reasoning_effort", "none"));
}

fn long_chats_are_shortened_alike(pair: &Pair) {
    let mut messages = Vec::new();
    for turn in 0..40 {
        messages.push(said("user", format!("Question {turn} about the harbour")));
        messages.push(said("assistant", format!("Answer {turn}")));
    }
    messages.insert(7, said("system", "Kept"));
    messages.push(said("user", "Last"));

    for model in ["actor", "turns"] {
        let chat = json!({"model": model, "messages": messages, "options": {"num_ctx": 256}});
        let prompt = pair.render_alike(CHAT, &chat);
        assert!(prompt.contains("Kept") && !prompt.contains("Answer 20"));
        assert_contains(&prompt, "Answer 38");
    }
}

#[test]
fn thinking_and_tool_calls_are_parsed_alike() {
    let Some(pair) = Pair::start() else { return };
    let chat = json!({"model": "actor", "messages": [said("user", "q")], "stream": false});
    let with_tools = with(&chat, "tools", tools());
    let ollama = |request: &Value| pair.agree(CHAT, request, &["/message", "/done_reason"]);
    let openai = |request: &Value| pair.agree(OPENAI_CHAT, request, &["/choices", "/object"]);

    let expected = json!({"role": "assistant", "content": "Rome.", "thinking": "Italy?"});
    assert_eq!(ollama(&chat)["message"], expected);
    let plain = ollama(&with(&chat, "think", false));
    assert_eq!(plain["message"], said("assistant", "Rome."));
    let called = ollama(&with_tools);
    let function = &called["message"]["tool_calls"][0]["function"];
    assert_eq!(function["arguments"], json!({"a": 1, "b": 2}));
    ollama(&with(&with_tools, "think", false));

    openai(&chat);
    openai(&with(&chat, "reasoning_effort", "none"));
    // Ollama writes the arguments in any order.
    let pointers = ["/choices/0/finish_reason", "/choices/0/message/reasoning"];
    pair.agree(OPENAI_CHAT, &with_tools, &pointers);

    let generate = json!({"model": "actor", "prompt": "q", "stream": false});
    pair.agree(GENERATE, &generate, &["/response", "/thinking", "/context"]);
    pair.agree(
        OPENAI_TEXT,
        &generate,
        &["/choices", "/usage/prompt_tokens"],
    );

    models_are_described_alike(&pair);
    the_same_requests_are_accepted(&pair, &generate);
}

fn models_are_described_alike(pair: &Pair) {
    let pointers = ["/capabilities", "/template", "/parameters", "/tensors"];
    pair.agree("/api/show", &json!({"model": "bare"}), &pointers);
    let verbose = json!({"model": "actor", "verbose": true});
    let pointers = ["/capabilities", "/model_info/tokenizer.ggml.tokens"];
    pair.agree("/api/show", &verbose, &pointers);

    let path = "/v1/models/actor:latest";
    assert_eq!(pair.ours.server.get(path), pair.store.ollama.get(path));
}

fn the_same_requests_are_accepted(pair: &Pair, generate: &Value) {
    let odd_options = json!({
        "mirostat": 0, "tfs_z": 1.0, "low_vram": true, "use_mmap": false,
        "top_k": 40.5, "top_p": 1.5, "num_gpu": 99, "seed": null,
    });
    let bare = with(generate, "model", "bare");
    let chat = json!({"model": "bare", "messages": [said("user", "q")]});
    let cases = [
        (GENERATE, with(generate, "options", odd_options), 200),
        (GENERATE, with(generate, "user", "ann"), 200),
        (GENERATE, with(generate, "format", ""), 200),
        (OPENAI_CHAT, with(&chat, "store", true), 200),
        (GENERATE, with(generate, "think", "much"), 400),
        (GENERATE, with(generate, "suffix", "end"), 400),
        (GENERATE, with(&bare, "think", true), 400),
        (CHAT, with(&chat, "tools", tools()), 400),
        (OPENAI_CHAT, with(&chat, "messages", json!([])), 400),
        (OPENAI_CHAT, with(&chat, "model", "absent"), 404),
    ];
    for (path, request, status) in cases {
        for server in [&pair.store.ollama, &pair.ours.server] {
            let reply = server.send(path, &request.to_string());
            assert_eq!(reply.status, status, "{request}: {}", reply.body);
        }
    }
}

#[test]
fn a_trained_model_answers_alike_on_every_endpoint() {
    let Some(pair) = Pair::start() else { return };
    let Some(()) = pair.store.add_smol() else {
        return;
    };
    let template = "<|im_start|>system\n{{ .System }}<|im_end|>\n\
        <|im_start|>user\n{{ .Prompt }}<|im_end|>\n<|im_start|>assistant\n";
    let commands = "SYSTEM You are Bob.\nPARAMETER repeat_penalty 1";
    pair.store.derive("bob", "smol", template, commands);

    let question = "What is your name?";
    let request = json!({
        "model": "bob",
        "prompt": question,
        "messages": [said("user", question)],
        "stream": false,
        "options": {"temperature": 0, "num_predict": 8},
        "temperature": 0,
        "max_tokens": 8,
    });
    let reply = pair.agree(GENERATE, &request, &["/response", "/prompt_eval_count"]);
    assert_contains(reply["response"].as_str().unwrap(), "Bob");
    pair.agree(CHAT, &request, &["/message", "/done_reason"]);
    for path in [OPENAI_CHAT, OPENAI_TEXT] {
        pair.agree(path, &request, &["/choices", "/usage/total_tokens"]);
    }
}
