//! `include`: files that add frontends and pools, or routes to a frontend.

use std::collections::HashSet;
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeArray, DeString, DeTable, DeValue};

use super::inputs::Glob;
use super::{Document, LARGEST_TEXT_MIB, Value, suggest};
use crate::config::Diagnostic;
use crate::config::diagnostic::Source;

const MOST_FILES: usize = 100_000;

type Key<'a> = Spanned<DeString<'a>>;
type Node<'a> = Spanned<DeValue<'a>>;

/// The files that `patterns` name, each once, and without the main file. Reports those that cannot
/// be read.
pub(super) fn open(document: &Document, patterns: Value) -> Vec<Arc<Source>> {
    let main = &document.main;
    let (mut sources, mut end) = (Vec::new(), main.end());
    let mut seen: HashSet<_> = main.path.canonicalize().into_iter().collect();
    let mut noted = document.inputs.take();
    'patterns: for pattern in patterns.items() {
        let Some(text) = pattern.string() else {
            continue;
        };
        let paths = match Glob::new(main.folder(), &text) {
            Some(glob) => noted.add_glob(glob),
            None => Ok(vec![main.folder().join(text)]),
        };
        let paths = paths.map_or_else(|message| pattern.fail(message), Some);
        for path in paths.into_iter().flatten() {
            noted.add_file(&path);
            if path.canonicalize().is_ok_and(|file| !seen.insert(file)) {
                noted.add_alias(&path);
                continue;
            }
            let text = noted.read(&path, LARGEST_TEXT_MIB);
            let Some(text) = text.map_or_else(|message| pattern.fail(message), Some) else {
                continue;
            };
            // The gap keeps the end of one file apart from the start of the next.
            let source = Source::new(&text, &path, end + 1);
            end = source.end();
            if sources.len() == MOST_FILES || end > LARGEST_TEXT_MIB << 20 {
                pattern.fail::<()>(format!(
                    "at most {MOST_FILES} files can be included, with {LARGEST_TEXT_MIB} MiB in all"
                ));
                break 'patterns;
            }
            sources.push(source);
        }
    }
    document.inputs.replace(noted);
    sources
}

/// Moves what the included files give into the main file's tree.
pub(super) fn merge<'a>(
    document: &Document,
    root: &mut DeTable<'a>,
    included: Vec<(&Arc<Source>, DeTable<'a>)>,
) {
    let mut merge = Merge {
        document,
        routes: Vec::new(),
    };
    for (source, file) in included {
        for (key, value) in shifted_table(file, source.offset) {
            merge.add_top_level(root, key, value);
        }
    }
    // A frontend's own routes come first, even if a later file defines it.
    for (name, routes) in take(&mut merge.routes) {
        merge.add_routes(root, &name, routes);
    }
}

struct Merge<'d, 'a> {
    document: &'d Document,
    /// Routes that are given apart from their frontend, with its name.
    routes: Vec<(Key<'a>, Node<'a>)>,
}

impl<'a> Merge<'_, 'a> {
    fn add_top_level(&mut self, root: &mut DeTable<'a>, key: Key<'a>, value: Node<'a>) {
        let kind = match &**key.get_ref() {
            "frontends" => "frontend",
            "pools" => "pool",
            other => {
                let error = match root.get_key_value(other) {
                    Some((first, _)) => self.twice(&format!("`{other}`"), &key, first),
                    None => self.error(&key, format!("an included file cannot have `{other}`")),
                };
                let help = "it can add `[frontends.NAME]`, `[pools.NAME]` and \
                            `[[frontends.NAME.routes]]`; all else belongs in the main file";
                return self.document.report(error.help(help));
            }
        };
        let DeValue::Table(named) = value.into_inner() else {
            let error = self.error(&key, format!("`{key}` takes named tables"));
            return (self.document).report(error.help(format!("write `[{key}.NAME]`")));
        };
        let empty = Spanned::new(key.span(), DeValue::Table(DeTable::new()));
        // If the main file's is no table, reading it says so.
        if let DeValue::Table(all) = root.entry(key).or_insert(empty).get_mut() {
            for (name, value) in named {
                self.add_named(all, kind, name, value);
            }
        }
    }

    fn add_named(&mut self, all: &mut DeTable<'a>, kind: &str, name: Key<'a>, mut value: Node<'a>) {
        if kind == "frontend"
            && let DeValue::Table(keys) = value.get_mut()
            && keys.len() == 1
            && let Some(routes) = keys.remove("routes")
        {
            return self.routes.push((name, routes));
        }
        let Some((first, defined)) = all.get_key_value(&name) else {
            all.insert(name, value);
            return;
        };
        let mut keys = value
            .get_ref()
            .as_table()
            .into_iter()
            .flat_map(DeTable::keys);
        let in_both = keys.find_map(|key| {
            let (first, _) = defined.get_ref().as_table()?.get_key_value(key)?;
            (key.get_ref() != "routes").then_some((key, first))
        });
        let error = match in_both {
            Some((key, first)) => self.twice(&format!("`{key}` of {kind} `{name}`"), key, first),
            None => self.twice(&format!("{kind} `{name}`"), &name, first),
        };
        self.document.report(error.help(match kind {
            "frontend" => "one file defines a frontend, and others can only add routes to it",
            _ => "one file defines a pool; give the other pool another name",
        }));
    }

    fn add_routes(&self, root: &mut DeTable<'a>, name: &Key<'a>, routes: Node<'a>) {
        let Some(DeValue::Table(frontends)) = root.get_mut("frontends").map(Spanned::get_mut)
        else {
            return;
        };
        let Some(frontend) = frontends.get_mut(name) else {
            let error = self.error(name, format!("frontend `{name}` is not defined"));
            let known = frontends.keys().map(|key| &**key.get_ref());
            return (self.document).report(error.help(suggest(name.get_ref(), known)));
        };
        if let DeValue::Table(keys) = frontend.get_mut() {
            let (key, own) = keys.remove_entry("routes").unzip();
            let key = key.unwrap_or_else(|| Spanned::new(name.span(), "routes".into()));
            let span = own.as_ref().unwrap_or(&routes).span();
            let mut all = own.map(items).unwrap_or_else(DeArray::new);
            items(routes).into_iter().for_each(|route| all.push(route));
            keys.insert(key, Spanned::new(span, DeValue::Array(all)));
        }
    }

    fn error(&self, at: &Key, message: String) -> Diagnostic {
        self.document.place(at.span()).error(message)
    }

    fn twice(&self, what: &str, again: &Key, first: &Key) -> Diagnostic {
        let error = self.error(again, format!("{what} is given twice"));
        error.related(&self.document.place(first.span()), "first given here")
    }
}

/// As [`Value::items`].
fn items(node: Node<'_>) -> DeArray<'_> {
    let span = node.span();
    match node.into_inner() {
        DeValue::Array(items) => items,
        one => DeArray::from_iter([Spanned::new(span, one)]),
    }
}

fn shifted_table(table: DeTable<'_>, by: usize) -> DeTable<'_> {
    let entries = table.into_iter().map(|(key, node)| {
        let key = Spanned::new(shifted_span(key.span(), by), key.into_inner());
        (key, shifted(node, by))
    });
    entries.collect()
}

fn shifted(node: Node<'_>, by: usize) -> Node<'_> {
    let span = shifted_span(node.span(), by);
    let value = match node.into_inner() {
        DeValue::Table(table) => DeValue::Table(shifted_table(table, by)),
        DeValue::Array(items) => {
            DeValue::Array(items.into_iter().map(|it| shifted(it, by)).collect())
        }
        other => other,
    };
    Spanned::new(span, value)
}

fn shifted_span(span: Range<usize>, by: usize) -> Range<usize> {
    span.start + by..span.end + by
}
