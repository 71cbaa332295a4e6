//! Reading a TOML file into typed values, with every mistake reported at its place.
//!
//! A conversion that fails records an error and gives `None`. The caller carries on with a
//! default, so one run finds every error, and [`Document::read`] then discards what was built.

mod env;
mod suggest;
mod table;
mod units;
mod value;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use toml::de::DeTable;

pub use suggest::suggest;
pub use table::Table;
pub use value::Value;

use super::diagnostic::Source;
use super::{Diagnostic, Diagnostics, Place};

const LARGEST_FILE_MIB: u64 = 64;

pub struct Document {
    source: Arc<Source>,
    folder: PathBuf,
    env: fn(&str) -> Option<String>,
    home: fn(&str) -> Option<String>,
    found: RefCell<Diagnostics>,
}

impl Document {
    pub fn open(path: &Path) -> Result<Document, Diagnostics> {
        let unreadable = |cause: &dyn std::fmt::Display| {
            Place::default().error(format!("cannot read {}: {cause}", path.display()))
        };
        let (mut bytes, limit) = (Vec::new(), LARGEST_FILE_MIB << 20);
        let length = File::open(path)
            .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
            .map_err(|error| unreadable(&error))?;
        if length as u64 > limit {
            return Err(unreadable(&format!("it is larger than {LARGEST_FILE_MIB} MiB")).into());
        }
        let text = str::from_utf8(&bytes).map_err(|error| {
            let line = memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count() + 1;
            unreadable(&format!("line {line} is not UTF-8")).help("save the file as UTF-8")
        })?;
        Ok(Document::new(text, path))
    }

    /// `path` names the text in messages, and its folder is where relative paths start.
    pub fn new(text: &str, path: &Path) -> Document {
        Document {
            source: Arc::new(Source {
                name: path.display().to_string(),
                text: text.trim_start_matches('\u{feff}').replace("\r\n", "\n"),
            }),
            folder: path.parent().unwrap_or(path).into(),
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

    /// What `read` makes of the top-level table and the warnings, or else all that was found.
    pub fn read<T>(&self, read: impl FnOnce(Table) -> T) -> Result<(T, Diagnostics), Diagnostics> {
        let (root, errors) = DeTable::parse_recoverable(&self.source.text);
        let (mut all, broken) = self.syntax_errors(&errors);
        if !all.is_empty() && !self.is_sound_without(&broken) {
            return Err(all);
        }
        let value = read(Table::root(self, root.get_ref()));
        let is_fresh = |found: &Diagnostic| {
            let line = broken.range(..=(found.offset(), usize::MAX)).next_back();
            line.is_none_or(|(_, end)| *end < found.offset())
        };
        all.extend(self.found.take().into_iter().filter(is_fresh));
        if all.has_errors() {
            return Err(all);
        }
        Ok((value, all))
    }

    /// Reads what can be read, and reports nothing.
    pub fn peek<T>(&self, read: impl FnOnce(Table) -> T) -> T {
        let (root, _) = DeTable::parse_recoverable(&self.source.text);
        let value = read(Table::root(self, root.get_ref()));
        self.found.take();
        value
    }

    /// The first error of each line, and where those lines start and end.
    fn syntax_errors(&self, errors: &[toml::de::Error]) -> (Diagnostics, BTreeSet<(usize, usize)>) {
        let text = &self.source.text;
        let (mut all, mut lines) = (Diagnostics::default(), BTreeSet::new());
        for error in errors {
            let place = self.place(error.span().unwrap_or_default());
            let at = place.span.start;
            if (lines.range(..=(at, usize::MAX)).next_back()).is_some_and(|(_, end)| at <= *end) {
                continue;
            }
            let start = text[..at].rfind('\n').map_or(0, |before| before + 1);
            let end = text[at..].find('\n').map_or(text.len(), |rest| at + rest);
            lines.insert((start, end));
            let error = place.error(error.message());
            all.push(match syntax_help(&text[start..end], at - start) {
                Some(help) => error.help(help),
                None => error,
            });
        }
        (all, lines)
    }

    /// Whether the syntax errors are each confined to one pair or item, on a line of its own.
    /// Otherwise the rest of the tree is a guess, and errors found in it would mislead.
    fn is_sound_without(&self, broken: &BTreeSet<(usize, usize)>) -> bool {
        let text = &self.source.text;
        let (mut rest, mut from) = (String::new(), 0);
        for &(start, end) in broken {
            let line = &text[start..end];
            let balanced = |open, close| line.matches(open).count() == line.matches(close).count();
            let is_pair = line.split_once('=').is_some_and(|(key, _)| key.is_ascii());
            let is_item = line.trim_end().ends_with(',');
            if !(is_pair || is_item) || !balanced('[', ']') || !balanced('{', '}') {
                return false;
            }
            rest.push_str(&text[from..start]);
            from = end;
        }
        DeTable::parse(&(rest + &text[from..])).is_ok()
    }

    fn place(&self, span: Range<usize>) -> Place {
        let text = &self.source.text;
        Place {
            span: text.floor_char_boundary(span.start)..text.ceil_char_boundary(span.end),
            source: Some(self.source.clone()),
        }
    }

    fn report(&self, diagnostic: Diagnostic) {
        self.found.borrow_mut().push(diagnostic);
    }
}

/// `at` is where in the line the parser gave up.
fn syntax_help(line: &str, at: usize) -> Option<String> {
    let is_odd_space = |c: char| !c.is_ascii() && (c.is_whitespace() || c == '\u{200b}');
    if line.contains('\0') {
        Some("the file has zero bytes, as UTF-16 does; save it as UTF-8".into())
    } else if line.contains(['“', '”', '‘', '’']) {
        Some("this line has curly quotes; TOML takes straight ones: \"".into())
    } else if let Some(space) = line.chars().find(|&c| is_odd_space(c)) {
        let code = u32::from(space);
        Some(format!(
            "this line has U+{code:04X}, which only looks like a space"
        ))
    } else if line.contains('\\') && line.contains("regex") {
        Some("in single quotes, a backslash stands for itself: '\\d+'".into())
    } else {
        unquoted(line, at).map(|word| format!("put the value in quotes: \"{word}\""))
    }
}

/// The bare word at `at`, if it stands where a value does.
fn unquoted(line: &str, at: usize) -> Option<&str> {
    let in_word = |c: char| c.is_ascii_alphanumeric() || "_-.:/%*".contains(c);
    let before = line[..at].trim_end_matches(in_word);
    let after = line[at..].trim_start_matches(in_word);
    let word = &line[before.len()..line.len() - after.len()];
    let is_value = (before.contains('=') || after.trim_start().starts_with(','))
        && matches!(
            before.trim_end().chars().last(),
            None | Some('=' | '[' | ',')
        )
        && matches!(
            after.trim_start().chars().next(),
            None | Some(',' | ']' | '}' | '#')
        );
    let is_bool = ["true", "false"]
        .iter()
        .any(|one| word.eq_ignore_ascii_case(one));
    (is_value && !is_bool && !word.is_empty()).then_some(word)
}
