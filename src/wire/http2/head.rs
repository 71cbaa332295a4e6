//! The `http` crate's heads, which `h2` and `h3` speak, to and from the neutral message.

use http::uri::{Authority, PathAndQuery, Scheme, Uri};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Version, header};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use crate::message::{Body, Fields, Name, Request, Response};
use crate::wire::{TransportError, rules};

const NOT_FOR_HTTP2: TransportError =
    TransportError::Malformed("the message is not valid in HTTP/2");

/// `ended` says that the stream has no body.
pub fn read_request(
    head: &http::request::Parts,
    ended: bool,
    max_head: usize,
) -> Result<Request, TransportError> {
    let target = head.uri.path_and_query().map_or("", PathAndQuery::as_str);
    let mut fields = Fields::new();
    let host = match head.uri.authority() {
        Some(authority) => authority.as_str().as_bytes(),
        None => only_host(&head.headers)?,
    };
    fields.add(Name::Host, host);
    let room = max_head.saturating_sub(target.len() + host.len());
    read_fields(&mut fields, &head.headers, room, |name| {
        name != header::HOST && name != header::COOKIE
    })?;
    // HTTP/2 splits cookies to compress them, and HTTP/1 allows one field (RFC 9113 section 8.2.3).
    let mut cookies = head.headers.get_all(header::COOKIE).iter();
    if let Some(first) = cookies.next() {
        fields.add_with(Name::Cookie, |value| {
            value.extend_from_slice(text(first));
            for cookie in cookies {
                value.extend_from_slice(b"; ");
                value.extend_from_slice(text(cookie));
            }
        });
    }
    let mut body = read_body(&mut fields, &head.headers, ended, false)?;
    // Some HTTP/1 servers answer 411 when these methods state no length.
    if matches!(head.method, Method::POST | Method::PUT | Method::PATCH) && body == Body::None {
        fields.add(Name::ContentLength, b"0");
        body = Body::Sized(0);
    }
    let mut request = Request::new(
        head.method.clone(),
        target.as_bytes(),
        Version::HTTP_2,
        fields,
    );
    request.body = body;
    rules::check_request(&mut request)?;
    Ok(request)
}

fn only_host(headers: &HeaderMap) -> Result<&[u8], TransportError> {
    let mut hosts = headers.get_all(header::HOST).iter();
    match (hosts.next(), hosts.next()) {
        (Some(host), None) => Ok(text(host)),
        _ => Err(TransportError::Malformed(
            "there must be an :authority or one Host field",
        )),
    }
}

/// What a response is read against.
#[derive(Clone, Copy, Default)]
pub struct ResponseContext {
    pub head: bool,
    pub trailers: bool,
    pub max_head: usize,
}

pub fn read_response(
    head: &http::response::Parts,
    ended: bool,
    context: ResponseContext,
) -> Result<Response, TransportError> {
    let mut fields = Fields::new();
    read_fields(&mut fields, &head.headers, context.max_head, |_| true)?;
    let body = match read_body(&mut fields, &head.headers, ended, context.trailers)? {
        // With no length, an HTTP/1 client would wait for the connection to close.
        Body::None if !context.head && head.status != http::StatusCode::NOT_MODIFIED => {
            fields.add(Name::ContentLength, b"0");
            Body::Sized(0)
        }
        body => body,
    };
    let mut response = Response::new(head.status, fields);
    rules::set_body(&mut response, body, context.head);
    Ok(response)
}

/// A body that may have trailers counts as streamed, since HTTP/1 has none after a sized one.
fn read_body(
    fields: &mut Fields,
    headers: &HeaderMap,
    ended: bool,
    trailers: bool,
) -> Result<Body, TransportError> {
    Ok(match rules::content_length(fields)? {
        None if ended => Body::None,
        Some(length) if ended || !(trailers || headers.contains_key(header::TRAILER)) => {
            Body::Sized(length)
        }
        _ => Body::Streamed,
    })
}

pub fn read_trailers(headers: &HeaderMap, max_head: usize) -> Result<Fields, TransportError> {
    let mut fields = Fields::new();
    read_fields(&mut fields, headers, max_head, |_| true)?;
    Ok(rules::trailers(fields))
}

/// Adds the `wanted` headers. All of them count against `room`, at their size in HTTP/1.
fn read_fields(
    fields: &mut Fields,
    headers: &HeaderMap,
    room: usize,
    wanted: impl Fn(&HeaderName) -> bool,
) -> Result<(), TransportError> {
    if headers.len() > rules::MOST_FIELDS {
        return Err(rules::TOO_MANY_FIELDS);
    }
    let mut size = 0;
    for (name, value) in headers {
        size += name.as_str().len() + value.len() + ": \r\n".len();
        if wanted(name) {
            fields.push(name.as_str().as_bytes(), text(value));
        }
    }
    if size >= room {
        Err(rules::HEAD_TOO_LARGE)
    } else {
        Ok(())
    }
}

/// HTTP/1 has no spaces around a value, so routes must not see any that a backend would not.
fn text(value: &HeaderValue) -> &[u8] {
    value.as_bytes().trim_ascii()
}

pub fn write_request(
    request: &Request,
    scheme: Scheme,
) -> Result<http::Request<()>, TransportError> {
    let mut uri = http::uri::Parts::default();
    uri.path_and_query = Some(write_target(request.target())?);
    let host = request.fields.get(Name::Host).unwrap_or_default();
    uri.authority = Some(Authority::try_from(host).map_err(|_| NOT_FOR_HTTP2)?);
    uri.scheme = Some(scheme);
    let mut head = http::Request::new(());
    *head.method_mut() = request.method.clone();
    *head.uri_mut() = Uri::from_parts(uri).map_err(|_| NOT_FOR_HTTP2)?;
    *head.headers_mut() = write_fields(&request.fields)?;
    Ok(head)
}

/// The target as it is, or else with the bytes escaped that HTTP/1 lets through and a URI does not.
fn write_target(target: &[u8]) -> Result<PathAndQuery, TransportError> {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'"').add(b'<').add(b'>').add(b'`');
    let escaped = |_| percent_encode(target, ESCAPED).to_string().try_into();
    (target.try_into().or_else(escaped)).map_err(|_| NOT_FOR_HTTP2)
}

pub fn write_response(response: &Response) -> Result<http::Response<()>, TransportError> {
    let mut head = http::Response::new(());
    *head.status_mut() = response.status;
    *head.headers_mut() = write_fields(&response.fields)?;
    Ok(head)
}

pub fn write_fields(fields: &Fields) -> Result<HeaderMap, TransportError> {
    let mut headers =
        HeaderMap::try_with_capacity(fields.iter().len()).map_err(|_| NOT_FOR_HTTP2)?;
    for ((name, value), known) in fields.iter().zip(fields.known()) {
        // The proxy's own names take no allocation.
        let name = match known {
            Some(Name::Host | Name::Upgrade) => continue,
            Some(Name::XForwardedFor) => const { HeaderName::from_static("x-forwarded-for") },
            Some(Name::XForwardedHost) => const { HeaderName::from_static("x-forwarded-host") },
            Some(Name::XForwardedProto) => const { HeaderName::from_static("x-forwarded-proto") },
            Some(Name::XRequestId) => const { HeaderName::from_static("x-request-id") },
            _ => HeaderName::from_bytes(name).map_err(|_| NOT_FOR_HTTP2)?,
        };
        let mut value = HeaderValue::from_bytes(value).map_err(|_| NOT_FOR_HTTP2)?;
        // These seldom recur on a connection. In HPACK's table they would push out those that do,
        // and `h2` would compare each with all of the earlier ones.
        let is_unique = match known {
            Some(name) => matches!(
                name,
                Name::XRequestId | Name::XForwardedFor | Name::GrpcTimeout
            ),
            None => name.as_str() == "traceparent",
        };
        value.set_sensitive(is_unique);
        headers.try_append(name, value).map_err(|_| NOT_FOR_HTTP2)?;
    }
    Ok(headers)
}
