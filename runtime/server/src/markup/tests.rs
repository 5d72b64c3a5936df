use serde_json::json;

use super::*;

/// Divides `answer` in pieces of every size, and expects `thinking|content|calls`.
#[track_caller]
fn assert_parts(template: &str, prompt: &str, answer: &str, expected: &str) {
    let tags = Tags::of_jinja_template(template);
    let characters: Vec<char> = answer.chars().collect();
    for size in 1..=characters.len() {
        let tools = vec!["add".to_owned(), "call".to_owned()];
        let mut divider = Divider::new(tags.thinking_after(prompt), tags.tool_call.clone(), tools);
        let mut parts = Parts::default();
        for piece in characters.chunks(size) {
            parts.append(divider.push(&String::from_iter(piece), false));
        }
        parts.append(divider.push("", true));

        let describe = |call: &ToolCall| format!("{}{}", call.name, json!(call.arguments));
        let calls: String = parts.calls.iter().map(describe).collect();
        let found = format!("{}|{}|{calls}", parts.thinking, parts.content);
        assert_eq!(found, expected, "in pieces of {size}");
    }
}

#[test]
fn thinking_is_taken_only_from_the_start() {
    let check = |prompt, answer, expected| assert_parts("</think>", prompt, answer, expected);
    check("", " <think>\n a<b\n</think>\n\né ", "a<b\n|é |");
    check("", " a <think>b</think>", "| a <think>b</think>|");
    check("", "<thin", "|<thin|");
    check("", "<think>cut </thi", "cut </thi||");
    check("<think>\n", "a</think>b</think>", "a|b</think>|");
    check("<think></think>\n", "<think>a", "|<think>a|");
}

#[test]
fn calls_follow_their_tag() {
    let check = |answer, expected| assert_parts("<tool_call></think>", "", answer, expected);
    check(
        r#"<think><tool_call></think>So <tool_call>{"name": "add", "arguments": {"b": "}", "a": 1}}
        </tool_call><tool_call>{"name": "call"}</tool_call>"#,
        r#"<tool_call>|So |add{"b":"}","a":1}call{}"#,
    );
    check(
        r#"<tool_call>[{"function": {"name": "add", "arguments": "{\"a\": 1}"}}]"#,
        r#"||add{"a":1}"#,
    );
    check(
        r#"<tool_call>function: add```{"name": "x"}```"#,
        r#"||add{"name":"x"}"#,
    );
}

#[test]
fn granite_may_write_either_tag() {
    for tag in ["<|tool_call|>", "<tool_call>"] {
        let answer = tag.to_owned() + r#"[{"arguments": {"a": 1}, "name": "add"}]"#;
        assert_parts("<|tool_call|>", "", &answer, r#"||add{"a":1}"#);
    }
}

#[test]
fn bare_calls_come_first_in_an_answer() {
    let check = |answer, expected| assert_parts("", "", answer, expected);
    check(
        r#" {"name": "add", "parameters": {"a": 1}}"#,
        r#"||add{"a":1}"#,
    );
    check(r#"{"tool_calls": [{"name": "add"}]}"#, "||add{}");
    check(r#"Try {"name": "add"}"#, r#"|Try {"name": "add"}|"#);
}

#[test]
fn what_is_not_a_call_stays_content() {
    for answer in [
        r#"a <tool_call>{"name": "unknown", "arguments": {}}</tool_call>"#,
        r#"<tool_call>{"name": "add", "arguments": {"cut": {"a": 1}, "#,
        r#"<tool_call>{"name": "add", "arguments": 3}"#,
        r#"{"name": "Ann"}"#,
        r#"{"name": "add", "a": 1}"#,
        "a <tool_c",
        " ",
    ] {
        assert_parts("<tool_call>", "", answer, &format!("|{answer}|"));
        assert_parts("", "", answer, &format!("|{answer}|"));
    }
}

#[test]
fn a_broken_call_costs_neither_its_text_nor_the_other_calls() {
    let call = r#"<tool_call>{"name": "add"}</tool_call>"#;
    let broken = r#"<tool_call>{"name": add}</tool_call>"#;
    let answer = [call, broken, call, "<tool_call>{"].concat();
    let expected = format!("|{broken}<tool_call>{{|add{{}}add{{}}");
    assert_parts("<tool_call>", "", &answer, &expected);

    assert_parts("", "", r#"[{"name": "add"}] Done."#, "|Done.|add{}");
}
