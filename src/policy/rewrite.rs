//! Changing a message: header rules, their templates, and `strip_prefix`.

use std::cell::Cell;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use smallvec::SmallVec;

use super::{ClientInfo, Decision, extract, forwarded, path};
use crate::config::{Action, Frontend, HeaderRules, PathMatch, Piece, Template, Variable};
use crate::failure::{Failure, Reason};
use crate::message::{Fields, Request, Span};

/// The frontend's rules, then the route's.
pub(super) type Layers<'a> = [Option<&'a HeaderRules>; 2];

/// What a template's placeholders stand for.
pub(super) struct Variables<'a> {
    request: &'a Request,
    client: &'a ClientInfo,
    decision: &'a Decision,
}

impl<'a> Variables<'a> {
    pub fn new(
        request: &'a Request,
        client: &'a ClientInfo,
        decision: &'a Decision,
    ) -> Variables<'a> {
        Variables {
            request,
            client,
            decision,
        }
    }

    pub fn location(&self, to: &Template) -> Result<Vec<u8>, Failure> {
        if uses(to, Variable::Host) && extract::host(self.request).is_none() {
            return Err(Failure::new(Reason::BadRequest, "Host is missing"));
        }
        let mut location = Vec::new();
        self.write(to, &mut location);
        // A browser reads `//name` and `/\name` as another site, which only the file may choose.
        if !matches!(&to.0[..], [Piece::Text(text), ..] if text.starts_with("//")) {
            let is_slash = |byte: &&u8| matches!(byte, b'/' | b'\\');
            let slashes = location.iter().take_while(is_slash).count();
            if slashes > 1 {
                location.splice(..slashes, [b'/']);
            }
        }
        Ok(location)
    }

    fn write(&self, template: &Template, out: &mut Vec<u8>) {
        for piece in &template.0 {
            match piece {
                Piece::Text(text) => out.extend_from_slice(text.as_bytes()),
                Piece::Variable(variable) => self.write_variable(*variable, out),
            }
        }
    }

    fn write_variable(&self, variable: Variable, out: &mut Vec<u8>) {
        let mut digits = itoa::Buffer::new();
        let text = match variable {
            Variable::ClientIp => return forwarded::write_ip(out, self.decision.client_ip),
            Variable::Scheme => forwarded::scheme(self.decision.secure),
            Variable::Host => extract::host(self.request).unwrap_or_default(),
            Variable::Port => digits.format(self.client.local_port).as_bytes(),
            Variable::Uri if self.request.target().starts_with(b"/") => self.request.target(),
            Variable::Uri => b"",
        };
        out.extend_from_slice(text);
    }
}

fn uses(template: &Template, variable: Variable) -> bool {
    template.0.contains(&Piece::Variable(variable))
}

pub(super) fn uses_port(frontend: &Frontend) -> bool {
    let in_rules = |rules: [&HeaderRules; 2]| {
        let mut sets = rules.into_iter().flat_map(|rules| &rules.set);
        sets.any(|(_, value)| uses(value, Variable::Port))
    };
    in_rules([&frontend.request_headers, &frontend.response_headers])
        || frontend.routes.iter().any(|route| {
            in_rules([&route.request_headers, &route.response_headers])
                || matches!(&route.action, Action::Redirect { to, .. } if uses(to, Variable::Port))
        })
}

/// The fields that the rules set, or `None` if there are no rules at all.
#[inline]
pub(super) fn render(layers: Layers, variables: &Variables) -> Option<Fields> {
    let is_empty = |rules: &HeaderRules| rules.set.is_empty() && rules.remove.is_empty();
    (!layers.into_iter().flatten().all(is_empty)).then(|| render_sets(layers, variables))
}

fn render_sets(layers: Layers, variables: &Variables) -> Fields {
    thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    let (mut rendered, mut value) = (Fields::new(), SCRATCH.take());
    for rules in layers.into_iter().flatten() {
        rendered.retain(|name| !touches(rules, name));
        for (name, template) in &rules.set {
            value.clear();
            variables.write(template, &mut value);
            rendered.push(name.as_bytes(), value.trim_ascii());
        }
    }
    SCRATCH.set(value);
    rendered
}

pub(super) fn apply(layers: Layers, rendered: &Fields, fields: &mut Fields) {
    fields.retain(|name| !layers.iter().flatten().any(|rules| touches(rules, name)));
    for (name, value) in rendered.iter() {
        fields.push(name, value);
    }
}

fn touches(rules: &HeaderRules, name: &[u8]) -> bool {
    let mut names = rules.set.iter().map(|(name, _)| name).chain(&rules.remove);
    names.any(|other| name.eq_ignore_ascii_case(other.as_bytes()))
}

/// Everything but the bytes that RFC 3986 allows in a path.
const ESCAPED_IN_PATH: &AsciiSet = &{
    let (mut set, mut allowed) = (
        NON_ALPHANUMERIC.remove(b'/'),
        b"-._~!$&'()*+,;=:@".as_slice(),
    );
    while let [byte, rest @ ..] = allowed {
        (set, allowed) = (set.remove(*byte), rest);
    }
    set
};

/// Removes the longest of the prefixes that match, and returns the target as it was.
///
/// The rest keeps the client's own bytes, unless they would then mean another path.
pub(super) fn strip_prefix(request: &mut Request, paths: &[PathMatch]) -> Option<Span> {
    let (target, raw) = (request.target(), request.path());
    let normalised = path::normalise(raw);
    let rests = paths.iter().filter_map(|path| match path {
        PathMatch::Prefix(prefix) => Some((prefix, normalised.strip_prefix(&prefix[..])?)),
        _ => None,
    });
    let (prefix, rest) = rests
        .filter(|(_, rest)| matches!(rest, [] | [b'/', ..]))
        .min_by_key(|(_, rest)| rest.len())?;

    let segments = memchr::memchr_iter(b'/', prefix).count();
    let raw_rest = (memchr::memchr_iter(b'/', raw).nth(segments)).map_or(&[][..], |at| &raw[at..]);
    let mut both = SmallVec::<[u8; 512]>::new();
    if rest.is_empty() {
        both.push(b'/');
    } else if *path::normalise(raw_rest) == *rest {
        both.extend_from_slice(raw_rest);
    } else {
        both.extend(percent_encode(rest, ESCAPED_IN_PATH).flat_map(str::bytes));
    }
    both.extend_from_slice(&target[raw.len()..]);
    let stripped = both.len();
    both.extend_from_slice(target);

    request.set_target(&both[..stripped]);
    Some(request.fields.store(&both[stripped..]))
}
