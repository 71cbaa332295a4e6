//! A key as editors and the manual describe it.

use super::Section;
use crate::config::{Config, Keyword};

#[derive(Clone)]
pub struct KeyInfo {
    pub name: &'static str,
    pub kind: Kind,
    pub description: String,
    pub default: Option<toml::Value>,
    /// An example of its value, if it may not be left out.
    pub required: Option<&'static str>,
    pub http_only: bool,
}

/// What a value looks like in the file.
#[derive(Clone)]
pub enum Kind {
    Bool,
    Integer,
    Number,
    Text,
    Duration,
    /// A duration, or `"off"`.
    Timeout,
    Size,
    Words(Vec<&'static str>),
    Table(&'static [KeyInfo]),
    /// A list of tables.
    Tables(&'static [KeyInfo]),
    /// One, or a list of them.
    List(Box<Kind>),
    /// A table whose keys the user chooses.
    Map(Box<Kind>),
    Either(Box<[Kind; 2]>),
}

impl Kind {
    pub fn words<T: Keyword>() -> Kind {
        Kind::Words(T::WORDS.iter().map(|(word, _)| *word).collect())
    }

    pub fn table<S: Section>() -> Kind {
        Kind::Table(&S::fields().keys)
    }

    pub fn tables<S: Section>() -> Kind {
        Kind::Tables(&S::fields().keys)
    }

    pub fn list(self) -> Kind {
        Kind::List(self.into())
    }

    pub fn map(self) -> Kind {
        Kind::Map(self.into())
    }

    pub fn or(self, other: Kind) -> Kind {
        Kind::Either([self, other].into())
    }

    fn collect(&self, prefix: &str, all: &mut Vec<(String, &'static KeyInfo)>) {
        match self {
            Kind::Table(keys) | Kind::Tables(keys) => {
                for key in *keys {
                    all.push((prefix.into(), key));
                    key.kind.collect(&format!("{prefix}{}.", key.name), all);
                }
            }
            Kind::List(item) => item.collect(prefix, all),
            Kind::Map(item) => item.collect(&format!("{prefix}NAME."), all),
            Kind::Either(both) => both.iter().for_each(|one| one.collect(prefix, all)),
            _ => {}
        }
    }
}

/// Every key of the file, after what its full name starts with, such as `pools.NAME.`.
pub fn all_keys() -> Vec<(String, &'static KeyInfo)> {
    let mut all = Vec::new();
    Kind::table::<Config>().collect("", &mut all);
    all
}

/// Where a key belongs, if it is known in just one or two tables.
pub fn home(name: &str) -> Option<String> {
    static ALL: std::sync::LazyLock<Vec<(String, &KeyInfo)>> = std::sync::LazyLock::new(all_keys);
    let homes = ALL.iter().filter(|(_, key)| key.name == name);
    let homes = Vec::from_iter(homes.map(|(prefix, _)| match prefix.strip_suffix('.') {
        Some(table) => format!("in `{table}`"),
        None => "at the top of the file, above every `[table]`".into(),
    }));
    matches!(homes.len(), 1 | 2).then(|| format!("`{name}` belongs {}", homes.join(" or ")))
}
