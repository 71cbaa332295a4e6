//! The sticky cookie's value: a keyed hash of a backend's name, the same on every instance.

use aws_lc_rs::hmac;

use crate::config::Secret;

/// The first 64 bits of `HMAC-SHA256(secret, name)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub(super) u64);

impl Token {
    /// As the cookie spells it.
    pub fn to_hex(self) -> [u8; 16] {
        let digit = |place| b"0123456789abcdef"[(self.0 >> (60 - 4 * place)) as usize & 0xf];
        std::array::from_fn(digit)
    }

    pub(super) fn parse(text: &[u8]) -> Option<Token> {
        let number = u64::from_str_radix(str::from_utf8(text).ok()?, 16);
        number.ok().map(Token)
    }

    pub(super) fn issuer(secret: Option<&Secret>) -> impl Fn(&str) -> Token + use<> {
        let secret = secret.map_or("", |secret| &secret.0);
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        move |name| {
            let tag = hmac::sign(&key, name.as_bytes());
            Token(u64::from_be_bytes(std::array::from_fn(|i| tag.as_ref()[i])))
        }
    }
}
