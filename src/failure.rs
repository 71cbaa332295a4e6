//! Why work failed. Retries, passive health, the reply, the log and the metrics all read this one value.

use std::borrow::Cow;
use std::fmt;

macro_rules! reasons {
    ($($variant:ident = $name:literal,)*) => {
        /// The public name of a failure, the same in `Proxy-Status`, the log and the metrics.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Reason {
            $($variant,)*
        }

        impl Reason {
            /// Every reason, indexed by `reason as usize`.
            pub const ALL: &[Reason] = &[$(Reason::$variant,)*];

            pub const fn name(self) -> &'static str {
                match self {
                    $(Reason::$variant => $name,)*
                }
            }
        }
    };
}

reasons! {
    NoRoute = "no_route",
    NotFound = "not_found",
    MethodNotAllowed = "method_not_allowed",
    BadRequest = "bad_request",
    ClientTimeout = "client_timeout",
    BodyTooLarge = "body_too_large",
    HeadersTooLarge = "headers_too_large",
    ClientGone = "client_gone",
    RateLimited = "rate_limited",
    TooManyAtOnce = "too_many_at_once",
    Forbidden = "forbidden",
    Unauthorized = "unauthorized",
    AuthUnavailable = "auth_unavailable",
    ConnectFailed = "connect_failed",
    BackendTls = "backend_tls",
    BackendClosed = "backend_closed",
    BadResponse = "bad_response",
    ConnectTimeout = "connect_timeout",
    ResponseTimeout = "response_timeout",
    Deadline = "deadline",
    NoBackend = "no_backend",
    LocalResources = "local_resources",
    QueueFull = "queue_full",
    QueueTimeout = "queue_timeout",
    Shed = "shed",
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What was wrong with a request or an attempt, without the particulars.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Status(http::StatusCode),
    Grpc(u8),
    Failure(Reason),
}

impl ErrorKind {
    /// `None` unless it is a 5xx.
    #[inline]
    pub fn of_status(status: http::StatusCode) -> Option<ErrorKind> {
        (status.is_server_error()).then_some(ErrorKind::Status(status))
    }

    /// `None` unless Google's APIs map the code to a 5xx.
    pub fn of_grpc(code: u32) -> Option<ErrorKind> {
        // UNKNOWN, DEADLINE_EXCEEDED, UNIMPLEMENTED, INTERNAL, UNAVAILABLE and DATA_LOSS.
        matches!(code, 2 | 4 | 12..=15).then_some(ErrorKind::Grpc(code as u8))
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ErrorKind::Status(status) => write!(f, "status {}", status.as_u16()),
            ErrorKind::Grpc(code) => write!(f, "grpc-status {code}"),
            ErrorKind::Failure(reason) => reason.fmt(f),
        }
    }
}

/// Who is at fault. Only [`Side::Backend`] counts against a backend's health.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Backend,
    /// A limit or a choice of the proxy's own, or a race that is nobody's fault.
    Proxy,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub reason: Reason,
    pub side: Side,
    /// Whether a backend may have seen the request.
    pub sent: bool,
    /// The particulars, for the log. May name internal addresses unless the client is at fault.
    pub cause: Cow<'static, str>,
    /// The error code with which an HTTP/2 backend reset the stream.
    pub reset: Option<u32>,
}

impl Failure {
    /// A failure with nothing sent, blamed on the side that `reason` usually points to.
    #[cold]
    pub fn new(reason: Reason, cause: impl Into<Cow<'static, str>>) -> Failure {
        use Reason::*;
        let side = match reason {
            NoRoute | BadRequest | ClientTimeout | BodyTooLarge | HeadersTooLarge | ClientGone
            | RateLimited | TooManyAtOnce | Forbidden | Unauthorized => Side::Client,
            NotFound | MethodNotAllowed => Side::Client,
            ConnectFailed | BackendTls | BackendClosed | BadResponse | ConnectTimeout
            | ResponseTimeout => Side::Backend,
            Deadline | NoBackend | LocalResources | QueueFull | QueueTimeout | Shed
            | AuthUnavailable => Side::Proxy,
        };
        Failure {
            reason,
            side,
            sent: false,
            cause: cause.into(),
            reset: None,
        }
    }

    /// The same failure, once a backend may have seen the request.
    pub fn after_sending(self) -> Failure {
        Failure { sent: true, ..self }
    }

    /// The same failure, held against nobody.
    pub fn blameless(self) -> Failure {
        Failure {
            side: Side::Proxy,
            ..self
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason, self.cause)
    }
}

impl std::error::Error for Failure {}
