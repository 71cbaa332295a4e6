//! The collapse guard: when a pool as a whole needs its adaptive limits, and when it no longer does.
//!
//! A pool has collapsed when most attempts are given up on, and its rate of timely replies has
//! halved while arrivals have not. Both rates are compared with its best while it was healthy, so a
//! pool that always has many abandoned requests, as with long polls, never collapses.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::balance::backend::outcomes::{Counts, was_queueing};
use crate::time::Time;

/// A period lasts at least this many seconds, and sees at least this many requests end.
const SHORTEST_PERIOD: f64 = 0.19;
const FEWEST_REQUESTS: u64 = 20;
/// A pool is healthy while under this share of its attempts is given up on.
const HEALTHY_SILENCE: f64 = 0.15;
/// The weight that the past keeps at each period: in that share, and in the best rates.
const SHARE_MEMORY: f64 = 0.7;
const BEST_MEMORY: f64 = 0.9;
/// The best rates are forgotten after this many seconds of ill health, or this many patiences.
const FORGET_AFTER: (f64, f64) = (30.0, 20.0);
/// Timely replies must fall short by this many standard deviations.
const SIGNIFICANCE: f64 = 5.0;
/// With no sign of a queue, a collapse must last this many seconds and this many patiences.
const DOUBTFUL_WAIT: (f64, f64) = (10.0, 4.0);
/// A queue that outgrows a patience of fewer seconds does so between two looks.
const UNSEEN_QUEUE: f64 = 0.1;
/// Replies still come if the last was within this many seconds.
const STILL_REPLYING: f64 = 1.0;
/// An attempt that outlasts this many patiences is no part of a backlog.
const OUTLASTS_BACKLOG: f64 = 2.0;
/// Limits get this many times the expected time to drain the backends, up to this many seconds.
const DRAIN_MARGIN: f64 = 4.0;
const LONGEST_DRAIN: f64 = 30.0;
/// They are lifted after a calm of this many seconds, and this many latencies.
const CALM: (f64, f64) = (3.0, 5.0);

/// Limits that return within this long need this many times the calm, up to that long again.
const RELAPSE: Duration = Duration::from_secs(60);
const RELAPSE_FACTOR: f64 = 3.0;

/// What has happened since the guard last looked.
pub struct Observation {
    pub counts: Counts,
    /// Requests that were refused a place in the queue, or left it unserved.
    pub turned_away: u64,
    pub queue_is_empty: bool,
}

pub enum Action {
    /// The pool has collapsed. It has served this many requests a second.
    Limit { capacity: f64 },
    /// The limits are to go, for this reason.
    Lift(&'static str),
}

#[derive(Clone, Copy, Debug, Default)]
struct Span {
    counts: Counts,
    turned_away: u64,
    seconds: f64,
    periods: u32,
}

impl Span {
    fn requests(&self) -> u64 {
        self.counts.attempts + self.turned_away
    }

    fn timely_rate(&self) -> f64 {
        self.counts.answered() as f64 / self.seconds
    }

    fn request_rate(&self) -> f64 {
        self.requests() as f64 / self.seconds
    }

    fn extend(&mut self, counts: Counts, turned_away: u64, seconds: f64) {
        self.counts += counts;
        self.turned_away += turned_away;
        self.seconds += seconds;
    }
}

/// The state of limits that are in force. Times are in seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Limiting {
    /// By how much the time with an empty queue exceeds that with waiters, since one was turned away.
    calm: f64,
    /// Since most attempts were last answered, at a better rate than `rate_to_beat`.
    unhelpful: f64,
    rate_to_beat: f64,
    /// How long the backends may take to work off what they were given before.
    drain: f64,
}

/// What is not skipped passes to the binary that replaces this one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CollapseGuard {
    #[serde(skip)]
    observed: Option<Time>,
    #[serde(skip)]
    period: Span,
    /// The periods in a row that look like a collapse.
    #[serde(skip)]
    collapse: Span,
    silent_share: f64,
    unhealthy_seconds: f64,
    /// A second, while healthy.
    best_timely: f64,
    best_requests: f64,
    /// A moving mean, in seconds.
    healthy_latency: Option<f64>,
    /// Of the latest replies and the latest silences, in seconds.
    latency: f64,
    patience: f64,
    seconds_since_reply: f64,
    limiting: Option<Limiting>,
    /// When limits were last lifted, and the seconds of calm that those needed.
    #[serde(skip)]
    lifted: Option<(Time, f64)>,
    calm_needed: f64,
    /// Whether the limits are in force because of a collapse.
    pub is_engaged: bool,
}

impl CollapseGuard {
    /// `is_limited` is whether any backend is under an adaptive limit.
    pub fn observe(&mut self, seen: Observation, is_limited: bool, now: Time) -> Option<Action> {
        let elapsed = self
            .observed
            .replace(now)
            .map_or(Duration::ZERO, |then| now.since(then));
        let seconds = elapsed.as_secs_f64();
        self.latency = seen.counts.latency().unwrap_or(self.latency);
        self.seconds_since_reply = match seen.counts.timed {
            0 => self.seconds_since_reply + seconds,
            _ => 0.0,
        };
        if !self.is_engaged {
            self.patience = seen.counts.patience().unwrap_or(self.patience);
        }
        self.period.extend(seen.counts, seen.turned_away, seconds);
        let is_over =
            self.period.seconds >= SHORTEST_PERIOD && self.period.requests() >= FEWEST_REQUESTS;
        let period = is_over.then(|| std::mem::take(&mut self.period));
        if self.limiting.is_none() {
            self.calm_needed = match self.lifted {
                Some((then, calm)) if now.since(then) < RELAPSE => {
                    (RELAPSE_FACTOR * calm).min(RELAPSE.as_secs_f64())
                }
                _ => CALM.0,
            };
        }
        if let Some(period) = period.filter(|_| !self.is_engaged)
            && let Some(limiting) = self.detect(period)
        {
            (self.limiting, self.is_engaged) = (Some(limiting), true);
            return Some(Action::Limit {
                capacity: self.best_timely,
            });
        }
        if !is_limited && !self.is_engaged {
            self.limiting = None;
            return None;
        }
        let reason = self.reason_to_lift(&seen, period, seconds)?;
        (self.limiting, self.is_engaged) = (None, false);
        self.lifted = Some((now, self.calm_needed));
        Some(Action::Lift(reason))
    }

    /// While engaged: the seconds after which an attempt must be a long poll or an upload.
    pub fn longest_wait(&self) -> Option<f64> {
        (self.is_engaged).then(|| OUTLASTS_BACKLOG * self.patience.max(self.latency))
    }

    fn detect(&mut self, period: Span) -> Option<Limiting> {
        let Counts {
            attempts, silent, ..
        } = period.counts;
        let share = silent as f64 / attempts.max(1) as f64;
        // The period in which a flood begins has the last timely replies, at the pool's full rate.
        let was_healthy = self.silent_share < HEALTHY_SILENCE;
        self.silent_share = share + SHARE_MEMORY * (self.silent_share - share);
        if share > 0.5 && period.timely_rate() <= self.best_timely / 2.0 {
            self.collapse
                .extend(period.counts, period.turned_away, period.seconds);
            self.collapse.periods += 1;
            return self.confirm();
        }
        self.collapse = Span::default();
        if was_healthy {
            // The low end of what the count shows, or the best of many periods would be luck.
            let timely = period.counts.answered() as f64;
            let surely = (timely - 2.0 * timely.sqrt()) / period.seconds;
            self.best_timely = surely.max(BEST_MEMORY * self.best_timely);
            self.best_requests = period.request_rate().max(BEST_MEMORY * self.best_requests);
            self.unhealthy_seconds = 0.0;
            if let Some(new) = period.counts.latency() {
                let old = self.healthy_latency.unwrap_or(new);
                self.healthy_latency = Some(new + BEST_MEMORY * (old - new));
            }
        } else {
            self.unhealthy_seconds += period.seconds;
            if self.unhealthy_seconds > scaled(FORGET_AFTER, self.patience) {
                self.forget();
            }
        }
        None
    }

    /// Whether the periods that look like a collapse add up to one.
    fn confirm(&mut self) -> Option<Limiting> {
        let span = self.collapse;
        let patience = span.counts.patience()?;
        let expected = self.best_timely * span.seconds;
        let shortfall = expected - span.counts.answered() as f64;
        if span.periods < 2
            || span.seconds < patience
            || shortfall <= SIGNIFICANCE * expected.sqrt()
        {
            return None;
        }
        let queued = was_queueing(self.latency, patience) || patience < UNSEEN_QUEUE;
        let has_lasted = span.seconds >= scaled(DOUBTFUL_WAIT, patience);
        let have_slowed = (self.healthy_latency).is_some_and(|it| self.latency >= 2.0 * it);
        let have_stopped = span.timely_rate() < self.best_timely / 10.0
            && (have_slowed || self.seconds_since_reply >= STILL_REPLYING);
        let may_be_overload = match have_stopped {
            // Backends that hang, or hold requests on purpose, are not helped by a limit. But a
            // pause can leave a backlog that never clears, so in the end it is tried.
            true => queued || has_lasted,
            // If the replies that still come are as quick as ever, it is the clients that changed.
            false => queued && have_slowed,
        };
        if span.request_rate() <= self.best_requests / 2.0 || !may_be_overload {
            if has_lasted {
                self.forget();
            }
            return None;
        }
        self.collapse = Span::default();
        let backlog = span.request_rate() * (span.seconds + patience) / self.best_timely;
        let margin = if queued { DRAIN_MARGIN } else { 1.0 };
        Some(Limiting {
            calm: 0.0,
            unhelpful: 0.0,
            rate_to_beat: span.timely_rate(),
            drain: (margin * backlog).min(scaled((LONGEST_DRAIN, LONGEST_DRAIN), patience)),
        })
    }

    fn reason_to_lift(
        &mut self,
        seen: &Observation,
        period: Option<Span>,
        seconds: f64,
    ) -> Option<&'static str> {
        let limiting = self.limiting.get_or_insert(Limiting {
            calm: 0.0,
            unhelpful: 0.0,
            rate_to_beat: 0.0,
            drain: LONGEST_DRAIN,
        });
        limiting.calm = match (seen.turned_away, seen.queue_is_empty) {
            (0, true) => limiting.calm + seconds,
            (0, false) => (limiting.calm - seconds).max(0.0),
            _ => 0.0,
        };
        if limiting.calm >= scaled((self.calm_needed, CALM.1), self.latency) {
            return Some("the load has passed");
        }
        let period = period?;
        let helps = period.counts.answered() > period.counts.silent
            && period.timely_rate() > limiting.rate_to_beat;
        limiting.unhelpful = if helps {
            0.0
        } else {
            limiting.unhelpful + period.seconds
        };
        if limiting.unhelpful <= limiting.drain + DRAIN_MARGIN * self.patience.max(self.latency) {
            return None;
        }
        self.forget();
        Some("limiting did not help")
    }

    /// Until the pool has been healthy again, it cannot collapse.
    fn forget(&mut self) {
        (self.best_timely, self.best_requests, self.collapse) = (0.0, 0.0, Span::default());
    }
}

/// The longer of some seconds, and some multiple of `unit`.
fn scaled((seconds, multiple): (f64, f64), unit: f64) -> f64 {
    seconds.max(multiple * unit)
}
