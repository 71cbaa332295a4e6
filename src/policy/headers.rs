//! Header rules, and the templates in them and in redirects.

use std::cell::Cell;

use super::{ClientInfo, Decision, extract, forwarded};
use crate::config::{Action, Frontend, HeaderRules, Piece, Route, Template, Variable};
use crate::failure::{Failure, Reason};
use crate::message::{Fields, Request, same_variable};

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

/// The rules for one message: the frontend's, then the route's.
#[derive(Clone, Copy)]
pub(super) struct Rules<'a> {
    layers: [Option<&'a HeaderRules>; 2],
    /// Whether the message's reader may take two names for one.
    same_name: fn(&[u8], &[u8]) -> bool,
}

impl<'a> Rules<'a> {
    pub fn of_request(frontend: &'a Frontend, route: Option<&'a Route>) -> Rules<'a> {
        Rules {
            layers: [
                Some(&frontend.request_headers),
                route.map(|it| &it.request_headers),
            ],
            same_name: same_variable,
        }
    }

    pub fn of_response(frontend: &'a Frontend, route: Option<&'a Route>) -> Rules<'a> {
        Rules {
            layers: [
                Some(&frontend.response_headers),
                route.map(|it| &it.response_headers),
            ],
            same_name: <[u8]>::eq_ignore_ascii_case,
        }
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        let is_empty = |rules: &HeaderRules| rules.set.is_empty() && rules.remove.is_empty();
        self.layers.into_iter().flatten().all(is_empty)
    }

    /// The fields that the rules set, or `None` if there are no rules at all.
    #[inline]
    pub fn render(self, variables: &Variables) -> Option<Fields> {
        (!self.is_empty()).then(|| self.render_sets(variables))
    }

    fn render_sets(self, variables: &Variables) -> Fields {
        thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
        let (mut rendered, mut value) = (Fields::new(), SCRATCH.take());
        for rules in self.layers.into_iter().flatten() {
            rendered.retain(|name| !self.covers(rules, name));
            for (name, template) in &rules.set {
                value.clear();
                variables.write(template, &mut value);
                rendered.push(name.as_bytes(), value.trim_ascii());
            }
        }
        SCRATCH.set(value);
        rendered
    }

    /// `rendered` comes from [`Rules::render`].
    pub fn apply(self, rendered: &Fields, fields: &mut Fields) {
        self.screen(fields);
        for (name, value) in rendered.iter() {
            fields.push(name, value);
        }
    }

    /// Drops every field that a rule sets or removes.
    pub fn screen(self, fields: &mut Fields) {
        let layers = || self.layers.into_iter().flatten();
        fields.retain(|name| !layers().any(|rules| self.covers(rules, name)));
    }

    fn covers(self, rules: &HeaderRules, name: &[u8]) -> bool {
        let mut names = rules.set.iter().map(|(name, _)| name).chain(&rules.remove);
        names.any(|other| other.len() == name.len() && (self.same_name)(name, other.as_bytes()))
    }
}
