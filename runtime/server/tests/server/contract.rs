//! The HTTP contract, on a model with random weights.

use std::time::Duration;

use gguf::Format;
use serde_json::{Value, json};

use crate::models::{self, TEXT};
use crate::support::{OURS, Pending, Server, assert_contains, eventually, with};
use crate::{actor, ollama};

const CHAT: &str = "/v1/chat/completions";

fn server(flags: &[&str]) -> Server {
    let model = models::save(&models::sentence_piece(Format::Q8_0));
    Server::start(OURS, model, flags)
}

/// The texts that the events have at a JSON pointer, as one.
fn joined(events: &[Value], pointer: &str) -> String {
    events
        .iter()
        .filter_map(|event| event.pointer(pointer)?.as_str())
        .collect()
}

fn short_completion() -> Value {
    json!({"prompt": "a", "n_predict": 1})
}

fn short_chat() -> Value {
    json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1})
}

#[test]
fn a_seed_fixes_the_answer_whether_streamed_or_not() {
    let server = server(&[]);
    let request = json!({"prompt": "A ship", "seed": 5, "n_predict": 30, "ignore_eos": true});
    let answer = |seed: i32| {
        let reply = server.post("/completion", &with(&request, "seed", seed));
        reply["content"].clone()
    };
    let whole = answer(5);

    let events = server.events("/completion", &request);
    assert_eq!(joined(&events, "/content"), whole);
    let final_event = events.iter().position(|event| event["stop"] == true);
    assert_eq!(final_event, Some(30));

    let events = server.events("/v1/completions", &request);
    assert_eq!(joined(&events, "/choices/0/text"), whole);

    assert_ne!(answer(6), whole);
    assert_ne!(answer(-1), answer(-1), "-1 draws a fresh seed");
}

#[test]
fn a_streamed_chat_adds_up_to_the_whole_one() {
    let server = server(&[]);
    let chat = json!({
        "messages": [{"role": "user", "content": "Ahoy"}],
        "seed": 5,
        "max_tokens": 9,
    });
    let whole = server.post(CHAT, &chat);
    let events = server.events(CHAT, &chat);

    let streamed = joined(&events, "/choices/0/delta/content");
    assert_eq!(streamed, whole["choices"][0]["message"]["content"]);
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "length");
    assert_eq!(events.last().unwrap(), "[DONE]");
}

#[test]
fn an_answer_says_what_ended_it() {
    let server = server(&["-c", "64"]);
    let request = json!({"prompt": [1, 300, 301], "seed": 1, "ignore_eos": true});
    let full = server.post("/completion", &request);
    assert_eq!(full["stop_type"], "limit");
    assert_eq!(full["truncated"], true);
    assert_eq!(full["tokens_predicted"], 64 - 3);

    let text = full["content"].as_str().unwrap();
    let stop: String = text.chars().skip(20).take(9).collect();
    let (before_stop, _) = text.split_once(&stop).unwrap();
    let with_stops = with(&request, "stop", vec!["never said", &stop]);
    let stopped = server.events("/completion", &with_stops);
    assert_eq!(joined(&stopped, "/content"), before_stop);
    assert_eq!(joined(&stopped, "/stop_type"), "word");
    assert_eq!(joined(&stopped, "/stopping_word"), stop);

    // Token 2 is the end token.
    let eager_to_end = json!({"prompt": "a", "logit_bias": {"2": 100}});
    let ended = server.post("/completion", &eager_to_end);
    assert_eq!(ended["stop_type"], "eos");
    assert_eq!(ended["content"], "");
    assert_eq!(ended["tokens_predicted"], 1);

    let empty = server.post("/completion", &with(&request, "n_predict", 0));
    assert_eq!(empty["tokens_predicted"], 0);
}

#[test]
fn a_control_token_is_hidden_and_can_be_a_stop_sequence() {
    let server = Server::start(OURS, models::save(&actor::model()), &[]);
    let request = json!({"prompt": "<say>"});
    let content = |request: &Value| server.post("/completion", request)["content"].take();
    assert_eq!(content(&request), "Rome. Or Milan.");
    assert_eq!(content(&with(&request, "stop", "<|stop|>")), "Rome.");
    assert_eq!(content(&with(&request, "stop", "e.<|stop|> O")), "Rom");
}

#[test]
fn a_chat_has_its_thinking_and_calls_apart() {
    let server = Server::start(OURS, models::save(&actor::with_jinja_template()), &[]);
    let chat = json!({"messages": [{"role": "user", "content": "a"}], "tools": ollama::tools()});
    let events = server.events(CHAT, &chat);
    let delta = |field: &str| joined(&events, &format!("/choices/0/delta/{field}"));
    assert_eq!(delta("reasoning_content"), "Add.");
    assert_eq!(delta("content"), "");
    assert_eq!(delta("tool_calls/0/function/arguments"), r#"{"a":1,"b":2}"#);
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "tool_calls");
}

#[test]
fn a_common_prefix_is_reused_and_changes_nothing() {
    let server = server(&[]);
    // Returns the answer, once it has checked how many prompt tokens came from the cache.
    let ask = |request: &Value, reused: usize| {
        let reply = server.post("/completion", request);
        let length = request["prompt"].as_array().unwrap().len();
        assert_eq!(reply["timings"]["cache_n"], reused);
        assert_eq!(reply["timings"]["prompt_n"], length - reused);
        reply["content"].clone()
    };
    // These have 205 and 250 tokens, and the first 200 are the same.
    let prompt: Vec<u32> = (300..500).chain(700..705).collect();
    let other_prompt: Vec<u32> = (300..550).collect();
    let request = json!({"prompt": prompt, "seed": 1, "n_predict": 8, "cache_prompt": true});

    let fresh = ask(&request, 0);
    // The last token is evaluated again, for its logits.
    assert_eq!(ask(&request, 204), fresh);
    ask(&with(&request, "prompt", other_prompt), 200);
    assert_eq!(ask(&request, 200), fresh);
    assert_eq!(ask(&with(&request, "cache_prompt", false), 0), fresh);
}

fn assert_refused(server: &Server, path: &str, request: &Value, cause: &str) {
    let reply = server.send(path, &request.to_string());
    assert_eq!(reply.status, 400, "{cause}: {}", reply.body);
    let body: Value = serde_json::from_str(&reply.body).unwrap();
    assert_contains(body["error"]["message"].as_str().unwrap(), cause);
}

#[test]
fn a_completion_that_cannot_be_honoured_is_refused_by_name() {
    let server = server(&["-c", "128"]);
    let refused = |field: &str, value: Value, cause: &str| {
        let request = with(&short_completion(), field, value);
        assert_refused(&server, "/completion", &request, cause);
    };
    let unsupported = |field: &str, value: Value| {
        refused(field, value, &format!("{field:?} is not supported"));
    };

    unsupported("n_probs", json!(3));
    unsupported("temprature", json!(1));

    refused("top_p", json!(1.5), "\"top_p\" must be from 0 to 1");
    refused("top_k", json!("many"), "\"top_k\": invalid type");
    refused("stop", json!(vec!["a"; 257]), "at most 256");
    refused(
        "logit_bias",
        json!({"99999": 1}),
        "\"logit_bias\" must map token ids",
    );

    let refused_prompt = |prompt: Value, cause: &str| refused("prompt", prompt, cause);
    refused_prompt(json!([99999]), "a token id must be");
    refused_prompt(json!([]), "the prompt is empty");
    refused_prompt(json!(["a", "b"]), "several prompts");
    refused_prompt(
        json!({"multimodal_data": ["AA=="]}),
        "images are not supported",
    );
    refused_prompt(json!(vec![300; 128]), "request (128 tokens) exceeds");
    refused_prompt(json!(TEXT.repeat(1000)), "request (at least");
}

#[test]
fn a_chat_that_cannot_be_honoured_is_refused_by_name() {
    let server = server(&["-c", "128"]);
    let refused = |field: &str, value: Value, cause: &str| {
        assert_refused(&server, CHAT, &with(&short_chat(), field, value), cause);
    };

    let with_tools = with(&short_chat(), "tools", ollama::tools());
    for path in [CHAT, "/apply-template"] {
        assert_refused(&server, path, &with_tools, "does not support tools");
    }
    refused("response_format", json!({"type": "xml"}), "response_format");
    refused("tool_choice", json!("required"), "tool_choice");
    refused("n", json!(2), "\"n\" is not supported");
    refused("messages", json!([]), "\"messages\" is empty");

    let image = json!({"type": "image_url", "image_url": {"url": "data:,"}});
    let with_image = json!([{"role": "user", "content": [image]}]);
    refused("messages", with_image, "\"image_url\" is not supported");
}

#[test]
fn a_malformed_request_is_refused() {
    let server = server(&["-c", "128"]);
    assert_refused(&server, "/completion", &json!({}), "\"prompt\" is required");
    assert_refused(&server, "/completion", &json!([]), "not a JSON object");
    let negative = json!({"tokens": [-1]});
    assert_refused(&server, "/detokenize", &negative, "a token id must be");

    let over_16_mib = " ".repeat((16 << 20) + 1);
    assert_eq!(server.send("/completion", &over_16_mib).status, 413);
    assert_eq!(server.send("/embedding", "{}").status, 404);
}

#[test]
fn values_that_ask_for_nothing_and_a_byte_order_mark_are_accepted() {
    let server = server(&["-c", "128"]);
    let mut request = short_chat();
    request["tools"] = json!([]);
    request["n"] = json!(1);
    request["logprobs"] = json!(false);
    request["response_format"] = json!({"type": "text"});
    request["grammar"] = json!(null);

    let reply = server.send(CHAT, &format!("\u{feff}{request}\r\n"));
    assert_eq!(reply.status, 200, "{}", reply.body);
}

/// Takes hours unless it is cancelled.
fn endless() -> Value {
    json!({"prompt": "a", "ignore_eos": true, "stream": true})
}

/// A request joins the queue before its fields are checked. So one without a prompt gets 400 if
/// there is room and 503 if not, and it never waits.
fn has_room(server: &Server) -> bool {
    server.send("/completion", "{}").status == 400
}

fn take_last_place(server: &Server, request: &Value) -> Pending {
    let mut pending = None;
    // `has_room` may hold the place just as the request arrives, so it is sent until it stays.
    eventually(|| {
        pending = Some(server.open("/completion", request));
        std::thread::sleep(Duration::from_millis(100));
        !has_room(server)
    });
    pending.unwrap()
}

fn assert_engine_is_free(server: &Server) {
    let reply = server.post("/completion", &short_completion());
    assert_eq!(reply["tokens_predicted"], 1);
}

#[test]
fn the_queue_is_bounded_and_a_client_that_leaves_frees_its_place() {
    let server = server(&["-c", "1000000", "--max-queue", "2"]);
    let mut running = server.open("/completion", &endless());
    assert_eq!(running.status(), 200);
    assert!(has_room(&server));

    let waiting = take_last_place(&server, &endless());
    drop(waiting);
    eventually(|| has_room(&server));

    let unstreamed = take_last_place(&server, &with(&endless(), "stream", false));
    drop(running);
    eventually(|| has_room(&server));
    drop(unstreamed);
    assert_engine_is_free(&server);
}

#[test]
fn a_long_prompt_is_cancelled_part_way() {
    let server = server(&["-c", "1000000"]);
    let request = with(&endless(), "prompt", vec![300; 900_000]);
    let mut running = server.open("/completion", &request);
    assert_eq!(running.status(), 200);

    drop(running);
    assert_engine_is_free(&server);
    assert_contains(&server.log(), "of 900000 prompt tokens");
}
