//! Header and trailer fields, with their order and letter case kept.
//!
//! Names and values are spans of one byte arena, and arenas are recycled within a thread, so a
//! message costs no allocation. Callers supply valid names and values: nothing is checked here.

use std::cell::RefCell;
use std::{fmt, mem};

macro_rules! names {
    ($($variant:ident = $text:literal,)*) => {
        /// The fields that the proxy itself reads or writes, recognised once as they arrive.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Name {
            $($variant,)*
        }

        impl Name {
            pub const fn text(self) -> &'static str {
                match self {
                    $(Name::$variant => $text,)*
                }
            }

            pub fn recognise(name: &[u8]) -> Option<Name> {
                $(if name.eq_ignore_ascii_case($text.as_bytes()) {
                    return Some(Name::$variant);
                })*
                None
            }
        }
    };
}

names! {
    Authorization = "Authorization",
    Connection = "Connection",
    ContentLength = "Content-Length",
    ContentType = "Content-Type",
    Cookie = "Cookie",
    Expect = "Expect",
    Forwarded = "Forwarded",
    GrpcTimeout = "grpc-timeout",
    Host = "Host",
    IdempotencyKey = "Idempotency-Key",
    KeepAlive = "Keep-Alive",
    ProxyConnection = "Proxy-Connection",
    SetCookie = "Set-Cookie",
    Te = "TE",
    TransferEncoding = "Transfer-Encoding",
    Upgrade = "Upgrade",
    XForwardedFor = "X-Forwarded-For",
    XForwardedHost = "X-Forwarded-Host",
    XForwardedProto = "X-Forwarded-Proto",
    XRealIp = "X-Real-IP",
    XRequestId = "X-Request-Id",
}

impl Name {
    const fn bit(self) -> u32 {
        1 << self as u32
    }
}

/// Bytes kept in a [`Fields`]. Heads are bounded by `max_header_size`, far below 4 GiB.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: u32,
    end: u32,
}

#[derive(Clone, Copy)]
struct Entry {
    name: Span,
    value: Span,
    known: Option<Name>,
}

#[derive(Clone, Default)]
struct Storage {
    arena: Vec<u8>,
    entries: Vec<Entry>,
}

const SPARE_STORAGE: usize = 1024;
const LARGEST_SPARE_ARENA: usize = 32 * 1024;

thread_local! {
    static SPARE: RefCell<Vec<Storage>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone)]
pub struct Fields {
    storage: Storage,
    /// A bit for each [`Name`] that may be present, so that looking for an absent one is free.
    seen: u32,
}

impl Fields {
    pub fn new() -> Fields {
        Fields {
            storage: SPARE.with_borrow_mut(Vec::pop).unwrap_or_default(),
            seen: 0,
        }
    }

    /// Keeps bytes that belong to the message but are not a field.
    pub fn store(&mut self, bytes: &[u8]) -> Span {
        self.store_with(|arena| arena.extend_from_slice(bytes))
    }

    fn store_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Span {
        let start = self.storage.arena.len() as u32;
        write(&mut self.storage.arena);
        let end = self.storage.arena.len() as u32;
        Span { start, end }
    }

    pub fn text(&self, span: Span) -> &[u8] {
        span.of(&self.storage.arena)
    }

    pub fn push(&mut self, name: &[u8], value: &[u8]) {
        let known = Name::recognise(name);
        let (name, value) = (self.store(name), self.store(value));
        self.push_entry(Entry { name, value, known });
    }

    pub fn add(&mut self, name: Name, value: &[u8]) {
        self.add_with(name, |arena| arena.extend_from_slice(value));
    }

    /// Adds a field whose value is whatever `write` appends.
    pub fn add_with(&mut self, name: Name, write: impl FnOnce(&mut Vec<u8>)) {
        let known = Some(name);
        let (name, value) = (self.store(name.text().as_bytes()), self.store_with(write));
        self.push_entry(Entry { name, value, known });
    }

    fn push_entry(&mut self, entry: Entry) {
        self.seen |= entry.known.map_or(0, Name::bit);
        self.storage.entries.push(entry);
    }

    pub fn get(&self, name: Name) -> Option<&[u8]> {
        self.all(name).next()
    }

    pub fn all(&self, name: Name) -> impl DoubleEndedIterator<Item = &[u8]> {
        let entries = match self.seen & name.bit() {
            0 => &[][..],
            _ => &self.storage.entries,
        };
        let matching = entries
            .iter()
            .filter(move |entry| entry.known == Some(name));
        matching.map(|entry| self.text(entry.value))
    }

    /// The members of a comma-separated list, across every field of that name.
    pub fn list(&self, name: Name) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.all(name)
            .flat_map(|value| value.split(|&byte| byte == b','))
            .map(<[u8]>::trim_ascii)
            .filter(|member| !member.is_empty())
    }

    /// The values of any field, named in any letter case.
    pub fn named<'a>(&'a self, name: &[u8]) -> impl Iterator<Item = &'a [u8]> {
        self.iter()
            .filter(move |(other, _)| other.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[u8], &[u8])> {
        let entries = self.storage.entries.iter();
        entries.map(|entry| (self.text(entry.name), self.text(entry.value)))
    }

    pub fn remove(&mut self, name: Name) {
        if self.seen & name.bit() != 0 {
            self.seen &= !name.bit();
            self.storage
                .entries
                .retain(|entry| entry.known != Some(name));
        }
    }

    /// Keeps the fields whose name `keep` accepts.
    pub fn retain(&mut self, mut keep: impl FnMut(&[u8]) -> bool) {
        let Storage { arena, entries } = &mut self.storage;
        entries.retain(|entry| keep(entry.name.of(arena)));
    }
}

impl Span {
    fn of(self, arena: &[u8]) -> &[u8] {
        &arena[self.start as usize..self.end as usize]
    }
}

impl Default for Fields {
    fn default() -> Fields {
        Fields::new()
    }
}

impl Drop for Fields {
    fn drop(&mut self) {
        let mut storage = mem::take(&mut self.storage);
        if storage.arena.capacity() > LARGEST_SPARE_ARENA {
            return;
        }
        storage.arena.clear();
        storage.entries.clear();
        // The spares are already gone if the thread is exiting.
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < SPARE_STORAGE {
                spare.push(storage);
            }
        });
    }
}

impl fmt::Debug for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = String::from_utf8_lossy;
        let fields = self.iter().map(|(name, value)| (text(name), text(value)));
        f.debug_list().entries(fields).finish()
    }
}
