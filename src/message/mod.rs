//! The head of an HTTP message, the same for every version.
//!
//! The codecs in `wire` strip what belongs to one connection (`Connection` and the fields that it
//! names, `Transfer-Encoding` and the like) on the way in, and add their own on the way out.

mod fields;

pub use fields::{Fields, Name, PackedFields, Span, free_spare_fields, members, same_variable};
use http::{Method, StatusCode, Version};

/// What follows a head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// Nothing, whatever `Content-Length` says.
    None,
    /// As many bytes as the `Content-Length` field, which is among the fields, says.
    Sized(u64),
    /// Bytes until the sender says that they end, and then perhaps trailers.
    Streamed,
}

impl Body {
    pub fn is_empty(self) -> bool {
        matches!(self, Body::None | Body::Sized(0))
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: Method,
    pub version: Version,
    /// Has at most one `Host`, which an absolute target or `:authority` has already replaced.
    pub fields: Fields,
    pub body: Body,
    /// The client asks to switch to the protocol in the `Upgrade` field.
    pub upgrade: bool,
    target: Span,
}

impl Request {
    pub fn new(method: Method, target: &[u8], version: Version, mut fields: Fields) -> Request {
        Request {
            method,
            version,
            target: fields.store(target),
            fields,
            body: Body::None,
            upgrade: false,
        }
    }

    /// The path and query as the client sent them, or `*`.
    pub fn target(&self) -> &[u8] {
        self.fields.text(self.target)
    }

    pub fn set_target(&mut self, target: &[u8]) {
        self.target = self.fields.store(target);
    }

    pub fn path(&self) -> &[u8] {
        let target = self.target();
        &target[..memchr::memchr(b'?', target).unwrap_or(target.len())]
    }

    pub fn query(&self) -> Option<&[u8]> {
        self.target().get(self.path().len() + 1..)
    }

    pub fn is_grpc(&self) -> bool {
        self.fields.get(Name::ContentType).is_some_and(is_grpc)
    }
}

pub fn is_grpc(content_type: &[u8]) -> bool {
    let suffix = content_type.strip_prefix(b"application/grpc");
    matches!(suffix, Some([] | [b'+' | b';', ..]))
}

#[derive(Debug)]
pub struct Response {
    pub status: StatusCode,
    pub fields: Fields,
    pub body: Body,
    phrase: Option<Span>,
}

impl Response {
    pub fn new(status: StatusCode, fields: Fields) -> Response {
        Response {
            status,
            fields,
            body: Body::None,
            phrase: None,
        }
    }

    /// Whether another head follows this one.
    pub fn is_interim(&self) -> bool {
        self.status.is_informational() && self.status != StatusCode::SWITCHING_PROTOCOLS
    }

    /// `Content-Type` without its parameters, in any letter case. Empty if there is none.
    pub fn media_type(&self) -> &[u8] {
        let value = self.fields.get(Name::ContentType).unwrap_or_default();
        value[..memchr::memchr(b';', value).unwrap_or(value.len())].trim_ascii()
    }

    pub fn is_event_stream(&self) -> bool {
        self.media_type().eq_ignore_ascii_case(b"text/event-stream")
    }

    /// The backend's own reason phrase, or else the usual one for the status.
    pub fn phrase(&self) -> &[u8] {
        match self.phrase {
            Some(phrase) => self.fields.text(phrase),
            None => self.status.canonical_reason().unwrap_or("").as_bytes(),
        }
    }

    pub fn set_phrase(&mut self, phrase: &[u8]) {
        self.phrase = Some(self.fields.store(phrase));
    }
}
