//! The HTTP contract, on a model with random weights.

use gguf::Format;
use serde_json::{Value, json};

use crate::models::{self, TEXT};
use crate::support::{OURS, Server, eventually, with};

fn server(flags: &[&str]) -> Server {
    Server::start(
        OURS,
        models::save(&models::sentence_piece(Format::Q8_0)),
        flags,
    )
}

fn joined(events: &[Value], pointer: &str) -> String {
    events
        .iter()
        .filter_map(|event| event.pointer(pointer)?.as_str())
        .collect()
}

#[test]
fn a_seed_fixes_the_answer_whether_streamed_or_not() {
    let server = server(&[]);
    let request = json!({"prompt": "A ship", "seed": 5, "n_predict": 30, "ignore_eos": true});
    let whole = server.post("/completion", &request)["content"].clone();
    let events = server.events("/completion", &request);
    assert_eq!(joined(&events, "/content"), whole);
    assert_eq!(
        events.iter().position(|event| event["stop"] == true),
        Some(30)
    );
    assert_eq!(
        joined(
            &server.events("/v1/completions", &request),
            "/choices/0/text"
        ),
        whole
    );
    assert_ne!(
        server.post("/completion", &with(&request, "seed", 6))["content"],
        whole
    );
    let unseeded = || server.post("/completion", &with(&request, "seed", -1))["content"].clone();
    assert_ne!(unseeded(), unseeded());

    let chat =
        json!({"messages": [{"role": "user", "content": "Ahoy"}], "seed": 5, "max_tokens": 9});
    let (whole, events) = (
        server.post("/v1/chat/completions", &chat),
        server.events("/v1/chat/completions", &chat),
    );
    assert_eq!(
        joined(&events, "/choices/0/delta/content"),
        whole["choices"][0]["message"]["content"]
    );
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "length");
    assert_eq!(events[events.len() - 1], "[DONE]");
}

#[test]
fn an_answer_says_what_ended_it() {
    let server = server(&["-c", "64"]);
    let request = json!({"prompt": [1, 300, 301], "seed": 1, "ignore_eos": true});
    let full = server.post("/completion", &request);
    assert_eq!(
        json!([
            full["stop_type"],
            full["truncated"],
            full["tokens_predicted"]
        ]),
        json!(["limit", true, 61])
    );

    let text = full["content"].as_str().unwrap();
    let stop: String = text.chars().skip(20).take(9).collect();
    let stopped = server.events(
        "/completion",
        &with(&request, "stop", ["never said", &stop].as_slice()),
    );
    assert_eq!(
        joined(&stopped, "/content"),
        text.split(&stop).next().unwrap()
    );
    assert_eq!(
        (
            joined(&stopped, "/stop_type"),
            joined(&stopped, "/stopping_word")
        ),
        ("word".into(), stop)
    );

    let ended = server.post(
        "/completion",
        &json!({"prompt": "a", "logit_bias": {"2": 100}}),
    );
    assert_eq!(
        json!([
            ended["stop_type"],
            ended["content"],
            ended["tokens_predicted"]
        ]),
        json!(["eos", "", 1])
    );
    assert_eq!(
        server.post("/completion", &with(&request, "n_predict", 0))["tokens_predicted"],
        0
    );
}

#[test]
fn a_common_prefix_is_reused_and_changes_nothing() {
    let server = server(&[]);
    let ask = |prompt: Vec<u32>, cache: bool| {
        let reply = server.post(
            "/completion",
            &json!({"prompt": prompt, "seed": 1, "n_predict": 8, "cache_prompt": cache}),
        );
        (
            reply["content"].clone(),
            json!([reply["timings"]["cache_n"], reply["timings"]["prompt_n"]]),
        )
    };
    let prompt = || (300..500).chain(700..705).collect();
    let (fresh, counts) = ask(prompt(), true);
    assert_eq!(counts, json!([0, 205]));
    assert_eq!(ask(prompt(), true), (fresh.clone(), json!([204, 1])));
    assert_eq!(ask((300..550).collect(), true).1, json!([200, 50]));
    assert_eq!(ask(prompt(), true), (fresh.clone(), json!([200, 5])));
    assert_eq!(ask(prompt(), false), (fresh, json!([0, 205])));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let server = server(&["-c", "128"]);
    let plain = json!({"prompt": "a", "n_predict": 1});
    let chat = json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1});
    let said = |message: Value| with(&chat, "messages", [message].as_slice());
    let image = json!([{"type": "image_url", "image_url": {"url": "data:,"}}]);
    for (path, body, expected) in [
        (
            "/completion",
            with(&plain, "grammar", "root ::= \"a\""),
            "\"grammar\" is not supported",
        ),
        (
            "/completion",
            with(&plain, "json_schema", json!({"type": "object"})),
            "\"json_schema\" is not supported",
        ),
        (
            "/completion",
            with(&plain, "json_schema", json!({})),
            "\"json_schema\" is not supported",
        ),
        (
            "/completion",
            with(&plain, "n_probs", 3),
            "\"n_probs\" is not supported",
        ),
        (
            "/completion",
            with(&plain, "temprature", 1),
            "\"temprature\" is not supported",
        ),
        (
            "/completion",
            with(&plain, "top_p", 1.5),
            "\"top_p\" must be from 0 to 1",
        ),
        (
            "/completion",
            with(&plain, "top_k", "many"),
            "\"top_k\": invalid type",
        ),
        (
            "/completion",
            with(&plain, "stop", vec!["a"; 257]),
            "at most 256",
        ),
        (
            "/completion",
            with(&plain, "logit_bias", json!({"99999": 1})),
            "\"logit_bias\" must map token ids",
        ),
        (
            "/completion",
            with(&plain, "prompt", vec![99999]),
            "a token id must be",
        ),
        (
            "/completion",
            with(&plain, "prompt", json!([])),
            "the prompt is empty",
        ),
        (
            "/completion",
            with(&plain, "prompt", vec!["a", "b"]),
            "several prompts",
        ),
        (
            "/completion",
            with(&plain, "prompt", json!({"multimodal_data": ["AA=="]})),
            "images are not supported",
        ),
        (
            "/completion",
            with(&plain, "prompt", vec![300; 128]),
            "request (128 tokens) exceeds",
        ),
        (
            "/completion",
            with(&plain, "prompt", TEXT.repeat(1000)),
            "request (at least",
        ),
        ("/completion", json!({}), "\"prompt\" is required"),
        ("/completion", json!([]), "not a JSON object"),
        ("/detokenize", json!({"tokens": [-1]}), "a token id must be"),
        (
            "/apply-template",
            with(&chat, "tools", json!([{"type": "function"}])),
            "\"tools\" is not supported",
        ),
        (
            "/v1/chat/completions",
            with(&chat, "tools", json!([{"type": "function"}])),
            "\"tools\" is not supported",
        ),
        (
            "/v1/chat/completions",
            with(&chat, "response_format", json!({"type": "json_object"})),
            "response_format",
        ),
        (
            "/v1/chat/completions",
            with(&chat, "n", 2),
            "\"n\" is not supported",
        ),
        (
            "/v1/chat/completions",
            with(&chat, "messages", json!([])),
            "\"messages\" is empty",
        ),
        (
            "/v1/chat/completions",
            said(json!({"role": "tool", "content": "a"})),
            "role \"tool\" is not supported",
        ),
        (
            "/v1/chat/completions",
            said(json!({"role": "user", "content": image})),
            "\"image_url\" is not supported",
        ),
    ] {
        let (status, reply) = server.send(path, &body.to_string());
        let reply: Value = serde_json::from_str(&reply).unwrap();
        assert!(
            status == 400
                && reply["error"]["message"]
                    .as_str()
                    .unwrap()
                    .contains(expected),
            "{expected}: {reply}"
        );
    }
    assert_eq!(
        server.send("/completion", &" ".repeat((16 << 20) + 1)).0,
        413
    );
    assert_eq!(server.send("/embedding", "{}").0, 404);

    let mut harmless = chat;
    let extra = json!({"tools": [], "n": 1, "logprobs": false, "response_format": {"type": "text"}, "grammar": null});
    harmless
        .as_object_mut()
        .unwrap()
        .extend(extra.as_object().unwrap().clone());
    assert_eq!(
        server
            .send("/v1/chat/completions", &format!("\u{feff}{harmless}\r\n"))
            .0,
        200
    );
}

/// Takes hours unless it is cancelled.
fn endless() -> Value {
    json!({"prompt": "a", "ignore_eos": true, "stream": true})
}

#[test]
fn the_queue_is_bounded_and_a_client_that_leaves_frees_its_place() {
    let server = server(&["-c", "1000000", "--max-queue", "2"]);
    // It joins the queue before it is read, so its status tells whether there is room, and it never waits.
    let has_room = || server.send("/completion", "{}").0 == 400;
    let mut running = server.open("/completion", &endless());
    assert_eq!(running.status(), 200);
    assert!(has_room());

    let join = |body: Value| {
        let mut pending = None;
        // A probe may hold the last place just as the request arrives, so it is sent until it stays.
        eventually(|| {
            pending = Some(server.open("/completion", &body));
            std::thread::sleep(std::time::Duration::from_millis(100));
            !has_room()
        });
        pending.unwrap()
    };
    drop(join(endless()));
    eventually(has_room);

    let unstreamed = join(with(&endless(), "stream", false));
    drop(running);
    eventually(has_room);
    drop(unstreamed);
    assert_eq!(
        server.post("/completion", &json!({"prompt": "a", "n_predict": 1}))["tokens_predicted"],
        1
    );
}

#[test]
fn a_long_prompt_is_cancelled_part_way() {
    let server = server(&["-c", "1000000"]);
    let mut reading = server.open(
        "/completion",
        &with(&endless(), "prompt", vec![300; 900_000]),
    );
    assert_eq!(reading.status(), 200);
    drop(reading);
    assert_eq!(
        server.post("/completion", &json!({"prompt": "a", "n_predict": 1}))["tokens_predicted"],
        1
    );
    assert!(
        server.log().contains("of 900000 prompt tokens"),
        "{}",
        server.log()
    );
}
