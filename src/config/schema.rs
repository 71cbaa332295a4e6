//! A JSON Schema of the file, for completion and checks in editors.

use serde_json::{Map, Value, json};

use super::Config;
use super::declare::{KeyInfo, Kind};

/// Any value may come from the environment, and is then written as a string.
const VARIABLE: &str = r"\$\{";

/// It knows the keys and their types. What depends on other keys is left to `check`.
pub fn schema() -> String {
    let mut root = of_kind(&Kind::table::<Config>());
    root["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    root["title"] = "evenkeel configuration".into();
    format!("{root:#}\n")
}

fn of_kind(kind: &Kind) -> Value {
    let text =
        |pattern: &str| json!({ "type": "string", "pattern": format!("{pattern}|{VARIABLE}") });
    let or_variable = |kind: &str| json!({ "type": [kind, "string"], "pattern": VARIABLE });
    match kind {
        Kind::Table(keys) => table(keys),
        Kind::Tables(keys) => json!({ "type": "array", "items": table(keys) }),
        Kind::Bool => or_variable("boolean"),
        Kind::Integer => or_variable("integer"),
        Kind::Number => or_variable("number"),
        Kind::Text => json!({ "type": "string" }),
        Kind::Duration => text("^[0-9].*[a-z]$"),
        Kind::Timeout => text("^[0-9].*[a-z]$|^off$"),
        Kind::Size => json!({ "anyOf": [{ "type": "integer" }, text("^[0-9].*B$|^off$")] }),
        Kind::Words(words) => {
            json!({ "anyOf": [{ "enum": words }, { "type": "string", "pattern": VARIABLE }] })
        }
        Kind::List(item) => {
            json!({ "anyOf": [of_kind(item), { "type": "array", "items": of_kind(item) }] })
        }
        Kind::Map(item) => json!({ "type": "object", "additionalProperties": of_kind(item) }),
        Kind::Either(both) => json!({ "anyOf": both.each_ref().map(of_kind) }),
    }
}

fn table(keys: &[KeyInfo]) -> Value {
    let (mut properties, mut required) = (Map::new(), Vec::new());
    for key in keys {
        let mut property = of_kind(&key.kind);
        property["description"] = key.description.as_str().into();
        if let Some(default) = &key.default {
            property["default"] = json!(default);
        }
        required.extend(key.required.map(|_| key.name));
        properties.insert(key.name.into(), property);
    }
    json!({
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": false,
    })
}
