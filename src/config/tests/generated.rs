//! The files that follow from the declared keys. [`UPDATE`] writes them again.

use std::path::Path;
use std::{env, fs};

use crate::config::declare::all_keys;

const UPDATE: &str = "EVENKEEL_UPDATE=1 cargo test --lib generated";

fn assert_current(name: &str, generate: impl Fn(&str) -> String) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
    let shipped = fs::read_to_string(&path).unwrap();
    let wanted = generate(&shipped);
    match env::var_os("EVENKEEL_UPDATE") {
        Some(_) => fs::write(path, wanted).unwrap(),
        None => assert!(shipped == wanted, "{name} is out of date: run `{UPDATE}`"),
    }
}

/// Writes the table under each `<!-- keys: PREFIX* -->`. A key goes to the longest prefix it has.
fn with_tables(manual: &str) -> String {
    fn marker(line: &str) -> Option<&str> {
        line.strip_prefix("<!-- keys: ")?.strip_suffix("* -->")
    }
    let table = |prefix: &str| {
        let mut rows = String::from("| Key | Default | Meaning |\n|---|---|---|");
        for (path, key) in all_keys() {
            let markers = manual.lines().filter_map(marker);
            if markers.filter(|it| path.starts_with(it)).max().unwrap() == prefix {
                let default = match (&key.default, key.required) {
                    (Some(default), _) => format!("`{default}`"),
                    (None, Some(_)) => "required".into(),
                    (None, None) => String::new(),
                };
                let (within, name, meaning) = (&path[prefix.len()..], key.name, &key.description);
                rows += &format!("\n| `{within}{name}` | {default} | {meaning} |");
            }
        }
        rows
    };
    let mut paragraphs = Vec::from_iter(manual.trim_end().split("\n\n").map(String::from));
    for at in 1..paragraphs.len() {
        if let Some(rows) = marker(&paragraphs[at - 1]).map(table) {
            paragraphs[at] = rows;
        }
    }
    paragraphs.join("\n\n") + "\n"
}

#[test]
fn the_manual_has_a_row_for_every_key() {
    assert_current("docs/configuration.md", with_tables);
}

#[test]
fn the_shipped_schema_is_current() {
    assert_current("config/evenkeel.schema.json", |_| crate::config::schema());
}
