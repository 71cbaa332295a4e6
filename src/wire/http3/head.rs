//! Heads and trailers, to and from field sections (RFC 9114, 4.2 and 4.3).

use h3::error::Code;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, header};

use super::frames::fail;
use super::qpack::{self, Decoder, Field};
use crate::message::Fields;
use crate::net::quic::Connection;
use crate::wire::{TransportError, rules};

const NOT_VALID: TransportError = TransportError::Malformed("the message is not valid in HTTP/3");

/// What a field counts for in the limit on a section.
fn size((name, value): Field) -> usize {
    name.len() + value.len() + 32
}

/// A field section as the client has coded it.
pub struct Section<'a> {
    pub coded: &'a [u8],
    pub limit: usize,
    /// It is closed if the coding is not valid.
    pub connection: &'a Connection,
}

impl Section<'_> {
    pub fn request(self) -> Result<Parts, TransportError> {
        let (mut method, mut scheme, mut authority, mut path) = (None, None, None, None);
        let headers = self.read(|(name, value)| match name {
            b":method" => set_once(&mut method, Method::from_bytes(value)),
            b":scheme" => set_once(&mut scheme, value.try_into()),
            b":authority" => set_once(&mut authority, http::uri::Authority::try_from(value)),
            b":path" if !value.is_empty() => set_once(&mut path, value.try_into()),
            _ => None,
        })?;
        for host in headers.get_all(header::HOST) {
            match &authority {
                Some(authority) if host == authority.as_str() => {}
                Some(_) => return Err(NOT_VALID),
                None => authority = Some(host.as_bytes().try_into().map_err(|_| NOT_VALID)?),
            }
        }
        let (mut head, mut uri) = (http::Request::new(()), http::uri::Parts::default());
        (uri.scheme, uri.authority, uri.path_and_query) = (scheme, authority, path);
        *head.method_mut() = method.ok_or(NOT_VALID)?;
        *head.uri_mut() = Uri::from_parts(uri).map_err(|_| NOT_VALID)?;
        *head.headers_mut() = headers;
        Ok(head.into_parts().0)
    }

    pub fn trailers(self) -> Result<HeaderMap, TransportError> {
        self.read(|_| None)
    }

    /// The regular fields. `pseudo` takes each pseudo-header field before them, or refuses it.
    fn read(
        self,
        mut pseudo: impl FnMut(Field) -> Option<()>,
    ) -> Result<HeaderMap, TransportError> {
        let invalid = |_| fail(self.connection, Code::QPACK_DECOMPRESSION_FAILED);
        let mut decoder = Decoder::new(self.coded).map_err(invalid)?;
        // A browser's fields take about 20 bytes each.
        let mut headers = HeaderMap::with_capacity(self.coded.len().min(400) / 20);
        let mut room = self.limit;
        while let Some(field @ (name, value)) = decoder.next_field().map_err(invalid)? {
            room = room.checked_sub(size(field)).ok_or(rules::HEAD_TOO_LARGE)?;
            if headers.is_empty() && name.starts_with(b":") {
                pseudo(field).ok_or(NOT_VALID)?;
            } else if headers.len() == rules::MOST_FIELDS {
                return Err(rules::TOO_MANY_FIELDS);
            } else {
                let parsed = HeaderName::from_bytes(name).ok();
                let name = parsed.filter(|it| it.as_str().as_bytes() == name);
                let value = HeaderValue::from_bytes(value).map_err(|_| NOT_VALID)?;
                (headers.try_append(name.ok_or(NOT_VALID)?, value)).map_err(|_| NOT_VALID)?;
            }
        }
        Ok(headers)
    }
}

fn set_once<T, E>(place: &mut Option<T>, value: Result<T, E>) -> Option<()> {
    place.replace(value.ok()?).is_none().then_some(())
}

/// The section of a response's head or, with no status, of its trailers.
pub fn write(
    status: Option<StatusCode>,
    fields: &Fields,
    limit: u64,
) -> Result<Vec<u8>, TransportError> {
    let status = (status.as_ref()).map(|it| (&b":status"[..], it.as_str().as_bytes()));
    let is_sent = |(name, _): &Field| {
        !name.eq_ignore_ascii_case(b"host") && !name.eq_ignore_ascii_case(b"upgrade")
    };
    let (mut section, mut total) = (Vec::with_capacity(512), 0);
    section.extend(qpack::PREFIX);
    for field in status.into_iter().chain(fields.iter().filter(is_sent)) {
        total += size(field) as u64;
        qpack::write_field(&mut section, field);
    }
    let cause = "the response's head is larger than the client takes";
    (total <= limit)
        .then_some(section)
        .ok_or(TransportError::Malformed(cause))
}
