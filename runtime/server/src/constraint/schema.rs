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

pub fn count_objects(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(count_objects).sum::<usize>(),
        Value::Array(items) => items.iter().map(count_objects).sum(),
        _ => 0,
    }
}

/// Leaves the answers that the schema's author meant, all of which are valid as it was written.
pub fn narrow(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else {
        return;
    };
    remove_what_cannot_matter(keywords);

    // These two rules are llama.cpp's. By JSON Schema's, a number would pass for an untyped object,
    // and small models would make up properties.
    for (keyword, implied_type) in [("properties", "object"), ("items", "array")] {
        if keywords.contains_key(keyword) {
            keywords.entry("type").or_insert(implied_type.into());
        }
    }
    let lists_properties = keywords.contains_key("properties");
    let may_need_others = ADDS_PROPERTIES.iter().any(|&it| keywords.contains_key(it));
    if lists_properties && !may_need_others {
        keywords.insert("additionalProperties".into(), false.into());
    }

    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().for_each(narrow);
            }
            ("anyOf" | "oneOf", Value::Array(choices)) if !lists_properties => {
                choices.iter_mut().for_each(narrow);
            }
            ("prefixItems", Value::Array(items)) => items.iter_mut().for_each(narrow),
            ("items" | "additionalProperties", nested) => narrow(nested),
            _ => {}
        }
    }
}

/// Pydantic and Zod write these, and the compiler would refuse them.
fn remove_what_cannot_matter(keywords: &mut Map<String, Value>) {
    keywords.retain(|keyword, value| match keyword.as_str() {
        "uniqueItems" => *value != false,
        "propertyNames" => *value != json!({"type": "string"}),
        _ => true,
    });
    // A decimal is a number, or a string whose pattern looks ahead. The number will do.
    if let Some(Value::Array(choices)) = keywords.get_mut("anyOf") {
        choices.retain(|choice| {
            let pattern = choice["pattern"].as_str().unwrap_or_default();
            !pattern.contains("(?!") && !pattern.contains("(?=")
        });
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
