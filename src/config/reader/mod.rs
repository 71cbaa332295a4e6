//! Reading TOML files into typed values, with every mistake reported at its place.
//!
//! A conversion that fails records an error and gives `None`. The caller carries on with a
//! default, so one run finds every error, and [`Document::read`] then discards what was built.
//!
//! Included files are merged into one tree before any key is read. A span in that tree counts from
//! the start of the main file as if the others followed it, so it also tells which file it is in.

mod expand;
pub(super) mod foreign;
mod include;
mod inputs;
mod strings;
mod suggest;
mod syntax;
mod table;
mod units;
mod value;

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use toml::de::DeTable;

pub use inputs::Inputs;
pub use suggest::suggest;
use syntax::SyntaxErrors;
pub use table::Table;
pub use value::Value;

use super::diagnostic::Source;
use super::{Diagnostic, Diagnostics, Place};

/// For the main file and those that it includes, together.
const LARGEST_TEXT_MIB: usize = 64;
const LARGEST_SECRET_MIB: usize = 1;

pub struct Document {
    main: Arc<Source>,
    follows_include: bool,
    /// In the order of their offsets.
    included: OnceCell<Vec<Arc<Source>>>,
    /// What each `${file:PATH}` stands for. A file is read once, so that all its uses agree.
    secrets: RefCell<HashMap<PathBuf, Result<String, String>>>,
    inputs: RefCell<Inputs>,
    env: fn(&str) -> Option<String>,
    home: fn(&str) -> Option<String>,
    found: RefCell<Diagnostics>,
}

impl Document {
    pub fn open(path: &Path) -> Result<Document, Diagnostics> {
        let mut inputs = Inputs::default();
        let text = inputs.read(path, LARGEST_TEXT_MIB);
        let text = text.map_err(|message| Place::default().error(message))?;
        Ok(Document {
            inputs: inputs.into(),
            ..Document::new(&text, path)
        })
    }

    /// `path` names the text in messages, and its folder is where relative paths start.
    pub fn new(text: &str, path: &Path) -> Document {
        Document {
            main: Source::new(text, path, 0),
            follows_include: false,
            included: OnceCell::new(),
            secrets: RefCell::default(),
            inputs: RefCell::default(),
            env: |name| std::env::var(name).ok(),
            home: |_| None,
            found: RefCell::default(),
        }
    }

    /// Reads `${NAME}` from `env`, in place of the process's environment.
    pub fn with_env(self, env: fn(&str) -> Option<String>) -> Document {
        Document { env, ..self }
    }

    /// `home` says where a key belongs that is unknown in the table where it stands.
    pub fn with_homes(self, home: fn(&str) -> Option<String>) -> Document {
        Document { home, ..self }
    }

    /// Has the files that `include` names read too.
    pub fn with_includes(mut self) -> Document {
        self.follows_include = true;
        self
    }

    /// What `read` makes of the top-level table and the warnings, or else all that was found.
    pub fn read<T>(&self, read: impl FnOnce(Table) -> T) -> Result<(T, Diagnostics), Diagnostics> {
        let mut syntax = SyntaxErrors::default();
        let root = self.parse(&mut syntax);
        let value = root.map(|root| read(Table::root(self, &root)));
        let mut found = Vec::from_iter(self.found.take());
        found.retain(|it| !syntax.covers(it));
        let mut all = syntax.all;
        all.extend(found);
        match value {
            Some(value) if !all.has_errors() => Ok((value, all)),
            _ => Err(all),
        }
    }

    /// Reads what can be read of the main file, up to the last table that may have `key`. It reports
    /// nothing.
    pub fn peek<T>(&self, key: &str, read: impl FnOnce(Table) -> T) -> T {
        let text = &self.main.text;
        // A key may be spelt with escapes.
        let last = text.rfind(key).max(text.rfind('\\')).unwrap_or(0);
        let end = text[last..].find("\n[").map_or(text.len(), |it| last + it);
        let (root, _) = DeTable::parse_recoverable(&text[..end]);
        let value = read(Table::root(self, root.get_ref()));
        self.found.take();
        value
    }

    /// The text of the main file, and of each that it includes. They need not be valid.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let (root, _) = DeTable::parse_recoverable(&self.main.text);
        let sources = [&self.main].into_iter().chain(self.include(root.get_ref()));
        sources.map(|source| source.text.as_str())
    }

    /// The other files that have been read, or looked for.
    pub fn into_inputs(self) -> Inputs {
        self.inputs.into_inner()
    }

    /// `None` if a file is missing or too broken, as errors in the rest would then mislead.
    fn parse(&self, syntax: &mut SyntaxErrors) -> Option<DeTable<'_>> {
        let mut root = syntax.parse(&self.main);
        if syntax.is_fatal {
            return None;
        }
        let included = Vec::from_iter(self.include(&root).iter().map(|it| (it, syntax.parse(it))));
        if syntax.is_fatal || self.found.borrow().has_errors() {
            return None;
        }
        include::merge(self, &mut root, included);
        Some(root)
    }

    fn include(&self, root: &DeTable) -> &[Arc<Source>] {
        self.included.get_or_init(|| {
            let mut keys = Value::all_of(self, root).filter(|_| self.follows_include);
            let include = keys.find(|value| value.key() == "include");
            include.map_or_else(Vec::new, |patterns| include::open(self, patterns))
        })
    }

    /// A file's content without its last line end.
    fn secret(&self, path: PathBuf) -> Result<String, String> {
        let read = |path: &PathBuf| {
            let mut inputs = self.inputs.borrow_mut();
            inputs.add_file(path);
            let text = inputs.read(path, LARGEST_SECRET_MIB)?;
            let text = text.trim_start_matches('\u{feff}');
            if text.trim().is_empty() {
                return Err(format!("{} is empty", path.display()));
            }
            let line = text.strip_suffix("\r\n").or(text.strip_suffix('\n'));
            Ok(line.unwrap_or(text).to_owned())
        };
        let mut secrets = self.secrets.borrow_mut();
        secrets.entry(path).or_insert_with_key(read).clone()
    }

    fn source(&self, offset: usize) -> &Arc<Source> {
        let included = self.included.get().map_or(&[][..], Vec::as_slice);
        let started = included.partition_point(|source| source.offset <= offset);
        included[..started].last().unwrap_or(&self.main)
    }

    fn place(&self, span: Range<usize>) -> Place {
        let source = self.source(span.start);
        source.place(span.start - source.offset..span.end - source.offset)
    }

    fn report(&self, diagnostic: Diagnostic) {
        self.found.borrow_mut().push(diagnostic);
    }
}
