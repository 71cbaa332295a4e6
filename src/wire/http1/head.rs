//! HTTP/1 heads to and from the neutral message (RFC 9112), free of I/O.
//!
//! A head is always written anew from its parts. A request that two parsers could frame differently
//! is refused. A response that has one meaning is repaired, and its connection is not used again.

use std::mem::MaybeUninit;

use http::{Method, StatusCode, Version};
use httparse::{Header, ParserConfig, Status};

use super::Framing;
use crate::message::{Body, Fields, Name, Request, Response, members};
use crate::net::Buffer;
use crate::wire::TransportError;
use crate::wire::rules::{self, MOST_FIELDS};

const USUAL_FIELDS: usize = 64;

/// A head, and what it says about its connection.
#[derive(Debug)]
pub struct Parsed<Head> {
    pub head: Head,
    /// Its size on the wire.
    pub len: usize,
    pub framing: Framing,
    pub keep_alive: bool,
}

/// Just past the first empty line that follows another line. The first `searched` bytes hold none.
pub fn head_end(input: &[u8], searched: usize) -> Option<usize> {
    let from = searched.saturating_sub(2);
    memchr::memchr_iter(b'\n', &input[from..]).find_map(|feed| match input[from + feed + 1..] {
        [b'\n', ..] => Some(from + feed + 2),
        [b'\r', b'\n', ..] => Some(from + feed + 3),
        _ => None,
    })
}

/// `None` until the whole head has arrived.
pub fn parse_request(input: &[u8]) -> Result<Option<Parsed<Request>>, TransportError> {
    let parse = |readable: &[u8]| with_room(|room| request_in(readable, input, room));
    let mut parsed = parse(input);
    if parsed.is_err()
        && let Some(readable) = with_ascii_target(input)
    {
        parsed = parse(&readable);
    }
    parsed
}

/// A copy in which the target's other bytes are letters, if it has any. `httparse` takes only UTF-8
/// there, while old browsers and devices send a query in GBK or Latin-1 as it is.
#[cold]
fn with_ascii_target(input: &[u8]) -> Option<Vec<u8>> {
    let line = &input[..memchr::memchr(b'\n', input).unwrap_or(input.len())];
    let target = memchr::memchr(b' ', line)?..line.len();
    let mut copy = (!line[target.clone()].is_ascii()).then(|| input.to_vec())?;
    (copy[target].iter_mut().filter(|byte| !byte.is_ascii())).for_each(|byte| *byte = b'x');
    Some(copy)
}

/// `None` until the whole head has arrived. `to_head` says that the request was a `HEAD`.
pub fn parse_response(
    input: &[u8],
    to_head: bool,
) -> Result<Option<Parsed<Response>>, TransportError> {
    let parse = |folded| with_room(|room| response_in(input, to_head, folded, room));
    let mut parsed = parse(false);
    if parsed.is_err() {
        parsed = parse(true);
    }
    parsed
}

type Room<'a> = [MaybeUninit<Header<'a>>];

/// Room for the most fields would span eight pages of the stack, so the usual number is tried first.
fn with_room<'a, T>(
    parse: impl Fn(&mut Room<'a>) -> Result<T, TransportError>,
) -> Result<T, TransportError> {
    let mut parsed = parse(&mut [MaybeUninit::uninit(); USUAL_FIELDS]);
    if let Err(TransportError::HeadTooLarge(_)) = parsed {
        parsed = parse(&mut Box::new_uninit_slice(MOST_FIELDS));
    }
    parsed
}

/// `input` is `original`, or its copy from [`with_ascii_target`].
fn request_in<'a>(
    input: &'a [u8],
    original: &[u8],
    room: &mut Room<'a>,
) -> Result<Option<Parsed<Request>>, TransportError> {
    let mut raw = httparse::Request::new(&mut []);
    let status = raw
        .parse_with_uninit_headers(input, room)
        .map_err(explain)?;
    let (Status::Complete(len), Some(method), Some(target)) = (status, raw.method, raw.path) else {
        return Ok(None);
    };
    let method =
        Method::from_bytes(method.as_bytes()).map_err(|_| explain(httparse::Error::Token))?;
    let target = &original[target.as_ptr().addr() - input.as_ptr().addr()..][..target.len()];
    let version = version(raw.version);
    let mut fields = collect(&input[..len], raw.headers);

    if fields.all(Name::Host).nth(1).is_some() {
        return Err(TransportError::Malformed("there are two Host fields"));
    }
    if version == Version::HTTP_11 && fields.get(Name::Host).is_none() {
        return Err(TransportError::Malformed("there is no Host field"));
    }
    let framing = framing(&mut fields, version)?;
    let options = Options::take(&mut fields, version);
    let mut request = Request::new(method, target, version, fields);
    if let Some((authority, rest)) = split_absolute(target) {
        request.fields.remove(Name::Host);
        request.fields.add(Name::Host, authority);
        let slash: &[u8] = if rest.starts_with(b"/") { b"" } else { b"/" };
        request.set_target(&[slash, rest].concat());
    }
    request.body = framing.map_or(Body::None, body);
    // A tunnel that carried HTTP/2 would pass by every route and limit.
    let is_http2 = |protocol: &[u8]| {
        [&b"h2c"[..], b"h2"]
            .iter()
            .any(|name| protocol.eq_ignore_ascii_case(name))
    };
    request.upgrade = options.upgrade
        && request.fields.list(Name::Upgrade).next().is_some()
        && !request.fields.list(Name::Upgrade).any(is_http2);
    if !request.upgrade {
        request.fields.remove(Name::Upgrade);
    }
    if version == Version::HTTP_10 {
        request.fields.remove(Name::Expect);
    }
    rules::check_request(&mut request)?;
    let framing = framing.unwrap_or(Framing::Length(0));
    Ok(Some(Parsed {
        head: request,
        len,
        framing,
        keep_alive: options.keep_alive,
    }))
}

fn response_in<'a>(
    input: &'a [u8],
    to_head: bool,
    folded: bool,
    room: &mut Room<'a>,
) -> Result<Option<Parsed<Response>>, TransportError> {
    let mut raw = httparse::Response::new(&mut []);
    let status = ParserConfig::default()
        // RFC 9112 section 5.1 has a proxy remove these spaces from a response.
        .allow_spaces_after_header_name_in_responses(true)
        .allow_multiple_spaces_in_response_status_delimiters(true)
        .allow_obsolete_multiline_headers_in_responses(folded)
        .parse_response_with_uninit_headers(&mut raw, input, room)
        .map_err(explain)?;
    let (Status::Complete(len), Some(code)) = (status, raw.code) else {
        return Ok(None);
    };
    let status = StatusCode::from_u16(code).map_err(|_| explain(httparse::Error::Status))?;
    let version = version(raw.version);
    let mut fields = match folded {
        false => collect(&input[..len], raw.headers),
        true => unfold(raw.headers),
    };

    let stated = framing(&mut fields, version);
    let repaired = folded || stated.is_err();
    let stated = stated.or_else(|error| repair_framing(&mut fields).ok_or(error))?;
    let framing = stated.unwrap_or(Framing::UntilClose);
    let options = Options::take(&mut fields, version);
    if status != StatusCode::SWITCHING_PROTOCOLS && status != StatusCode::UPGRADE_REQUIRED {
        fields.remove(Name::Upgrade);
    }
    fields.remove(Name::Te);
    let mut response = Response::new(status, fields);
    response.set_phrase(raw.reason.unwrap_or("").as_bytes());
    rules::set_body(&mut response, body(framing), to_head);
    let framing = if response.body == Body::None {
        Framing::Length(0)
    } else {
        framing
    };
    let keep_alive = options.keep_alive && framing != Framing::UntilClose && !repaired;
    Ok(Some(Parsed {
        head: response,
        len,
        framing,
        keep_alive,
    }))
}

/// `section` is whole, with its closing empty line.
pub fn parse_trailers(section: &[u8]) -> Result<Fields, TransportError> {
    let mut room = vec![httparse::EMPTY_HEADER; MOST_FIELDS];
    let bare_feed =
        memchr::memchr_iter(b'\n', section).any(|feed| !section[..feed].ends_with(b"\r"));
    match httparse::parse_headers(section, &mut room).map_err(explain)? {
        Status::Complete((_, headers)) if !bare_feed => {
            Ok(rules::trailers(collect(section, headers)))
        }
        _ => Err(explain(httparse::Error::NewLine)),
    }
}

fn explain(error: httparse::Error) -> TransportError {
    TransportError::Malformed(match error {
        httparse::Error::TooManyHeaders => return rules::TOO_MANY_FIELDS,
        httparse::Error::HeaderName => "a field name is not valid, or a field is folded",
        httparse::Error::HeaderValue => "a field value has a control character",
        httparse::Error::NewLine => "a line ending is not valid",
        httparse::Error::Status => "the status is not valid",
        httparse::Error::Token => "the method or the target is not valid",
        httparse::Error::Version => "this is not HTTP/1.0 or HTTP/1.1",
    })
}

fn version(minor: Option<u8>) -> Version {
    if minor == Some(0) {
        Version::HTTP_10
    } else {
        Version::HTTP_11
    }
}

fn collect(head: &[u8], headers: &[Header<'_>]) -> Fields {
    Fields::parsed(
        head,
        headers
            .iter()
            .map(|header| (header.name.as_bytes(), header.value)),
    )
}

/// Makes each folded value one line (RFC 9112 section 5.2).
#[cold]
fn unfold(headers: &[Header<'_>]) -> Fields {
    let mut fields = Fields::new();
    for header in headers {
        let lines = header.value.split(|&byte| byte == b'\n');
        let lines: Vec<_> = lines.map(<[u8]>::trim_ascii).collect();
        fields.push(header.name.as_bytes(), lines.join(&b' ').trim_ascii());
    }
    fields
}

/// The framing of a response that [`framing`] has refused, if it has only one meaning: `chunked`
/// wins over a length (RFC 9112 section 6.3), and `identity` is no coding at all.
#[cold]
fn repair_framing(fields: &mut Fields) -> Option<Option<Framing>> {
    let codings = fields.list(Name::TransferEncoding);
    let codings: Vec<_> = codings
        .filter(|it| !it.eq_ignore_ascii_case(b"identity"))
        .collect();
    match codings[..] {
        [] => Some(rules::content_length(fields).ok()?.map(Framing::Length)),
        [coding] if coding.eq_ignore_ascii_case(b"chunked") => {
            fields.remove(Name::ContentLength);
            Some(Some(Framing::Chunked))
        }
        _ => None,
    }
}

fn body(framing: Framing) -> Body {
    match framing {
        Framing::Length(length) => Body::Sized(length),
        Framing::Chunked | Framing::UntilClose => Body::Streamed,
    }
}

/// The framing that the fields state, if any.
fn framing(fields: &mut Fields, version: Version) -> Result<Option<Framing>, TransportError> {
    let length = rules::content_length(fields)?;
    let mut codings = fields.all(Name::TransferEncoding);
    let Some(coding) = codings.next() else {
        return Ok(length.map(Framing::Length));
    };
    if length.is_some() {
        Err(TransportError::Malformed(
            "there are both Content-Length and Transfer-Encoding",
        ))
    } else if version == Version::HTTP_10 {
        Err(TransportError::Malformed(
            "HTTP/1.0 has no Transfer-Encoding",
        ))
    } else if !coding.eq_ignore_ascii_case(b"chunked") || codings.next().is_some() {
        Err(TransportError::Malformed(
            "the only supported Transfer-Encoding is chunked",
        ))
    } else {
        Ok(Some(Framing::Chunked))
    }
}

/// The authority of an absolute-form target, and what follows it.
fn split_absolute(target: &[u8]) -> Option<(&[u8], &[u8])> {
    if target.starts_with(b"/") {
        return None;
    }
    let (scheme, rest) = target.split_at(memchr::memchr(b':', target)?);
    let rest = rest.strip_prefix(b"://")?;
    let is_http = scheme.eq_ignore_ascii_case(b"http") || scheme.eq_ignore_ascii_case(b"https");
    let (authority, rest) = rest.split_at(memchr::memchr2(b'/', b'?', rest).unwrap_or(rest.len()));
    (is_http && !authority.is_empty()).then_some((authority, rest))
}

/// What `Connection` asks for.
struct Options {
    keep_alive: bool,
    upgrade: bool,
}

impl Options {
    /// Reads the options, and removes the fields that are for this connection only.
    fn take(fields: &mut Fields, version: Version) -> Options {
        let (mut close, mut keep_alive, mut upgrade) = (false, false, false);
        let mut named = Vec::new();
        let mut note = |option: &[u8]| match Name::recognise(option) {
            None if option.eq_ignore_ascii_case(b"close") => close = true,
            Some(Name::KeepAlive) => keep_alive = true,
            Some(Name::Upgrade) => upgrade = true,
            // Naming these must not change where the message goes or ends.
            Some(Name::Host | Name::ContentLength | Name::Te) => {}
            _ => named.push(option.to_ascii_lowercase()),
        };
        for value in fields.all(Name::Connection) {
            match value {
                b"keep-alive" => note(b"Keep-Alive"),
                _ => members(value).for_each(&mut note),
            }
        }
        if !named.is_empty() {
            named.sort_unstable();
            fields.retain(|name| named.binary_search(&name.to_ascii_lowercase()).is_err());
        }
        fields.remove_all(&[
            Name::Connection,
            Name::KeepAlive,
            Name::ProxyConnection,
            Name::TransferEncoding,
        ]);
        let modern = version == Version::HTTP_11;
        Options {
            keep_alive: !close && (modern || keep_alive),
            upgrade: upgrade && modern,
        }
    }
}

pub fn write_fields(out: &mut Buffer, fields: &Fields) {
    fields.lines().for_each(|lines| out.extend(lines));
}

/// Writes the head as HTTP/1.1, and gives the framing that its body must have.
pub fn write_request(out: &mut Buffer, request: &mut Request, keep_alive: bool) -> Framing {
    let method = request.method.as_str().as_bytes();
    out.extend_all([method, b" ", request.target(), b" HTTP/1.1\r\n"]);
    if request.upgrade {
        out.extend(b"Connection: Upgrade\r\n");
    } else if !keep_alive {
        out.extend(b"Connection: close\r\n");
    }
    if request.fields.get(Name::Te).is_some() {
        out.extend(b"Connection: TE\r\n");
    }
    write_rest(out, &mut request.fields, request.body, Version::HTTP_11)
}

/// Writes the head for a client that speaks `version`, and gives the framing that its body must have.
pub fn write_response(
    out: &mut Buffer,
    response: &mut Response,
    version: Version,
    keep_alive: bool,
) -> Framing {
    let status = response.status.as_str().as_bytes();
    out.extend_all([b"HTTP/1.1 ", status, b" ", response.phrase(), b"\r\n"]);
    if response.fields.get(Name::Upgrade).is_some() {
        out.extend(b"Connection: Upgrade\r\n");
    }
    if !keep_alive {
        out.extend(b"Connection: close\r\n");
    } else if version == Version::HTTP_10 {
        out.extend(b"Connection: keep-alive\r\n");
    }
    write_rest(out, &mut response.fields, response.body, version)
}

fn write_rest(out: &mut Buffer, fields: &mut Fields, body: Body, version: Version) -> Framing {
    let framing = match body {
        Body::None => Framing::Length(0),
        Body::Sized(length) => Framing::Length(length),
        Body::Streamed if version == Version::HTTP_10 => Framing::UntilClose,
        Body::Streamed => Framing::Chunked,
    };
    if body == Body::Streamed {
        fields.remove(Name::ContentLength);
    }
    write_fields(out, fields);
    if framing == Framing::Chunked {
        out.extend(b"Transfer-Encoding: chunked\r\n");
    }
    out.extend(b"\r\n");
    framing
}
