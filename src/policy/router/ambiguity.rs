//! The route of a path that backends may read in more than one way.
//!
//! The normalised path picks the route. Another reading matters if it meets an earlier route, as
//! guards come first. The request is then served only by a route that has the rules of both.

use crate::config::{Action, Frontend, Route};
use crate::policy::path;

/// `None` if some reading of `raw` would dodge a rule. `route_of` gives the first route that a path
/// meets, or the number of routes.
pub fn resolve(
    frontend: &Frontend,
    raw: &[u8],
    route_of: impl Fn(&[u8]) -> usize,
) -> Option<usize> {
    let default = (frontend.pool).map(|pool| Route::new(Route::DEFAULT, Action::Pool(pool)));
    let route = |index| frontend.routes.get(index).or(default.as_ref());
    let normalised = path::normalise(raw);
    let lenient = path::normalise_leniently(raw);
    let lenient_route = route_of(&lenient);
    // `/public/..;/admin` leaves `/public` for a servlet, whichever route comes first.
    let climbs = count_segments(&lenient) < count_segments(&normalised);

    let mut chosen = route_of(&normalised);
    let only_parameters = !climbs && !normalised.contains(&b'\\');
    if only_parameters && route(chosen).is_none() && is_plain_pool(route(lenient_route)) {
        chosen = lenient_route;
    }
    let usual = chosen;
    let readings = path::readings(raw, &normalised);
    let earlier = (readings.iter().map(|it| route_of(it))).filter(|&index| index < usual);
    for other in earlier.chain(climbs.then_some(lenient_route)) {
        if other == chosen || covers(route(chosen), route(other)) {
            continue;
        }
        if !(is_plain_pool(route(other)) && covers(route(other), route(chosen))) {
            return None;
        }
        chosen = other;
    }
    Some(chosen)
}

fn count_segments(path: &[u8]) -> usize {
    let segments = path.split(|&byte| byte == b'/');
    segments.filter(|it| !matches!(it, [] | [b';', ..])).count()
}

/// Whether the route can take a path that, once normalised, is not its own.
fn is_plain_pool(route: Option<&Route>) -> bool {
    route.is_some_and(|it| matches!(it.action, Action::Pool(_)) && !it.strip_prefix)
}

/// Whether serving by `route` does all that `other` asks for.
fn covers(route: Option<&Route>, other: Option<&Route>) -> bool {
    let (Some(route), Some(other)) = (route, other) else {
        return route.is_none() && other.is_none();
    };
    let rules = |it: &Route| Route {
        name: String::new(),
        conditions: Default::default(),
        ..it.clone()
    };
    // A rate limit's count and a stripped prefix are each route's own.
    let can_share = other.rate_limit.is_none() && !other.strip_prefix;
    let wanted = rules(other);
    wanted == Route::new("", route.action.clone()) || (can_share && wanted == rules(route))
}
