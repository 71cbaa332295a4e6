//! The environment variables that a configuration file uses, which tell its instances apart.

use std::collections::BTreeMap;
use std::path::Path;

use regex::bytes::Regex;

/// By name, each with its value if it is set.
pub type Variables = BTreeMap<String, Option<String>>;

/// With this process's values. It reads the file's text, which need not be valid.
pub fn variables(file: &Path) -> Variables {
    let text = std::fs::read(file).unwrap_or_default();
    let reference = Regex::new(r"\$\{([A-Za-z0-9_]+)(?:\}|:-)").expect("a valid expression");
    let names = reference.captures_iter(&text);
    let names = names.map(|found| String::from_utf8_lossy(&found[1]).into_owned());
    (names.map(|name| (name.clone(), std::env::var(name).ok()))).collect()
}
