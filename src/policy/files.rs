//! What `files` makes of a path, and the head of a file's response.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::time::SystemTime;

use bytes::Bytes;
use http::{Method, StatusCode};
use httpdate::HttpDate;
use percent_encoding::percent_encode;

use super::conditional::{self, Selection};
use super::{Reply, compression, path};
use crate::config::Encoding;
use crate::failure::{Failure, Reason};
use crate::message::{Body, Fields, Name, Request, Response};

pub const INDEX: &[u8] = b"index.html";

/// Whether a request may be answered with a file.
pub fn reads(request: &Request) -> bool {
    let mut protocols = request.fields.list(Name::Upgrade);
    matches!(request.method, Method::GET | Method::HEAD)
        && !protocols.any(|it| it.eq_ignore_ascii_case(b"websocket"))
}

/// The file that a path names under the root: `/`, and then names with one `/` between them, none
/// of which is `.`, `..` or hidden. `None` if it names nothing that may be served.
pub fn name(path: &[u8]) -> Option<Cow<'_, [u8]>> {
    let mut name = path::normalise(path);
    if name.ends_with(b"/") {
        name.to_mut().extend_from_slice(INDEX);
    }
    let is_hidden = name.split(|&byte| byte == b'/').any(is_hidden);
    (name.starts_with(b"/") && !is_hidden && !name.contains(&0)).then_some(name)
}

pub fn is_hidden(segment: &[u8]) -> bool {
    segment.starts_with(b".") && segment != b".well-known"
}

/// The reply when there is no file. Only the log has the `cause`.
pub fn not_found(cause: &'static str) -> Reply {
    Reply::failure(Failure::new(Reason::NotFound, cause).blameless(), false)
}

/// The reply of a route that has only `files`, to a request that it has no file for.
pub(super) fn refusal(request: &Request) -> Reply {
    if matches!(request.method, Method::GET | Method::HEAD) {
        return not_found("there is no such file");
    }
    let failure = Failure::new(Reason::MethodNotAllowed, "files take only GET and HEAD");
    let mut reply = Reply::failure(failure, request.is_grpc());
    reply.response.fields.push(b"Allow", b"GET, HEAD");
    reply
}

/// Sends the client to its own `target` with a final slash, so that a folder's relative links work.
/// `None` if it has one.
pub fn add_slash(target: &[u8]) -> Option<Reply> {
    let (asked, query) = target.split_at(memchr::memchr(b'?', target).unwrap_or(target.len()));
    // Normalised and escaped, it cannot begin with `//` or `/\` and so name another host.
    let normalised = path::normalise(asked);
    (!asked.ends_with(b"/")).then(|| {
        let folder = normalised.strip_suffix(b"/").unwrap_or(&normalised);
        let folder = percent_encode(folder, path::ESCAPED).to_string();
        let location = [folder.as_bytes(), b"/", query].concat();
        Reply::redirect(StatusCode::MOVED_PERMANENTLY, &location)
    })
}

/// All that a head says of a file, or of a compressed copy of it.
#[derive(Debug, PartialEq)]
pub struct Description {
    pub encoding: Option<Encoding>,
    pub length: u64,
    content_type: String,
    etag: String,
    modified: SystemTime,
    last_modified: String,
}

/// By the name's extension.
pub(super) fn content_type(name: &OsStr) -> Option<String> {
    Some(match mime_guess::from_path(name).first_raw()? {
        // XML states its own.
        text if text.starts_with("text/") && text != "text/xml" => format!("{text}; charset=utf-8"),
        other => other.into(),
    })
}

impl Description {
    /// `modified` is between 1970 and now.
    pub fn new(name: &[u8], encoding: Option<Encoding>, modified: SystemTime) -> Description {
        let modified = HttpDate::from(modified);
        Description {
            encoding,
            length: 0,
            content_type: content_type(OsStr::from_bytes(name))
                .unwrap_or_else(|| "application/octet-stream".into()),
            etag: String::new(),
            modified: modified.into(),
            last_modified: modified.to_string(),
        }
    }

    /// `version` is a number that changes when the content does.
    pub fn identify(&mut self, version: u64, length: u64) {
        let encoding = self.encoding.map_or(String::new(), |it| format!("-{it}"));
        self.etag = format!("\"{version:x}-{length:x}{encoding}\"");
        self.length = length;
    }

    /// The reply with no body yet, and the part of the content that is its body. `varies` says that
    /// the file has compressed copies.
    pub fn reply(&self, request: &Request, varies: bool) -> (Reply, Range<u64>) {
        let (etag, length) = (self.etag.as_bytes(), self.length);
        let (mut reply, part) =
            match conditional::select(request, etag, Some(self.modified), length) {
                Selection::Whole => (self.content(StatusCode::OK, length), 0..length),
                Selection::Part(part) => {
                    let mut reply =
                        self.content(StatusCode::PARTIAL_CONTENT, part.end - part.start);
                    let range = format!("bytes {}-{}/{length}", part.start, part.end - 1);
                    (reply.response.fields).push(b"Content-Range", range.as_bytes());
                    (reply, part)
                }
                Selection::NotModified => {
                    (Reply::text(StatusCode::NOT_MODIFIED, Bytes::new()), 0..0)
                }
                Selection::PreconditionFailed => {
                    return (
                        Reply::text(StatusCode::PRECONDITION_FAILED, Bytes::new()),
                        0..0,
                    );
                }
                Selection::Unsatisfiable => {
                    let mut reply = Reply::text(StatusCode::RANGE_NOT_SATISFIABLE, Bytes::new());
                    let range = format!("bytes */{length}");
                    (reply.response.fields).push(b"Content-Range", range.as_bytes());
                    return (reply, 0..0);
                }
            };
        let fields = &mut reply.response.fields;
        fields.push(b"ETag", etag);
        fields.push(b"Last-Modified", self.last_modified.as_bytes());
        if varies {
            compression::add_vary(fields);
        }
        (
            reply,
            if request.method == Method::HEAD {
                0..0
            } else {
                part
            },
        )
    }

    fn content(&self, status: StatusCode, length: u64) -> Reply {
        let mut fields = Fields::new();
        fields.add(Name::ContentType, self.content_type.as_bytes());
        fields.add(
            Name::ContentLength,
            itoa::Buffer::new().format(length).as_bytes(),
        );
        match self.encoding {
            Some(encoding) => fields.push(b"Content-Encoding", encoding.name().as_bytes()),
            None => fields.push(b"Accept-Ranges", b"bytes"),
        }
        let mut response = Response::new(status, fields);
        response.body = Body::Sized(length);
        Reply {
            response,
            body: Bytes::new(),
            failure: None,
        }
    }
}
