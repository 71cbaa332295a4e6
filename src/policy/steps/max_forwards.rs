//! The step that counts this hop against `Max-Forwards` (RFC 9110 section 7.6.2).

use std::ops::ControlFlow;

use bytes::Bytes;
use http::{Method, StatusCode};

use crate::message::Request;
use crate::policy::Reply;

const NAME: &[u8] = b"Max-Forwards";

#[inline]
pub fn applies_to(method: &Method) -> bool {
    matches!(*method, Method::OPTIONS | Method::TRACE)
}

pub fn run(request: &mut Request) -> ControlFlow<Reply> {
    let fields = &mut request.fields;
    let stated = fields.named(NAME).next();
    match stated.and_then(|text| str::from_utf8(text).ok()?.parse::<u64>().ok()) {
        None => {}
        Some(0) => {
            // A trace would echo credentials.
            let status = match request.method {
                Method::OPTIONS => StatusCode::NO_CONTENT,
                _ => StatusCode::NOT_IMPLEMENTED,
            };
            return ControlFlow::Break(Reply::text(status, Bytes::new()));
        }
        Some(hops) => {
            fields.retain(|name| !name.eq_ignore_ascii_case(NAME));
            fields.push(NAME, itoa::Buffer::new().format(hops - 1).as_bytes());
        }
    }
    ControlFlow::Continue(())
}
