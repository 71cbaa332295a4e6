//! How a backend acts: the same settings from flags, from `/control` and from code.

use std::num::NonZeroUsize;
use std::str::FromStr;
use std::time::Duration;

use clap::{ArgAction, CommandFactory, FromArgMatches, Parser, ValueEnum};
use http::StatusCode;

/// The longest delay accepted from text, which keeps all time arithmetic far from overflow.
const MAX_DELAY: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Parser)]
pub struct Behavior {
    /// Mean service time of a request or TCP message
    #[arg(long, default_value = "0s", value_parser = parse_delay)]
    pub delay: Duration,
    /// How service times spread around the mean
    #[arg(long, default_value = "constant")]
    pub spread: Spread,
    /// Share of requests and TCP messages that take `pause` longer, from 0 to 1
    #[arg(long, default_value = "0", value_parser = parse_share)]
    pub pauses: f64,
    /// How much longer
    #[arg(long, default_value = "1s", value_parser = parse_delay)]
    pub pause: Duration,
    /// Requests served at once; the others wait in order [default: no limit]
    #[arg(long)]
    pub capacity: Option<NonZeroUsize>,
    /// Share of requests and TCP sessions that fail, from 0 to 1
    #[arg(long, default_value = "0", value_parser = parse_share)]
    pub fail: f64,
    /// How they fail: a status, "close" or "hang"
    #[arg(long, default_value = "500")]
    pub fault: Fault,
    /// Whether a request fails at once, with no service time
    #[arg(long, default_value = "false", action = ArgAction::Set)]
    pub fail_fast: bool,
    /// Whether /healthz passes and TCP sessions are greeted
    #[arg(long, default_value = "true", action = ArgAction::Set)]
    pub healthy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Spread {
    Constant,
    Exponential,
}

impl Spread {
    pub(crate) fn sample(self, mean: Duration) -> Duration {
        match self {
            Self::Constant => mean,
            Self::Exponential => mean.mul_f64(-(1.0 - rand::random::<f64>()).ln()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Answers with this status. A TCP session is closed.
    Status(u16),
    /// Reads the request, then closes the connection (on HTTP/2, resets the stream).
    Close,
    /// Reads the request and never answers.
    Hang,
}

impl FromStr for Fault {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "close" => Ok(Self::Close),
            "hang" => Ok(Self::Hang),
            _ => parse_status(text)
                .map(|status| Self::Status(status.as_u16()))
                .or(Err(r#"expected a status, "close" or "hang""#)),
        }
    }
}

impl Default for Behavior {
    fn default() -> Self {
        Self::parse_from(["behavior"])
    }
}

impl Behavior {
    /// Applies settings named as the flags are, such as `delay=200ms&fail=0.1`: all or none.
    /// `reset` returns every setting to its default.
    pub fn apply(&mut self, settings: &str) -> Result<(), String> {
        if settings == "reset" {
            *self = Self::default();
            return Ok(());
        }
        let flags = settings
            .split(['&', ','])
            .map(|pair| format!("--{}", pair.trim()));
        // Without defaults, what is not named keeps its value.
        Self::command_for_update()
            .no_binary_name(true)
            .disable_help_flag(true)
            .mut_args(|arg| arg.default_value(None))
            .override_usage(
                "delay=200ms&spread=exponential&capacity=8&fail=0.1&fault=503&healthy=false",
            )
            .try_get_matches_from(flags)
            .and_then(|matches| self.update_from_arg_matches(&matches))
            .map_err(|error| error.to_string())
    }

    pub(crate) fn draw_fault(&self) -> Option<Fault> {
        (rand::random::<f64>() < self.fail).then_some(self.fault)
    }
}

pub(crate) fn parse_delay(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(delay) if delay <= MAX_DELAY => Ok(delay),
        Ok(_) => Err("the limit is one hour".into()),
        Err(error) => Err(error.to_string()),
    }
}

pub(crate) fn parse_status(text: &str) -> Result<StatusCode, &'static str> {
    let status = text
        .parse()
        .ok()
        .filter(|status: &StatusCode| !status.is_informational());
    status.ok_or("expected a status from 200 to 999")
}

fn parse_share(text: &str) -> Result<f64, &'static str> {
    let share = text
        .parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share));
    share.ok_or("expected a number from 0 to 1")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_that_are_not_named_stay() {
        let mut behavior = Behavior::default();
        behavior.apply("delay=20ms&capacity=4").unwrap();
        behavior.apply("healthy=false, fault=hang").unwrap();
        let expected = Behavior {
            delay: Duration::from_millis(20),
            capacity: NonZeroUsize::new(4),
            healthy: false,
            fault: Fault::Hang,
            ..Behavior::default()
        };
        assert_eq!(behavior, expected);
        behavior.apply("reset").unwrap();
        assert_eq!(behavior, Behavior::default());
    }

    #[test]
    fn one_bad_setting_changes_nothing() {
        for bad in [
            "fail=2",
            "fail=NaN",
            "capacity=0",
            "fault=100",
            "speed=1",
            "delay=2h",
        ] {
            let mut behavior = Behavior::default();
            assert!(
                behavior.apply(&format!("healthy=false&{bad}")).is_err(),
                "{bad}"
            );
            assert_eq!(behavior, Behavior::default());
        }
    }
}
