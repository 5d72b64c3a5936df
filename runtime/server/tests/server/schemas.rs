//! Answers that are held to a schema or a grammar.

use std::process::Command;

use fastrand::Rng;
use gguf::Format;
use serde_json::{Map, Value, json};

use crate::models::{self, save};
use crate::peers::python_with_clients;
use crate::support::{OURS, Server, assert_contains, output, with};
use crate::{actor, ollama};

const SCHEMAS: u64 = 150;

/// Reads pairs of a schema and an answer from a file.
const VALIDATE: &str = "
import json, sys, jsonschema
validator = jsonschema.Draft202012Validator
for schema, answer in json.load(open(sys.argv[1])):
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(answer))
";

/// Everything is bounded, since random weights would go on for ever where they may.
fn random_schema(random: &mut Rng, depth: u32) -> Value {
    let low = random.i32(-50..50);
    let count = random.usize(..4);
    let kinds = if depth == 0 { 9 } else { 15 };
    let kind = random.u8(..kinds);
    let mut nested = || random_schema(random, depth - 1);
    match kind {
        0 => json!({"type": ["boolean", "null"]}),
        1 => json!({"type": "integer", "minimum": low, "exclusiveMaximum": low + 200}),
        2 => json!({"type": "integer", "minimum": low, "maximum": 99, "multipleOf": count + 2}),
        3 => json!({"type": "number", "minimum": low, "maximum": 60, "multipleOf": 0.25}),
        4 => json!({"type": "string", "minLength": count, "maxLength": count + 6}),
        5 => json!({"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"}),
        6 => json!({"type": "string", "format": (["date", "ipv4", "uuid"][count % 3])}),
        7 => json!({"enum": ["a \"b\"", "船", low, null, {"x": [1]}]}),
        8 => json!({"$ref": "#/$defs/pair"}),
        9 => json!({"type": "array", "items": nested(), "minItems": count / 2, "maxItems": 3}),
        10 => json!({"type": "array", "prefixItems": [nested(), nested()], "items": false}),
        11 => json!({"anyOf": [nested(), nested()]}),
        _ => random_object(random, depth),
    }
}

fn random_object(random: &mut Rng, depth: u32) -> Value {
    let mut properties = Map::new();
    let mut required = Vec::new();
    for name in &["the ship", "é", "type", "$ref"][..random.usize(1..=4)] {
        properties.insert(name.to_string(), random_schema(random, depth - 1));
        if random.u8(..3) > 0 {
            required.push(name);
        }
    }
    json!({"type": "object", "properties": properties, "required": required})
}

fn random_server() -> Server {
    let model = save(&models::sentence_piece(Format::Q8_0));
    Server::start(OURS, model, &["-c", "4096"])
}

/// The text of an answer that ends by itself.
#[track_caller]
fn answer(server: &Server, request: &Value) -> String {
    let reply = server.post("/completion", request);
    assert_eq!(reply["stop_type"], "eos", "{request}: {reply}");
    reply["content"].as_str().unwrap().to_owned()
}

#[test]
fn every_answer_to_a_generated_schema_is_valid() {
    let Some(python) = python_with_clients() else {
        return;
    };
    let server = random_server();
    let mut cases = Vec::new();
    for seed in 0..SCHEMAS {
        let mut random = Rng::with_seed(seed);
        let mut schema = random_schema(&mut random, 3);
        let side = json!({"type": "integer", "minimum": 0, "maximum": 9});
        let pair = json!({"type": "object", "properties": {"l": side, "r": side}});
        schema["$defs"] = json!({"pair": pair});

        let request = json!({
            "prompt": "A ship",
            "json_schema": schema,
            "seed": seed,
            "temperature": random.choice([0.0, 0.8, 2.0]),
            "top_k": random.choice([0, 40]),
        });
        cases.push(json!([schema, answer(&server, &request)]));
    }

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!(cases).to_string()).unwrap();
    output(Command::new(python).args(["-c", VALIDATE]).arg(file.path()));
}

#[test]
fn a_grammar_in_llama_cpp_s_notation_is_followed() {
    let server = random_server();
    let grammar = r#"
        # The alternatives overlap, which a lexer that takes the longest match would get wrong.
        root ::= "[" Item-1 ("," gap Item-1){1,2} "]"
        Item-1 ::= "\"" ([^"\\\x00-\x1F] | "\\" ["\\/n]){0,3} "\"" |
            ("1" | "12") "2" [0-9]?
        gap ::= ([ \t\n] gap)? | ""
    "#;
    let mut answers = std::collections::BTreeSet::new();
    for seed in 0..20 {
        let request = json!({"prompt": "a", "grammar": grammar, "seed": seed});
        let text = answer(&server, &request);
        let items: Vec<Value> = serde_json::from_str(&text).expect(&text);
        assert!((2..=3).contains(&items.len()), "{text}");
        answers.insert(text);
    }
    assert!(answers.len() > 10, "{answers:?}");
}

#[test]
fn what_cannot_be_guaranteed_is_refused_by_name() {
    let server = random_server();
    for (field, value, cause) in [
        ("json_schema", json!({"uniqueItems": true}), "uniqueItems"),
        ("json_schema", json!({"$ref": "other.json"}), "other.json"),
        ("json_schema", json!({"enum": []}), "Unsatisfiable"),
        ("json_schema", json!("object"), "invalid type"),
        ("grammar", json!("root ::= other"), "is not defined"),
        ("grammar", json!("root ::= \"a"), "ends inside"),
        (
            "grammar",
            json!("root ::= ".to_owned() + &"(".repeat(99_999)),
            "grammar",
        ),
    ] {
        let request = with(&json!({"prompt": "a"}), field, value);
        let reply = server.send("/completion", &request.to_string());
        assert_eq!(reply.status, 400, "{}", reply.body);
        assert_contains(&reply.body, cause);
    }
}

#[test]
fn schemas_as_libraries_write_them_are_followed() {
    let server = random_server();
    let decimal = json!({"anyOf": [{"const": 1}, {"type": "string", "pattern": "^(?!x)"}]});
    let record = json!({"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0});
    for (schema, expected) in [
        (
            json!({"type": "string", "format": "path", "maxLength": 0}),
            json!(""),
        ),
        (
            json!({"properties": {"a": decimal}, "required": ["a"]}),
            json!({"a": 1}),
        ),
        (json!({"items": false, "uniqueItems": false}), json!([])),
        (record, json!({})),
    ] {
        let text = answer(&server, &json!({"prompt": "a", "json_schema": schema}));
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), expected);
    }
}

#[test]
fn a_schema_that_trips_the_compiler_leaves_the_server_running() {
    let server = random_server();
    let status = |field: &str, value: Value| {
        let request = with(&json!({"prompt": "a", "n_predict": 2}), field, value);
        server.send("/completion", &request.to_string()).status
    };
    let chain = |length: usize| {
        let link = |at: usize| {
            (
                at.to_string(),
                json!({"$ref": format!("#/$defs/{}", at + 1)}),
            )
        };
        let mut links: Map<String, Value> = (0..length).map(link).collect();
        links.insert(length.to_string(), json!({"type": "null"}));
        json!({"$ref": "#/$defs/0", "$defs": links})
    };
    assert_eq!(status("json_schema", chain(9_990)), 200);
    assert_eq!(status("json_schema", chain(10_000)), 400);

    let rules: String = (0..16_000)
        .map(|at| format!("{at}::={} ", at + 1))
        .collect();
    let grammar = format!("root::=0 {rules} 16000::=[a]");
    assert_eq!(status("grammar", grammar.into()), 200);

    // The compiler panics on this. Tests always unwind, so they cannot show that a release does.
    assert_eq!(
        status("json_schema", json!({"required": "é".repeat(80)})),
        400
    );
    assert!(!include_str!("../../../Cargo.toml").contains("\"abort\""));
}

#[test]
fn a_schema_starts_after_the_thinking() {
    let server = Server::start(OURS, save(&actor::model()), &[]);
    let parts = |prompt: &str| {
        let request = json!({
            "prompt": prompt,
            "tags": {"thinking": ["<think>", "</think>"]},
            "json_schema": {"enum": [{"city": "Rome"}]},
        });
        let parts = &server.post("/completion", &request)["parts"];
        let content: Value = serde_json::from_str(parts["content"].as_str().unwrap()).unwrap();
        assert_eq!(content, json!({"city": "Rome"}), "{prompt}");
        parts["reasoning_content"].clone()
    };

    assert_eq!(parts("<ponder>"), "Italy?");
    assert_eq!(parts("<think>"), "Italy?");
    assert_eq!(parts("<json>"), Value::Null);
    assert_eq!(parts("<ponder-call>"), "Add.");
    // This one would end its turn without closing its thinking.
    assert_eq!(parts("<muse>"), "Without end");
}

#[test]
fn a_call_that_is_required_fits_its_tool() {
    let mut model = models::sentence_piece(Format::Q8_0);
    model.set("tokenizer.chat_template", actor::JINJA_TEMPLATE);
    let server = Server::start(OURS, save(&model), &[]);

    let mut tools = ollama::tools();
    let parameters = json!({
        "properties": {"side": {"$ref": "#/$defs/side"}},
        "required": ["side"],
        "$defs": {"side": {"enum": ["port"]}},
    });
    let turn = json!({"type": "function", "function": {"name": "turn", "parameters": parameters}});
    tools.as_array_mut().unwrap().push(turn);
    let request = json!({
        "messages": [{"role": "user", "content": "a"}],
        "tools": tools,
        "tool_choice": {"type": "function", "function": {"name": "turn"}},
        "seed": 1,
    });

    let choice = &server.post("/v1/chat/completions", &request)["choices"][0];
    let expected = json!({"name": "turn", "arguments": r#"{"side":"port"}"#});
    assert_eq!(choice["message"]["tool_calls"][0]["function"], expected);
    assert_eq!(choice["finish_reason"], "tool_calls");

    let mut beyond_the_compiler = with(&request, "max_tokens", 1);
    beyond_the_compiler["tools"][1]["function"]["parameters"]["not"] = json!({"required": ["a"]});
    let choice = &server.post("/v1/chat/completions", &beyond_the_compiler)["choices"][0];
    assert_eq!(choice["message"]["content"], "{");
}
