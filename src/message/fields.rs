//! Header and trailer fields, with their order and letter case kept.
//!
//! Each field is a line, `name: value` and CRLF, in one byte arena. An HTTP/1 head is thus copied
//! in and out in a few pieces. Arenas are recycled within a thread, so a message costs no allocation.
//! Callers supply valid names and values: nothing is checked here.

use std::cell::RefCell;
use std::{fmt, iter, mem};

macro_rules! names {
    ($($variant:ident = $text:literal,)*) => {
        /// The fields that the proxy itself reads or writes, recognised once as they arrive.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Name {
            $($variant,)*
        }

        // Each name is a bit of `Fields::seen`.
        const _: () = assert!([$($text,)*].len() <= u64::BITS as usize);

        impl Name {
            pub const fn text(self) -> &'static str {
                match self {
                    $(Name::$variant => $text,)*
                }
            }

            #[inline(always)]
            pub fn recognise(name: &[u8]) -> Option<Name> {
                $(if spells(name, $text.as_bytes()) {
                    return Some(Name::$variant);
                })*
                None
            }
        }
    };
}

names! {
    AltSvc = "Alt-Svc",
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

/// Most names differ in length or first letter, and most of the rest are in the usual case.
#[inline(always)]
fn spells(name: &[u8], text: &[u8]) -> bool {
    name.len() == text.len()
        && name[0] | 0x20 == text[0] | 0x20
        && (name == text || name.eq_ignore_ascii_case(text))
}

/// The members of one comma-separated value.
#[inline]
pub fn members(value: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    let members = value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
    members.filter(|member| !member.is_empty())
}

/// Whether a backend may take the two for one name. CGI and its heirs (WSGI, Rack, PHP) fold letter
/// case, and turn `-`, and some of them any other punctuation, into `_`.
#[inline]
pub fn same_variable(name: &[u8], other: &[u8]) -> bool {
    let fold = |byte: &u8| match byte.is_ascii_alphanumeric() {
        true => byte.to_ascii_lowercase(),
        false => b'_',
    };
    name.len() == other.len() && name.iter().map(fold).eq(other.iter().map(fold))
}

impl Name {
    const fn bit(self) -> u64 {
        1 << self as u64
    }

    #[inline]
    fn bits(names: &[Name]) -> u64 {
        names.iter().fold(0, |bits, name| bits | name.bit())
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
    line: Span,
    colon: u32,
    known: Option<Name>,
}

/// Gives where the line starts. Its value is whatever `write` appends.
#[inline(always)]
fn append_line(arena: &mut Vec<u8>, name: &[u8], write: impl FnOnce(&mut Vec<u8>)) -> usize {
    let start = arena.len();
    arena.extend_from_slice(name);
    arena.extend_from_slice(b": ");
    write(arena);
    arena.extend_from_slice(b"\r\n");
    start
}

/// For a line that arrived with unusual spaces or ending.
#[cold]
fn rewrite_line(arena: &mut Vec<u8>, name: &[u8], value: &[u8]) -> usize {
    append_line(arena, name, |arena| arena.extend_from_slice(value))
}

impl Entry {
    #[inline]
    fn new(start: usize, colon: usize, end: usize, known: Option<Name>) -> Entry {
        let (start, colon, end) = (start as u32, colon as u32, end as u32);
        let line = Span { start, end };
        Entry { line, colon, known }
    }

    fn name(self) -> Span {
        Span {
            start: self.line.start,
            end: self.colon,
        }
    }

    fn value(self) -> Span {
        Span {
            start: self.colon + 2,
            end: self.line.end - 2,
        }
    }
}

#[derive(Default)]
struct Storage {
    arena: Vec<u8>,
    entries: Vec<Entry>,
}

const SPARE_STORAGE: usize = 1024;
const LARGEST_SPARE_ARENA: usize = 32 * 1024;

thread_local! {
    static SPARE: RefCell<Vec<Storage>> = const { RefCell::new(Vec::new()) };
}

/// Frees this thread's unused storage.
pub fn free_spare_fields() {
    SPARE.take();
}

pub struct Fields {
    storage: Storage,
    /// A bit for each [`Name`] that may be present, so that looking for an absent one is free.
    seen: u64,
}

impl Fields {
    pub fn new() -> Fields {
        Fields {
            storage: SPARE.with_borrow_mut(Vec::pop).unwrap_or_default(),
            seen: 0,
        }
    }

    #[inline]
    fn copied(arena: &[u8], entries: &[Entry], seen: u64) -> Fields {
        let mut fields = Fields::new();
        fields.storage.arena.extend_from_slice(arena);
        fields.storage.entries.extend_from_slice(entries);
        fields.seen = seen;
        fields
    }

    /// The fields in `text`, given as the names and values that a parser has found in it.
    #[inline]
    pub fn parsed<'a>(text: &[u8], found: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Fields {
        let mut fields = Fields::new();
        let Storage { arena, entries } = &mut fields.storage;
        arena.extend_from_slice(text);
        let mut seen = 0;
        entries.extend(found.map(|(name, value)| {
            let offset = |part: &[u8]| part.as_ptr().addr().wrapping_sub(text.as_ptr().addr());
            let (mut start, colon) = (offset(name), offset(name).wrapping_add(name.len()));
            // The parser has seen a colon before the value, and lets no lone carriage return by.
            let spaced = text.get(colon.wrapping_add(1)..);
            if !(offset(value) == colon.wrapping_add(2)
                && spaced
                    .is_some_and(|it| it.get(value.len() + 1) == Some(&b'\r') && it[0] == b' '))
            {
                start = rewrite_line(arena, name, value);
            }
            let known = Name::recognise(name);
            seen |= known.map_or(0, Name::bit);
            let colon = start + name.len();
            Entry::new(start, colon, colon + value.len() + 4, known)
        }));
        fields.seen = seen;
        fields
    }

    /// Keeps bytes that belong to the message but are not a field.
    pub fn store(&mut self, bytes: &[u8]) -> Span {
        let start = self.storage.arena.len() as u32;
        self.storage.arena.extend_from_slice(bytes);
        let end = self.storage.arena.len() as u32;
        Span { start, end }
    }

    #[inline]
    pub fn text(&self, span: Span) -> &[u8] {
        span.of(&self.storage.arena)
    }

    #[inline(never)]
    pub fn push(&mut self, name: &[u8], value: &[u8]) {
        self.write_line(name, Name::recognise(name), |arena| {
            arena.extend_from_slice(value)
        });
    }

    /// Adds a field in place of any of that name.
    pub fn set(&mut self, name: &[u8], value: &[u8]) {
        self.retain(|other| !other.eq_ignore_ascii_case(name));
        self.push(name, value);
    }

    /// As [`Fields::add_with`], for a name that is no [`Name`].
    #[inline(always)]
    pub fn push_with(&mut self, name: &[u8], write: impl FnOnce(&mut Vec<u8>)) {
        self.write_line(name, None, write);
    }

    #[inline]
    pub fn add(&mut self, name: Name, value: &[u8]) {
        self.add_with(name, |arena| arena.extend_from_slice(value));
    }

    /// Where the first such field's value is. It stays there even if the field is removed.
    #[inline]
    pub fn span(&self, name: Name) -> Option<Span> {
        let mut entries = self.storage.entries.iter();
        entries
            .find(|it| it.known == Some(name))
            .map(|it| it.value())
    }

    /// Adds a field with the value of the first field called `of`, if there is one.
    #[inline]
    pub fn add_copy(&mut self, name: Name, of: Name) {
        if let Some(Span { start, end }) = self.span(of) {
            self.add_with(name, |arena| {
                arena.extend_from_within(start as usize..end as usize)
            });
        }
    }

    /// Adds a field whose value is whatever `write` appends.
    #[inline(always)]
    pub fn add_with(&mut self, name: Name, write: impl FnOnce(&mut Vec<u8>)) {
        self.write_line(name.text().as_bytes(), Some(name), write);
    }

    #[inline(always)]
    fn write_line(&mut self, name: &[u8], known: Option<Name>, write: impl FnOnce(&mut Vec<u8>)) {
        let Storage { arena, entries } = &mut self.storage;
        let start = append_line(arena, name, write);
        self.seen |= known.map_or(0, Name::bit);
        entries.push(Entry::new(start, start + name.len(), arena.len(), known));
    }

    /// The fields as HTTP/1 lines, in as few pieces as their places in the arena allow.
    pub fn lines(&self) -> impl Iterator<Item = &[u8]> {
        let mut lines = self
            .storage
            .entries
            .iter()
            .map(|entry| entry.line)
            .peekable();
        iter::from_fn(move || {
            let mut run = lines.next()?;
            while let Some(line) = lines.next_if(|line| line.start == run.end) {
                run.end = line.end;
            }
            Some(self.text(run))
        })
    }

    #[inline]
    pub fn get(&self, name: Name) -> Option<&[u8]> {
        self.all(name).next()
    }

    #[inline]
    pub fn all(&self, name: Name) -> impl DoubleEndedIterator<Item = &[u8]> {
        let entries = match self.seen & name.bit() {
            0 => &[][..],
            _ => &self.storage.entries,
        };
        let matching = entries
            .iter()
            .filter(move |entry| entry.known == Some(name));
        matching.map(|entry| self.text(entry.value()))
    }

    /// The members of a comma-separated list, across every field of that name.
    pub fn list(&self, name: Name) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.all(name).flat_map(members)
    }

    /// The values of any field, named in any letter case.
    pub fn named<'a>(&'a self, name: &[u8]) -> impl Iterator<Item = &'a [u8]> {
        self.iter()
            .filter(move |(other, _)| other.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }

    /// The values of every field that a backend may read as `name`: see [`same_variable`].
    pub fn any_spelling<'a>(&'a self, name: &[u8]) -> impl Iterator<Item = &'a [u8]> {
        self.iter()
            .filter(move |(other, _)| same_variable(other, name))
            .map(|(_, value)| value)
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        let entries = self.storage.entries.iter();
        entries.map(|entry| self.text(entry.name()))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[u8], &[u8])> {
        let entries = self.storage.entries.iter();
        entries.map(|entry| (self.text(entry.name()), self.text(entry.value())))
    }

    /// What each of [`Fields::iter`] has been recognised as.
    pub fn known(&self) -> impl Iterator<Item = Option<Name>> {
        self.storage.entries.iter().map(|entry| entry.known)
    }

    #[inline]
    fn has_any(&self, names: &[Name]) -> bool {
        self.seen & Name::bits(names) != 0
    }

    #[inline]
    pub fn remove(&mut self, name: Name) {
        self.remove_all(&[name]);
    }

    #[inline]
    pub fn remove_all(&mut self, names: &[Name]) {
        if self.has_any(names) {
            let bits = Name::bits(names);
            self.seen &= !bits;
            (self.storage.entries)
                .retain(|entry| entry.known.is_none_or(|it| it.bit() & bits == 0));
        }
    }

    /// Keeps the fields whose name `keep` accepts.
    pub fn retain(&mut self, mut keep: impl FnMut(&[u8]) -> bool) {
        let Storage { arena, entries } = &mut self.storage;
        entries.retain(|entry| keep(entry.name().of(arena)));
    }
}

/// Fields that take no more memory than they need, for keeping.
pub struct PackedFields {
    arena: Box<[u8]>,
    entries: Box<[Entry]>,
    seen: u64,
}

impl PackedFields {
    /// A copy of the fields whose name `keep` accepts.
    pub fn new(fields: &Fields, keep: impl Fn(&[u8]) -> bool) -> PackedFields {
        let mut kept = Fields::new();
        (fields.iter().filter(|it| keep(it.0))).for_each(|(name, value)| kept.push(name, value));
        PackedFields {
            arena: kept.storage.arena[..].into(),
            entries: kept.storage.entries[..].into(),
            seen: kept.seen,
        }
    }

    #[inline]
    pub fn unpack(&self) -> Fields {
        Fields::copied(&self.arena, &self.entries, self.seen)
    }

    /// The size of each of its allocations.
    pub fn allocations(&self) -> [usize; 2] {
        [self.arena.len(), size_of_val(&*self.entries)]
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

impl Clone for Fields {
    fn clone(&self) -> Fields {
        Fields::copied(&self.storage.arena, &self.storage.entries, self.seen)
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
