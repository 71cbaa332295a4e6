//! `drain` and `enable`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::Error;
use crate::admin::control::{BackendName, Caller, Reply};
use crate::balance::{self, State};
use crate::net::clock;
use crate::proxy::Snapshot;

/// How often `drain --wait` counts, and how often at most it says so.
const RECOUNT: Duration = Duration::from_millis(50);
const PROGRESS: Duration = Duration::from_millis(500);

const MOST_SUGGESTED: usize = 10;

pub fn set_drained(
    snapshot: &Snapshot,
    name: &BackendName,
    drained: bool,
) -> Result<String, Error> {
    let pool = find_pool(snapshot, &name.pool)?;
    let Some(named) = pool.set_drained(&name.backend, drained, clock::now()) else {
        let missing = format!("no backend `{}` in pool `{}`", name.backend, name.pool);
        let backends = pool.backends();
        let names = backends.iter().map(|backend| backend.name());
        return Err(not_found(missing, &name.backend, names));
    };
    if !drained {
        let states = Vec::from_iter(named.iter().map(|backend| backend.state()));
        return Ok(match states.first() {
            Some(state) if !states.contains(&State::Up) => {
                format!("{name} is enabled, but {state}")
            }
            _ => format!("{name} is enabled"),
        });
    }
    let left = pool.active_on(&name.backend).unwrap_or(0);
    let warning = match pool.is_serving() {
        true => String::new(),
        false => format!("\nwarning: no backend of pool {} is up now", name.pool),
    };
    Ok(format!(
        "{name} takes no new work; {left} in flight{warning}"
    ))
}

pub async fn wait_until_drained(
    pool: Arc<balance::Pool>,
    name: &BackendName,
    caller: &mut Caller,
) -> Result<String, Error> {
    let in_flight = || pool.active_on(&name.backend).unwrap_or(0);
    let (mut said, mut said_at) = (in_flight(), Instant::now());
    loop {
        let left = in_flight();
        if !pool.is_drained(&name.backend) {
            return Err(format!("{name} has been enabled again").into());
        }
        if left == 0 {
            return Ok(format!("{name} is drained"));
        }
        if left != said && said_at.elapsed() >= PROGRESS {
            (said, said_at) = (left, Instant::now());
            caller
                .reply(Reply::Progress(format!("{left} in flight")))
                .await?;
        }
        if timeout(RECOUNT, caller.left()).await.is_ok() {
            return Err("the command has left".into());
        }
    }
}

pub fn find_pool(snapshot: &Snapshot, name: &str) -> Result<Arc<balance::Pool>, Error> {
    let names = snapshot.pools.iter().map(|it| it.settings.name.as_str());
    match names.clone().position(|it| it == name) {
        Some(index) => Ok(snapshot.pools[index].balance.clone()),
        None => Err(not_found(format!("no pool `{name}`"), name, names)),
    }
}

/// Lists the names that there are, the most alike first.
fn not_found<'a>(missing: String, wanted: &str, names: impl Iterator<Item = &'a str>) -> Error {
    let mut names: Vec<_> = names.collect();
    names.sort_by_cached_key(|name| strsim::levenshtein(name, wanted));
    if names.len() > MOST_SUGGESTED {
        names.splice(MOST_SUGGESTED.., ["..."]);
    }
    match names.is_empty() {
        true => missing.into(),
        false => format!("{missing}; there is: {}", names.join(", ")).into(),
    }
}
