//! The configuration file, as validated, typed settings with every default applied.
//!
//! A timeout is an `Option<Duration>`, and `None` is `"off"`. Settings compare equal when they
//! mean the same, wherever in the file they stand.

mod declare;
mod diagnostic;
mod flags;
pub mod reader;
mod schema;
mod settings;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use declare::Section;
pub use declare::differences;
pub use declare::format::show_duration;
pub use diagnostic::{Diagnostic, Diagnostics, Place, Severity};
pub use flags::{Site, from_flags};
use reader::Document;
pub use reader::Inputs;
pub use schema::schema;
pub use settings::*;

#[derive(Clone, Debug)]
pub struct Loaded {
    pub config: Config,
    pub warnings: Diagnostics,
}

/// Reads and validates the file, with its includes and secrets. It opens no other file that it names.
///
/// The error holds everything that is wrong with it, and the warnings too.
pub fn load(path: &Path) -> Result<Loaded, Diagnostics> {
    load_noting(path, &mut Inputs::default(), None)
}

/// As [`load`], and adds the other files that it read or looked for to `inputs`, even if it fails.
/// What `previous` shows to be valid is not checked again.
pub fn load_noting(
    path: &Path,
    inputs: &mut Inputs,
    previous: Option<&Config>,
) -> Result<Loaded, Diagnostics> {
    let scope = previous.map_or_else(Scope::default, Scope::after);
    read(Document::open(path)?, inputs, scope)
}

/// As [`load`], for a file whose text is at hand.
pub fn parse(text: &str, path: &Path) -> Result<Loaded, Diagnostics> {
    read(
        Document::new(text, path),
        &mut Inputs::default(),
        Scope::default(),
    )
}

fn read(document: Document, inputs: &mut Inputs, mut scope: Scope) -> Result<Loaded, Diagnostics> {
    let document = document.with_homes(declare::home).with_includes();
    let outcome = document.read(|root| {
        let mut config = Config::default();
        config.fill(&root, &mut scope);
        config
    });
    inputs.append(document.into_inputs());
    outcome.map(|(config, warnings)| Loaded { config, warnings })
}

/// The file's `admin.socket`, even if the rest of it is broken: a running proxy must still be
/// found then.
pub fn admin_socket(path: &Path) -> Option<PathBuf> {
    let socket = |root: reader::Table| root.get("admin")?.table()?.get("socket")?.path();
    let document = Document::open(path).ok()?;
    document.peek("socket", socket).map(|socket| socket.path)
}

/// The text of the file and of those that it includes, as far as they can be read.
pub fn texts(path: &Path) -> Vec<String> {
    let document = Document::open(path).map(Document::with_includes);
    document.map_or(Vec::new(), |it| it.texts().map(Into::into).collect())
}
