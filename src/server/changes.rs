//! What differs between two configurations, in the file's own words.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use crate::config::{Backend, Config, Diagnostics, Frontend, Pool, PoolId, Route, differences};

/// Of a pool's backends or a frontend's routes, only so many are named.
pub const MOST_NAMED: usize = 20;

/// One line for each thing that is added (`+`), removed (`-`) or changed (`~`).
pub fn between(old: &Config, new: &Config) -> Vec<String> {
    let top = differences(old, new, &["frontends", "pools"]);
    let mut lines = Vec::from_iter(changed("settings", top));

    let ids: HashMap<_, _> = new.pools.iter().map(|pool| &pool.name).zip(0..).collect();
    let same_pool = |id| PoolId(*ids.get(&old.pool(id).name).unwrap_or(&usize::MAX));
    let keeps_ids = (0..old.pools.len()).all(|id| same_pool(PoolId(id)).0 == id);
    for pairing in pair(&old.frontends, &new.frontends, |it| &it.name) {
        match pairing {
            Added(it) => {
                let listen = list(&it.listen);
                lines.push(format!(
                    "+ frontend {} ({} on {listen})",
                    it.name, it.protocol
                ));
            }
            Removed(it) => lines.push(format!("- frontend {}", it.name)),
            Kept(before, after) if Arc::ptr_eq(before, after) => {}
            Kept(before, after) if keeps_ids => lines.extend(frontend(before, after)),
            Kept(before, after) => lines.extend(frontend(&renumbered(before, same_pool), after)),
        }
    }
    for pairing in pair(&old.pools, &new.pools, |it| &it.name) {
        match pairing {
            Added(it) => {
                let backends = counted(it.backends.len(), "backend");
                lines.push(format!("+ pool {} ({backends})", it.name));
            }
            Removed(it) => lines.push(format!("- pool {}", it.name)),
            Kept(before, after) if Arc::ptr_eq(before, after) => {}
            Kept(before, after) => lines.extend(pool(before, after)),
        }
    }
    lines
}

pub fn report(warnings: &Diagnostics, changes: &[String], verdict: &str) -> String {
    let warnings = (!warnings.is_empty()).then(|| warnings.styled() + "\n");
    let parts = warnings.iter().chain(changes).map(String::as_str);
    Vec::from_iter(parts.chain([verdict])).join("\n")
}

/// `1 pool`, `2 pools`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn frontend(old: &Frontend, new: &Frontend) -> Vec<String> {
    let mut notes = differences(old, new, &["routes", "secrets"]);
    let (before, after) = without_common_ends(&old.routes, &new.routes);
    let routes = pair(before, after, |it| &it.name);
    let kept = routes.iter().filter_map(|pairing| match pairing {
        Kept(before, _) => Some(std::ptr::from_ref(*before)),
        _ => None,
    });
    if !kept.is_sorted() {
        notes.push("the order of routes".into());
    }
    let route = |it: &Route| format!("route {}/{}", new.name, it.name);
    let routes = routes.into_iter().filter_map(|pairing| match pairing {
        Added(it) => Some(format!("+ {}", route(it))),
        Removed(it) => Some(format!("- {}", route(it))),
        Kept(old, new) if old == new => None,
        Kept(old, new) => changed(&route(new), differences(old, new, &[])),
    });
    abridged(&format!("frontend {}", new.name), notes, routes, "route")
}

fn pool(old: &Pool, new: &Pool) -> Vec<String> {
    let notes = differences(old, new, &["backends"]);
    let backend = |it: &Backend| format!("backend {}/{}", new.name, it.name);
    let (before, after) = without_common_ends(&old.backends, &new.backends);
    let backends = pair(before, after, |it| &it.name).into_iter();
    let backends = backends.filter_map(|pairing| match pairing {
        Added(it) => Some(format!("+ {}", backend(it))),
        Removed(it) => Some(format!("- {}", backend(it))),
        Kept(old, new) if old == new => None,
        Kept(old, new) => changed(&backend(new), differences(old, new, &[])),
    });
    abridged(&format!("pool {}", new.name), notes, backends, "backend")
}

/// A frontend as it would be among another configuration's pools, where their order may differ.
fn renumbered(frontend: &Frontend, same_pool: impl Fn(PoolId) -> PoolId) -> Frontend {
    let mut frontend = frontend.clone();
    frontend.for_each_pool(|id| *id = same_pool(*id));
    frontend
}

enum Pairing<'a, T> {
    Added(&'a T),
    Removed(&'a T),
    Kept(&'a T, &'a T),
}
use Pairing::{Added, Kept, Removed};

fn without_common_ends<'a, T: PartialEq>(old: &'a [T], new: &'a [T]) -> (&'a [T], &'a [T]) {
    let is_same = |(a, b): &(&T, &T)| a == b;
    let start = old.iter().zip(new).take_while(is_same).count();
    let (old, new) = (&old[start..], &new[start..]);
    let backwards = old.iter().rev().zip(new.iter().rev());
    let end = backwards.take_while(is_same).count();
    (&old[..old.len() - end], &new[..new.len() - end])
}

/// Matches by name. What is in `new` comes first, in its order.
fn pair<'a, T>(old: &'a [T], new: &'a [T], name: fn(&T) -> &String) -> Vec<Pairing<'a, T>> {
    let mut unmatched: foldhash::HashMap<_, _> = old.iter().map(|it| (name(it), it)).collect();
    let matched = |it| {
        unmatched
            .remove(name(it))
            .map_or(Added(it), |old| Kept(old, it))
    };
    let mut pairings: Vec<_> = new.iter().map(matched).collect();
    let removed = old.iter().filter(|it| unmatched.contains_key(name(it)));
    pairings.extend(removed.map(Removed));
    pairings
}

fn changed(what: &str, notes: Vec<String>) -> Option<String> {
    (!notes.is_empty()).then(|| format!("~ {what}: {}", notes.join(", ")))
}

fn abridged(
    whole: &str,
    notes: Vec<String>,
    mut parts: impl Iterator<Item = String>,
    noun: &str,
) -> Vec<String> {
    let mut lines = Vec::from_iter(changed(whole, notes));
    lines.extend(parts.by_ref().take(MOST_NAMED));
    if let more @ 1.. = parts.count() {
        let more = counted(more, &format!("more {noun}"));
        lines.push(format!("~ {whole}: and {more}"));
    }
    lines
}

fn list(items: &[impl Display]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(" ")
}
