//! Prepares JSON schemas for the compiler.

use serde_json::{Map, Value, json};

/// As much as llama.cpp allows between the tokens of JSON. Without a bound, a model can write white
/// space until its context is full.
const WHITE_SPACE: &str = r" |\n{1,2}[ \t]{0,20}";

/// With one of these, an object may need properties that it does not list itself.
const ADDS_PROPERTIES: [&str; 7] = [
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "allOf",
    "anyOf",
    "oneOf",
    "$ref",
];

/// Lenient compiling turns errors into warnings, among which the caller picks.
pub fn with_options(mut schema: Map<String, Value>) -> Value {
    let options = json!({"whitespace_pattern": WHITE_SPACE, "lenient": true});
    schema.insert("x-guidance".into(), options);
    schema.into()
}

/// Allows an object only the properties that it lists, as Ollama and llama.cpp do. JSON Schema
/// would allow others, and small models make them up.
pub fn close_objects(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else {
        return;
    };
    if keywords.get("uniqueItems") == Some(&Value::Bool(false)) {
        keywords.shift_remove("uniqueItems");
    }
    let lists_properties = keywords.contains_key("properties");
    let may_need_others = ADDS_PROPERTIES.iter().any(|&it| keywords.contains_key(it));
    if lists_properties && !may_need_others {
        keywords.insert("additionalProperties".into(), false.into());
    }

    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().for_each(close_objects);
            }
            ("anyOf" | "oneOf", Value::Array(choices)) if !lists_properties => {
                choices.iter_mut().for_each(close_objects);
            }
            ("prefixItems", Value::Array(items)) => items.iter_mut().for_each(close_objects),
            ("items" | "additionalProperties", nested) => close_objects(nested),
            _ => {}
        }
    }
}

/// The schema of a bare call to one of the tools, each given as its name and its parameters.
pub fn call_to_one_of(tools: Vec<(String, Value)>) -> Map<String, Value> {
    let mut definitions = Map::new();
    let mut choices = Vec::new();
    for (index, (name, mut parameters)) in tools.into_iter().enumerate() {
        if !parameters.is_object() {
            parameters = json!({"properties": {}});
        }
        parameters["type"] = "object".into();
        let place = format!("#/$defs/{index}");
        move_references(&mut parameters, &place);
        definitions.insert(index.to_string(), parameters);

        choices.push(json!({
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": {"$ref": place}},
            "required": ["name", "arguments"],
        }));
    }
    Map::from_iter([
        ("anyOf".into(), choices.into()),
        ("$defs".into(), definitions.into()),
    ])
}

/// A reference counts from the root, so it changes when its schema is put inside another.
fn move_references(value: &mut Value, new_root: &str) {
    if let Some(Value::String(reference)) = value.get_mut("$ref")
        && let Some(path) = reference.strip_prefix('#')
    {
        *reference = format!("{new_root}{path}");
    }
    let visit = |nested| move_references(nested, new_root);
    match value {
        Value::Object(fields) => fields.values_mut().for_each(visit),
        Value::Array(items) => items.iter_mut().for_each(visit),
        _ => {}
    }
}
