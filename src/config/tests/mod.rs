mod errors;
mod generated;
mod reference;
mod values;

use std::path::Path;

use super::reader::Document;
use super::{Config, Diagnostics, Loaded};

fn try_load(text: &str) -> Result<Loaded, Diagnostics> {
    let env = |name: &str| match name {
        "PORT" => Some("8081".into()),
        "EMPTY" => Some(String::new()),
        "TRICKY" => Some("${PORT}".into()),
        _ => None,
    };
    super::read(Document::new(text, Path::new("etc/test.toml")).with_env(env))
}

fn load(text: &str) -> Config {
    let loaded = try_load(text).unwrap_or_else(|errors| panic!("{errors}"));
    loaded.config
}

/// A first file, with more lines for its frontend and for its pool.
fn file(frontend: &str, pool: &str) -> String {
    format!(
        "[frontends.web]\nlisten = ':8080'\npool = 'app'\n{frontend}\n\
         [pools.app]\nbackends = ['10.0.0.1:9000']\n{pool}\n"
    )
}

/// A file with one route for each inline table's worth of keys.
fn routes(each: &[&str]) -> String {
    file(&format!("routes = [{{ {} }}]", each.join(" },\n{ ")), "")
}
