//! `[pools.NAME.retry]`: what is sent again.

use http::StatusCode;

use super::*;
use crate::failure::Reason;

section! {
    pub struct Retry {
        /// Further attempts after the first.
        retries: u32 = 2 => integer(0..=100),
        // A fraction: 0.2 is `"20%"`.
        /// Retries as a share of requests, plus 10 a second.
        budget: f64 = 0.2
            => text(|value| value.percentage(10_000)).shown(|share| format!("{}%", share * 100.0)),
        /// Beyond broken connections: `response_timeout`, `bad_response`, and statuses.
        on_reasons: Vec<Reason> = Vec::new()
            => Format::new(Kind::Integer.or(Kind::Text).list(), reasons)
                .shown(|all| format!("{:?}", Vec::from_iter(all.iter().map(|it| it.name()))))
                .named("on")
                .http_only(),
        /// The statuses among the file's `on`.
        on_statuses: Vec<StatusCode> => no_key(),
        /// Treat a request with an `Idempotency-Key` header as idempotent.
        idempotency_key: bool = false => boolean().http_only(),
        /// Also send a slow idempotent request to another backend: after this long, or with `true`
        /// after the pool's recent p95.
        hedge: Option<Hedge> = None => hedge().http_only(),
    }
}

impl Rules for Retry {
    fn after(&mut self, table: &Table, _: &mut Scope) {
        let on = table.get("on").into_iter().flat_map(Value::items);
        let status = |item: Value| StatusCode::from_u16(item.integer(400..=599)?).ok();
        self.on_statuses = on
            .filter(|item| !item.is_worded())
            .filter_map(status)
            .collect();
    }
}

fn reasons(on: Value) -> Option<Vec<Reason>> {
    use Reason::*;
    // All but the first two are retried in any case.
    let reasons = [
        ResponseTimeout,
        BadResponse,
        ConnectFailed,
        ConnectTimeout,
        BackendTls,
        BackendClosed,
    ];
    let reasons = reasons.map(|reason| (reason.name(), reason));
    let words = on.items().filter(|item| item.is_worded());
    Some(words.filter_map(|item| item.choice(&reasons)).collect())
}

/// When an idempotent request that has no reply yet is also sent to another backend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hedge {
    /// After the pool's recent 95th percentile.
    AfterP95,
    After(Duration),
}

fn hedge() -> Format<Option<Hedge>> {
    let format = Format::new(Kind::Bool.or(Kind::Timeout), |value| {
        match value.as_bool().is_some() || value.is_word("true") || value.is_word("false") {
            true => Some(value.bool()?.then_some(Hedge::AfterP95)),
            false => Some(value.timeout()?.map(Hedge::After)),
        }
    });
    format.shown(|hedge| match hedge {
        Some(Hedge::After(time)) => show_duration(time),
        other => other.is_some().to_string(),
    })
}
