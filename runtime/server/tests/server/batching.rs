//! Several requests at once.

use gguf::Format;
use serde_json::{Value, json};

use crate::models::{self, save};
use crate::support::{OURS, Server, with};

fn server(flags: &[&str]) -> Server {
    Server::start(OURS, save(&models::sentence_piece(Format::Q8_0)), flags)
}

/// Prompts share starts of many lengths, and some requests have a schema or penalties.
fn varied_request(seed: u64) -> Value {
    let mut random = fastrand::Rng::with_seed(seed);
    let common = 300..300 + random.u32(..150);
    let own: Vec<u32> = (0..random.u32(1..60))
        .map(|_| random.u32(300..900))
        .collect();
    let prompt: Vec<u32> = common.chain(own).collect();
    let schema = json!({"type": "array", "items": {"type": "string"}, "minItems": 20});
    json!({
        "prompt": prompt,
        "seed": seed,
        "n_predict": random.u32(1..40),
        "repeat_penalty": random.choice([1.0, 1.3]),
        "json_schema": random.choice([Value::Null, Value::Null, schema]),
        "return_tokens": true,
    })
}

/// On the CPU a token's logits do not depend on what else is in the batch. So any trace of another
/// client's text would show.
#[test]
fn each_answer_is_the_one_that_it_would_be_alone() {
    const CLIENTS: u64 = 7;
    const ROUNDS: u64 = 6;
    let alone = server(&["-c", "256"]);
    let shared = server(&["-c", "1024", "-np", "4", "-b", "32"]);

    let run_client = |client: u64| {
        let mut reused = 0;
        for round in 0..ROUNDS {
            let request = varied_request(client * ROUNDS + round);
            // Clients that leave free their sequences at any point.
            drop(shared.open("/completion", &varied_request(1000 + round)));
            let found = shared.post("/completion", &request);
            let expected = alone.post("/completion", &with(&request, "cache_prompt", false));
            assert_eq!(found["tokens"], expected["tokens"], "{request}");
            reused += found["timings"]["cache_n"].as_u64().unwrap();
        }
        assert!(reused > 0);
    };
    std::thread::scope(|scope| {
        for client in 0..CLIENTS {
            scope.spawn(move || run_client(client));
        }
    });
}

/// With this many schemas, the tokens of a step are picked on several threads.
#[test]
fn many_answers_to_schemas_are_those_that_they_would_be_alone() {
    const CLIENTS: u64 = 8;
    let alone = server(&["-c", "512"]);
    let shared = server(&["-c", "4096", "-np", "8"]);

    let run_client = |client: u64| {
        let schema = json!({"type": "array", "items": {"type": "string"}, "minItems": 500});
        let request = with(&varied_request(client), "json_schema", schema);
        let request = with(&request, "n_predict", 200);
        let found = shared.post("/completion", &request);
        let expected = alone.post("/completion", &request);
        assert_eq!(found["tokens"], expected["tokens"], "{request}");
    };
    std::thread::scope(|scope| {
        for client in 0..CLIENTS {
            scope.spawn(move || run_client(client));
        }
    });
}

#[test]
fn a_request_is_answered_beside_an_endless_answer_and_an_endless_prompt() {
    let server = server(&["-c", "1500000", "-np", "3"]);
    let endless = json!({"prompt": "a", "ignore_eos": true, "stream": true});
    let mut answering = server.open("/completion", &endless);
    let mut reading = server.open("/completion", &with(&endless, "prompt", vec![300; 490_000]));
    assert_eq!([answering.status(), reading.status()], [200, 200]);

    let request = json!({"prompt": vec![301; 200], "n_predict": 5, "ignore_eos": true});
    assert_eq!(server.post("/completion", &request)["tokens_predicted"], 5);
}

#[test]
fn chats_keep_their_own_caches_and_share_a_common_start() {
    let server = server(&["-c", "1024", "-np", "2"]);
    let reused = |own: u32, length: usize| {
        let prompt = [vec![300; 20], vec![own; length]].concat();
        let reply = server.post("/completion", &json!({"prompt": prompt, "n_predict": 1}));
        reply["timings"]["cache_n"].clone()
    };
    assert_eq!(reused(400, 100), 0);
    assert_eq!(reused(500, 100), 20);
    assert_eq!(reused(400, 110), 120);
    assert_eq!(reused(500, 110), 120);
}

#[test]
fn a_full_context_forgets_its_older_half_and_goes_on() {
    let server = server(&["-c", "64", "--context-shift"]);
    let tokens = |prompt: &[u32], count: usize| -> Vec<u32> {
        let request = json!({
            "prompt": prompt,
            "n_predict": count,
            "n_keep": 3,
            "temperature": 0,
            "ignore_eos": true,
            "return_tokens": true,
        });
        serde_json::from_value(server.post("/completion", &request)["tokens"].take()).unwrap()
    };

    let prompt: Vec<u32> = (300..360).collect();
    let all = [prompt.clone(), tokens(&prompt, 15)].concat();
    // The first token and three more stay, and of the other 60 the last 30.
    let shifted = [&all[..4], &all[34..65]].concat();
    assert_eq!(all[65..], tokens(&shifted, 10));
}
