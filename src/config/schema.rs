//! A JSON Schema of the file, for completion and checks in editors.

use serde_json::{Map, Value, json};

use super::keys::{self, Entry, Kind, REQUIRED};

/// Any value may come from the environment, and is then written as a string.
const VARIABLE: &str = r"\$\{";

/// It knows the keys and their types. What depends on other keys is left to `check`.
pub fn schema() -> String {
    let all: Vec<_> = keys::all().collect();
    let mut root = of_kind(Kind::Table, "", &all);
    root["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    root["title"] = "evenkeel configuration".into();
    format!("{root:#}\n")
}

/// `prefix` is what the paths of the keys inside it start with.
fn of_kind(kind: Kind, prefix: &str, all: &[(String, &Entry)]) -> Value {
    let inner = |kind: &Kind| of_kind(*kind, prefix, all);
    let text =
        |pattern: &str| json!({ "type": "string", "pattern": format!("{pattern}|{VARIABLE}") });
    let or_variable = |kind: &str| json!({ "type": [kind, "string"], "pattern": VARIABLE });
    match kind {
        Kind::Table => table(prefix, all),
        Kind::Tables => json!({ "type": "array", "items": inner(&Kind::Table) }),
        Kind::Bool => or_variable("boolean"),
        Kind::Integer => or_variable("integer"),
        Kind::Number => or_variable("number"),
        Kind::Text => json!({ "type": "string" }),
        Kind::Duration => text("^[0-9].*[a-z]$"),
        Kind::Timeout => text("^[0-9].*[a-z]$|^off$"),
        Kind::Size => json!({ "anyOf": [{ "type": "integer" }, text("^[0-9].*B$|^off$")] }),
        Kind::Word(words) => {
            json!({ "anyOf": [{ "enum": words() }, { "type": "string", "pattern": VARIABLE }] })
        }
        Kind::List(item) => {
            json!({ "anyOf": [inner(item), { "type": "array", "items": inner(item) }] })
        }
        Kind::Map(item) => {
            let item = of_kind(*item, &format!("{prefix}NAME."), all);
            json!({ "type": "object", "additionalProperties": item })
        }
        Kind::Either(one, other) => json!({ "anyOf": [inner(one), inner(other)] }),
    }
}

fn table(prefix: &str, all: &[(String, &Entry)]) -> Value {
    let (mut properties, mut required) = (Map::new(), Vec::new());
    for (path, (_, kind, default, description)) in all {
        let Some(name) = path.strip_prefix(prefix).filter(|name| !name.contains('.')) else {
            continue;
        };
        let mut property = of_kind(*kind, &format!("{path}."), all);
        property["description"] = (*description).into();
        if *default == REQUIRED {
            required.push(name);
        } else if let Ok(default) = default.parse::<toml::Value>() {
            property["default"] = json!(default);
        }
        properties.insert(name.into(), property);
    }
    json!({
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": false,
    })
}
