//! A table whose keys are fixed. Those that nobody asks for are reported when it is dropped.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use smallvec::SmallVec;
use toml::de::DeTable;

use super::{Document, Value, foreign, suggest};
use crate::config::{Diagnostic, Place, Secret};

pub struct Table<'a> {
    document: &'a Document,
    /// In file order.
    entries: SmallVec<[Entry<'a>; 4]>,
    /// `None` for the file as a whole.
    span: Option<Range<usize>>,
    /// What is suggested for an unknown key: those allowed or asked for, less those refused.
    allowed: Cell<&'static [&'static str]>,
    asked: RefCell<SmallVec<[&'static str; 16]>>,
    refused: RefCell<SmallVec<[&'static str; 8]>>,
    /// Keys that have had their error, or need none.
    failed: RefCell<Vec<&'a str>>,
    /// Required keys that are absent, each with an example of its value.
    missing: RefCell<Vec<(&'static str, &'static str)>>,
}

struct Entry<'a> {
    key: &'a str,
    value: Value<'a>,
    standing: Cell<Standing>,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Unknown,
    Known,
    Refused,
}

impl<'a> Table<'a> {
    pub(super) fn new(
        document: &'a Document,
        entries: &'a DeTable<'a>,
        span: Option<Range<usize>>,
    ) -> Table<'a> {
        let entry = |value: Value<'a>| Entry {
            key: value.key(),
            value,
            standing: Cell::new(Standing::Unknown),
        };
        Table {
            document,
            entries: Value::all_of(document, entries).map(entry).collect(),
            allowed: Cell::default(),
            span,
            asked: RefCell::default(),
            refused: RefCell::default(),
            failed: RefCell::default(),
            missing: RefCell::default(),
        }
    }

    pub(super) fn root(document: &'a Document, entries: &'a DeTable<'a>) -> Table<'a> {
        Table::new(document, entries, None)
    }

    /// The key's value, unless it is absent or was refused.
    pub fn get(&self, key: &'static str) -> Option<Value<'a>> {
        self.asked.borrow_mut().push(key);
        let entry = self.unrefused(key)?;
        entry.standing.set(Standing::Known);
        Some(entry.value)
    }

    /// Takes `keys` as asked for, unless they were refused.
    pub fn allow(&self, keys: &'static [&'static str]) {
        (self.asked.borrow_mut()).extend_from_slice(self.allowed.replace(keys));
        for entry in self.unknown().filter(|it| keys.contains(&it.key)) {
            entry.standing.set(Standing::Known);
        }
    }

    /// Whether the key is there, even if it is wrong or was refused.
    pub fn has(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    /// The key's value, unless it is absent, was refused or failed to be read.
    pub fn valid(&self, key: &str) -> Option<Value<'a>> {
        let entry = self.unrefused(key)?;
        (!self.failed(key)).then_some(entry.value)
    }

    pub fn failed(&self, key: &str) -> bool {
        self.failed.borrow().contains(&key)
    }

    /// The key is then neither valid nor missing.
    pub fn skip(&self, key: &'a str) {
        self.failed.borrow_mut().push(key);
    }

    /// As [`Table::get`], but absence is an error, whose help shows `key = example`.
    pub fn require(&self, key: &'static str, example: &'static str) -> Option<Value<'a>> {
        let value = self.get(key);
        if value.is_none() && !self.failed(key) {
            self.missing.borrow_mut().push((key, example));
        }
        value
    }

    /// The key's value as `convert` reads it.
    pub fn read<T>(
        &self,
        key: &'static str,
        convert: impl FnOnce(Value<'a>) -> Option<T>,
    ) -> Option<T> {
        self.convert(self.get(key)?, convert)
    }

    /// One of the table's values as `convert` reads it. A failure is remembered.
    pub fn convert<T>(
        &self,
        value: Value<'a>,
        convert: impl FnOnce(Value<'a>) -> Option<T>,
    ) -> Option<T> {
        let converted = convert(value);
        if converted.is_none() {
            self.skip(value.key());
        }
        converted
    }

    /// Makes each of `keys` an error: it "means nothing" and then `where_`.
    pub fn refuse(&self, keys: &[&'static str], where_: &str) {
        for key in keys {
            if let Some(entry) = self.unrefused(key) {
                let message = format!("`{key}` means nothing {where_}");
                self.report(entry.value.key_place().error(message));
                entry.standing.set(Standing::Refused);
            }
        }
        self.refused.borrow_mut().extend_from_slice(keys);
    }

    /// The one of `keys` that is there. Any other is an error, and is not read.
    pub fn one_of(&self, keys: &[&'static str]) -> Option<Value<'a>> {
        let mut present = keys.iter().filter_map(|key| self.get(key));
        let first = present.next()?;
        for other in present {
            let message = format!("`{}` and `{}` exclude each other", first.key(), other.key());
            let error = other.key_place().error(message);
            self.report(error.related(&first.key_place(), "keep one of the two"));
            (self.find(other.key())).inspect(|it| it.standing.set(Standing::Refused));
        }
        Some(first)
    }

    /// Whether a key that has not been asked for looks like a misspelling of one of `keys`.
    /// Its own error then says all that there is to say.
    pub fn has_misspelt(&self, keys: &[&str]) -> bool {
        (self.unknown()).any(|entry| suggest::nearest(entry.key, keys).is_some())
    }

    /// Whether it has a key that has not been asked for.
    pub fn has_unknown(&self) -> bool {
        self.unknown().next().is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// As [`Value::secrets`].
    pub fn secrets(&self) -> Vec<Secret> {
        Vec::from_iter(self.entries.iter().flat_map(|it| it.value.secrets()))
    }

    pub fn place(&self) -> Place {
        (self.span.clone()).map_or_else(Place::default, |span| self.document.place(span))
    }

    pub fn report(&self, diagnostic: Diagnostic) {
        self.document.report(diagnostic);
    }

    fn find(&self, key: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    fn unrefused(&self, key: &str) -> Option<&Entry<'a>> {
        (self.find(key)).filter(|it| it.standing.get() != Standing::Refused)
    }

    fn unknown(&self) -> impl Iterator<Item = &Entry<'a>> {
        (self.entries.iter()).filter(|it| it.standing.get() == Standing::Unknown)
    }
}

impl Drop for Table<'_> {
    fn drop(&mut self) {
        for Entry { value, .. } in self.unknown() {
            let mut known = [self.allowed.get(), &self.asked.borrow()].concat();
            known.retain(|key| !self.refused.borrow().contains(key));
            known.sort_unstable();
            known.dedup();
            let error = (value.key_place()).error(format!("unknown key `{}`", value.key()));
            let is_misspelt = suggest::nearest(value.key(), &known).is_some();
            let home = || (self.document.home)(value.key()).filter(|_| !is_misspelt);
            let help = foreign::help_for_key(value.key())
                .or_else(home)
                .unwrap_or_else(|| suggest(value.key(), known));
            self.report(error.help(help));
        }
        for (key, example) in self.missing.borrow().iter() {
            if !self.has_misspelt(&[key]) {
                let error = self.place().error(format!("`{key}` is missing"));
                self.report(error.help(format!("add `{key} = {example}`")));
            }
        }
    }
}
