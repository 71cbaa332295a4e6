//! The URL that `explain` is asked about, and the frontend that it would reach.

use std::net::IpAddr;
use std::sync::Arc;

use http::Uri;
use http::uri::Authority;

use crate::config::{Listen, Protocol};
use crate::proxy::{FrontendPlan, Snapshot};

pub struct Url {
    pub scheme: String,
    pub authority: Authority,
    pub port: u16,
    pub target: String,
}

impl Url {
    /// As curl does, it takes `http://` for granted. A path alone is on `localhost`.
    pub fn parse(text: &str) -> Result<Url, String> {
        let (scheme, rest) = match text.split_once("://") {
            Some((scheme, rest)) if !scheme.contains('/') => (scheme.to_ascii_lowercase(), rest),
            _ => ("http".to_owned(), text),
        };
        if !["http", "https", "tcp", "udp"].contains(&&*scheme) {
            return Err(format!(
                "the scheme {scheme:?} is none of http, https, tcp and udp"
            ));
        }
        let host = if rest.starts_with(['/', ':']) {
            "localhost"
        } else {
            ""
        };
        let invalid = |why: &dyn ToString| format!("{text:?} is not a URL: {}", why.to_string());
        let uri: Uri = format!("http://{host}{rest}")
            .parse()
            .map_err(|error| invalid(&error))?;
        let authority = uri.authority().ok_or_else(|| invalid(&"it has no host"))?;
        if authority.port().is_none() && !authority.as_str().ends_with(authority.host()) {
            return Err(invalid(&"its port is not a number up to 65535"));
        }
        let usual_port = if scheme == "https" { 443 } else { 80 };
        Ok(Url {
            port: authority.port_u16().unwrap_or(usual_port),
            authority: authority.clone(),
            target: match uri.query() {
                Some(query) => format!("{}?{query}", uri.path()),
                None => uri.path().to_owned(),
            },
            scheme,
        })
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.authority.host().trim_matches(['[', ']']).parse().ok()
    }

    /// Narrows the frontends down by transport, port, address and scheme. A test that none of
    /// them passes is skipped, as the public port or address is often not the one bound.
    pub fn frontend<'a>(&self, snapshot: &'a Snapshot) -> Result<&'a Arc<FrontendPlan>, String> {
        let listens = |plan: &FrontendPlan, wanted: &dyn Fn(&Listen) -> bool| {
            plan.settings.listen.iter().any(wanted)
        };
        let exact = self.ip().map(|ip| Listen::At((ip, self.port).into()));
        let tests: [&dyn Fn(&FrontendPlan) -> bool; 5] = [
            &|it| (it.settings.protocol == Protocol::Udp) == (self.scheme == "udp"),
            &|it| listens(it, &|listen| listen.port() == self.port),
            &|it| {
                listens(it, &|listen| {
                    exact.is_some_and(|exact| listen.overlaps(exact))
                })
            },
            &|it| (it.settings.protocol == Protocol::Http) == self.scheme.starts_with("http"),
            &|it| it.tls.is_some() == (self.scheme == "https"),
        ];
        let mut left = Vec::from_iter(&snapshot.frontends);
        for test in tests {
            if left.iter().any(|it| test(it)) {
                left.retain(|it| test(it));
            }
        }
        match left[..] {
            [only] => Ok(only),
            _ => {
                let choices = Vec::from_iter(left.iter().map(|it| describe(it))).join("; ");
                Err(format!(
                    "put a frontend's port in the URL, to choose among: {choices}"
                ))
            }
        }
    }
}

pub fn describe(frontend: &FrontendPlan) -> String {
    let settings = &frontend.settings;
    let addresses = Vec::from_iter(settings.listen.iter().map(Listen::to_string)).join(", ");
    format!("{} ({} on {addresses})", settings.name, settings.protocol)
}
