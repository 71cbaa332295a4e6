mod errors;
mod generated;
mod include;
mod ported;
mod reference;
mod secrets;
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
    let document = Document::new(text, Path::new("etc/test.toml")).with_env(env);
    super::read(document, &mut Default::default(), Default::default())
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

/// Loads the first of `files`, each a name and its text, from a new folder. Errors come as lines of
/// a log, without that folder.
fn load_files(files: &[(&str, &str)]) -> Result<Config, Vec<String>> {
    let folder = tempfile::Builder::new().prefix("[a]*").tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let loaded = super::load(&folder.path().join(files[0].0));
    let folder = format!("{}/", folder.path().display());
    let lines = |all: Diagnostics| {
        all.iter()
            .map(|it| it.to_string().replace(&folder, ""))
            .collect()
    };
    loaded.map(|it| it.config).map_err(lines)
}
