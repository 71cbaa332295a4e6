//! The table of keys against the reader, the schema, the manual and the examples.

use std::collections::BTreeSet;
use std::fs;

use toml::Value;

use super::{load, try_load};
use crate::config::keys::{self, Kind, REQUIRED, SECTIONS};

fn reference() -> Value {
    toml::from_str(include_str!("../../../config/reference.toml")).unwrap()
}

/// A table of the reference file: its dotted path among the keys, and the steps that lead to it.
type Found = (String, Vec<String>);

fn tables(value: &Value, path: &str, steps: Vec<String>, found: &mut Vec<Found>) {
    let step = |step: String| [steps.clone(), vec![step]].concat();
    let kind = keys::all().find(|(other, _)| path == format!("{other}."));
    match (value, kind.map(|(_, entry)| entry.1)) {
        (Value::Array(items), _) => (items.iter().enumerate())
            .for_each(|(index, item)| tables(item, path, step(index.to_string()), found)),
        (Value::Table(named), Some(Kind::Map(_))) => (named.iter())
            .for_each(|(name, one)| tables(one, &format!("{path}NAME."), step(name.into()), found)),
        (Value::Table(table), _) => {
            found.push((path.into(), steps.clone()));
            for (key, inner) in table {
                tables(inner, &format!("{path}{key}."), step(key.into()), found);
            }
        }
        _ => {}
    }
}

fn all_tables() -> Vec<Found> {
    let mut found = Vec::new();
    tables(&reference(), "", Vec::new(), &mut found);
    found
}

fn at<'v>(root: &'v mut Value, steps: &[String]) -> &'v mut toml::Table {
    let table = steps
        .iter()
        .fold(root, |value, step| match step.parse::<usize>() {
            Ok(index) => &mut value[index],
            Err(_) => &mut value[step],
        });
    table.as_table_mut().unwrap()
}

/// The reference file, with one key of one table set or removed.
fn edited(steps: &[String], key: &str, value: Option<Value>) -> String {
    let mut root = reference();
    match value {
        Some(value) => at(&mut root, steps).insert(key.into(), value),
        None => at(&mut root, steps).remove(key),
    };
    toml::to_string(&root).unwrap()
}

fn keys_in_reference() -> Vec<(String, Vec<String>, String)> {
    let of_table = |(path, steps): Found| {
        let keys: Vec<_> = at(&mut reference(), &steps).keys().cloned().collect();
        (keys.into_iter()).map(move |key| (format!("{path}{key}"), steps.clone(), key))
    };
    all_tables().into_iter().flat_map(of_table).collect()
}

fn described() -> BTreeSet<String> {
    keys::all().map(|(path, _)| path).collect()
}

#[test]
fn the_reference_file_has_every_key() {
    let used = keys_in_reference().into_iter().map(|(path, ..)| path);
    assert_eq!(used.collect::<BTreeSet<_>>(), described());
}

#[test]
fn the_reader_asks_for_just_the_described_keys() {
    let mut asked = BTreeSet::new();
    for (path, steps) in all_tables() {
        let errors = try_load(&edited(&steps, "zzzzzzzz", Some(1.into()))).unwrap_err();
        let error = errors.iter().next().unwrap().to_string();
        let (_, listed) = error.split_once("expected").unwrap();
        let listed = listed.split('`').skip(1).step_by(2);
        asked.extend(listed.map(|key| format!("{path}{key}")));
    }
    assert_eq!(asked, described());
}

#[test]
fn stated_defaults_and_requirements_are_the_real_ones() {
    let mut unproven: BTreeSet<_> = (keys::all().filter(|(_, entry)| !entry.2.is_empty()))
        .map(|(path, _)| path)
        .collect();
    for (path, steps, key) in keys_in_reference() {
        let (_, (_, _, default, _)) = keys::all().find(|(other, _)| *other == path).unwrap();
        if default.is_empty() {
            continue;
        }
        match (*default, try_load(&edited(&steps, &key, None))) {
            (REQUIRED, without) => assert!(without.is_err(), "{path} is not required"),
            // Other keys of this table depend on it.
            (_, Err(_)) => continue,
            (_, Ok(without)) => {
                let stated = load(&edited(&steps, &key, Some(default.parse().unwrap())));
                assert_eq!(stated, without.config, "{path}");
            }
        }
        unproven.remove(&path);
    }
    assert_eq!(Vec::from_iter(unproven), ["pools.NAME.algorithm"]);
    let pool = crate::config::Pool::new("", []);
    let (_, algorithm) = keys::all().find(|(_, e)| e.0 == "algorithm").unwrap();
    assert_eq!(algorithm.2, format!("\"{}\"", pool.algorithm));
}

#[test]
fn no_value_of_the_wrong_type_is_accepted() {
    for (path, steps, key) in keys_in_reference() {
        let date = "1979-05-27".parse().map(Value::Datetime).unwrap();
        assert!(
            try_load(&edited(&steps, &key, Some(date))).is_err(),
            "{path}"
        );
    }
}

#[test]
fn the_manual_has_a_row_for_every_key() {
    let manual = include_str!("../../../docs/configuration.md");
    for (table, entries) in SECTIONS {
        let rows = entries
            .iter()
            .map(|(name, _, default, description)| match *default {
                "" | REQUIRED => format!("| `{name}` | {default} | {description} |\n"),
                _ => format!("| `{name}` | `{default}` | {description} |\n"),
            });
        let rows = format!("|---|---|---|\n{}\n", rows.collect::<String>());
        assert!(manual.contains(&rows), "`{table}` should have:\n{rows}");
    }
}

#[test]
fn the_shipped_schema_is_current() {
    let shipped = include_str!("../../../config/evenkeel.schema.json");
    let cure = "run `evenkeel schema > config/evenkeel.schema.json`";
    assert!(shipped == crate::config::schema(), "{cure}");
}

#[test]
fn the_examples_load_without_a_warning() {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap();
    let paths = folder.map(|entry| entry.unwrap().path());
    let examples: Vec<_> =
        (paths.filter(|path| path.extension() == Some("toml".as_ref()))).collect();
    assert!(examples.len() >= 4);
    for path in examples {
        let loaded = try_load(&fs::read_to_string(&path).unwrap());
        let warnings = loaded.unwrap_or_else(|e| panic!("{path:?}: {e}")).warnings;
        assert!(warnings.is_empty(), "{path:?}: {warnings}");
    }
}
