//! Routes by regular expression.
//!
//! Most expressions hold some text without which they cannot match. One pass over the path finds
//! all such needles, and only the expressions that they belong to are run. An expression is
//! compiled when it is first run, since compiling thousands would hold up a reload. For the same reason
//! a large automaton outlives a reload that changes few of its needles, and the new ones get a second.

use std::cmp::Reverse;
use std::sync::{Arc, OnceLock};

use aho_corasick::AhoCorasick;
use foldhash::HashMap;
use regex::bytes::{Captures, Regex};
use regex_syntax::hir::{Class, Hir, HirKind};
use smallvec::SmallVec;

use super::candidates::{Candidates, List};
use crate::config::{PathMatch, Pattern, Route};

/// A smaller automaton is built anew in a few milliseconds, and a path then takes only one pass.
const FEWEST_KEPT: usize = 1000;
/// An automaton is kept until one needle has come or gone for this many that it has.
const REBUILD_SHARE: usize = 16;

/// In lower case. A path that matches holds at least one of them.
type Needles = Vec<Vec<u8>>;

struct Expression {
    /// Any one of these would do.
    choices: Vec<Needles>,
    source: String,
    compiled: OnceLock<Option<Pattern>>,
}

impl Expression {
    fn new(source: &str) -> Expression {
        Expression {
            choices: Pattern::syntax(source).map_or(Vec::new(), |hir| needle_choices(&hir)),
            source: source.into(),
            compiled: OnceLock::new(),
        }
    }

    fn regex(&self) -> Option<&Regex> {
        let compiled = (self.compiled).get_or_init(|| Pattern::new(&self.source).ok());
        compiled.as_ref().map(|pattern| &pattern.0)
    }

    fn is_match(&self, path: &[u8]) -> bool {
        self.regex().is_some_and(|regex| regex.is_match(path))
    }
}

#[derive(Default)]
pub(super) struct Expressions {
    /// By route number; empty for a route that has none.
    of_route: Vec<SmallVec<[Arc<Expression>; 1]>>,
    finders: Vec<Finder>,
    without_needle: List,
}

/// The routes of each needle.
type Lists<'a> = HashMap<&'a [u8], List>;

struct Finder {
    automaton: AhoCorasick,
    /// These two are by the automaton's pattern number.
    needles: Arc<[Box<[u8]>]>,
    routes: Vec<List>,
}

impl Finder {
    /// `None` if the needles are too many.
    fn new(lists: Lists) -> Option<Finder> {
        let (needles, routes): (Vec<_>, _) = lists.into_iter().unzip();
        let mut builder = AhoCorasick::builder();
        Some(Finder {
            automaton: builder.ascii_case_insensitive(true).build(&needles).ok()?,
            needles: needles.into_iter().map(Into::into).collect(),
            routes,
        })
    }

    /// The same automaton with its needles' routes, which it takes out of `lists`. `None` if too much
    /// has changed.
    fn kept_for(&self, lists: &mut Lists) -> Option<Finder> {
        let (needles, count) = (self.needles.iter(), self.needles.len());
        let kept = needles
            .clone()
            .filter(|it| lists.contains_key(&it[..]))
            .count();
        let changes = (count - kept) + (lists.len() - kept);
        (count >= FEWEST_KEPT && changes <= count / REBUILD_SHARE).then(|| Finder {
            automaton: self.automaton.clone(),
            needles: self.needles.clone(),
            routes: Vec::from_iter(needles.map(|it| lists.remove(&it[..]).unwrap_or_default())),
        })
    }
}

impl Expressions {
    pub fn new(routes: &[Route], previous: Option<&Expressions>) -> Expressions {
        let mut known: HashMap<&str, _> = (previous.iter())
            .flat_map(|previous| previous.of_route.iter().flatten())
            .map(|expression| (expression.source.as_str(), expression.clone()))
            .collect();
        let mut expressions = Expressions::default();
        for route in routes {
            let own = route.conditions.paths.iter().filter_map(|path| match path {
                PathMatch::Regex(source) => {
                    let new = || Arc::new(Expression::new(source));
                    Some(known.entry(source).or_insert_with(new).clone())
                }
                _ => None,
            });
            expressions.of_route.push(own.collect());
        }
        expressions.index(previous.and_then(|it| it.finders.first()));
        expressions
    }

    /// Files each expression under the needles that the fewest others share.
    fn index(&mut self, previous: Option<&Finder>) {
        let numbered = || {
            let routes = (0..).zip(&self.of_route);
            routes.flat_map(|(number, own)| own.iter().map(move |one| (number, one)))
        };
        let mut uses = HashMap::<&[u8], usize>::default();
        for needle in numbered().flat_map(|(_, one)| one.choices.iter().flatten()) {
            *uses.entry(needle).or_default() += 1;
        }
        let cost = |needles: &&Needles| {
            let most_shared = needles.iter().map(|needle| uses[&needle[..]]).max();
            (most_shared, Reverse(shortest(needles)))
        };
        let mut lists = Lists::default();
        for (number, expression) in numbered() {
            match expression.choices.iter().min_by_key(cost) {
                Some(needles) => {
                    (needles.iter()).for_each(|one| lists.entry(one).or_default().push(number));
                }
                None => self.without_needle.push(number),
            }
        }
        (self.finders).extend(previous.and_then(|it| it.kept_for(&mut lists)));
        if lists.is_empty() {
            return;
        }
        match Finder::new(lists) {
            Some(finder) => self.finders.push(finder),
            None => self.without_needle = numbered().map(|(number, _)| number).collect(),
        }
    }

    /// Adds the routes whose expressions might match.
    pub fn suggest<'a>(&'a self, path: &[u8], found: &mut Candidates<'a>) {
        found.extend([&self.without_needle]);
        for finder in &self.finders {
            let hits = finder.automaton.find_overlapping_iter(path);
            let mut needles: SmallVec<[_; 32]> = hits.map(|hit| hit.pattern()).collect();
            needles.sort_unstable();
            needles.dedup();
            found.extend(needles.iter().map(|&needle| &finder.routes[needle]));
        }
    }

    /// The groups of the route's first expression that matches.
    pub fn captures<'p>(&self, route: usize, path: &'p [u8]) -> Option<Captures<'p>> {
        let mut own = self.of_route.get(route)?.iter();
        own.find_map(|expression| expression.regex()?.captures(path))
    }

    /// Whether the route has no expression, or one that matches.
    pub fn allow(&self, route: u32, path: &[u8]) -> bool {
        let own = &self.of_route[route as usize];
        own.is_empty() || own.iter().any(|expression| expression.is_match(path))
    }
}

fn shortest(needles: &Needles) -> Option<usize> {
    needles.iter().map(Vec::len).min()
}

fn needle_choices(hir: &Hir) -> Vec<Needles> {
    match hir.kind() {
        HirKind::Capture(capture) => needle_choices(&capture.sub),
        HirKind::Repetition(repetition) if repetition.min > 0 => needle_choices(&repetition.sub),
        HirKind::Concat(parts) => {
            let (mut choices, mut run) = (Vec::new(), Vec::new());
            for part in parts {
                if !push_literal(part, &mut run) {
                    choices.extend((!run.is_empty()).then(|| vec![std::mem::take(&mut run)]));
                    choices.extend(needle_choices(part));
                }
            }
            choices.extend((!run.is_empty()).then(|| vec![run]));
            choices
        }
        HirKind::Alternation(branches) => {
            let longest = |branch| needle_choices(branch).into_iter().max_by_key(shortest);
            let of_each: Option<Vec<_>> = branches.iter().map(longest).collect();
            of_each.iter().map(|needles| needles.concat()).collect()
        }
        _ => {
            let mut text = Vec::new();
            Vec::from_iter(push_literal(hir, &mut text).then(|| vec![text]))
        }
    }
}

/// Appends `hir` if it is plain text, or one letter in both cases as `(?i)` makes it.
fn push_literal(hir: &Hir, run: &mut Vec<u8>) -> bool {
    match hir.kind() {
        HirKind::Literal(text) => run.extend(text.0.iter().map(u8::to_ascii_lowercase)),
        HirKind::Class(Class::Bytes(class)) => match class.ranges() {
            [upper, lower]
                if (upper.len(), lower.len()) == (1, 1)
                    && upper.start().to_ascii_lowercase() == lower.start() =>
            {
                run.push(lower.start());
            }
            _ => return false,
        },
        _ => return false,
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn routes(numbers: impl Iterator<Item = usize>) -> Vec<Route> {
        let route = |number| {
            let mut route = Route::default();
            route.conditions.paths = vec![PathMatch::Regex(format!("/{number}/"))];
            route
        };
        numbers.map(route).collect()
    }

    #[test]
    fn an_automaton_that_outlives_a_reload_suggests_the_new_routes() {
        let first = Expressions::new(&routes(0..FEWEST_KEPT), None);
        let second = Expressions::new(&routes(5..FEWEST_KEPT + 5), Some(&first));
        let is_kept =
            |it: &Expressions| Arc::ptr_eq(&it.finders[0].needles, &first.finders[0].needles);
        assert!(is_kept(&second));
        for number in 0..FEWEST_KEPT as u32 + 5 {
            let none = List::new();
            let mut found = Candidates::of(&none);
            second.suggest(format!("/{number}/").as_bytes(), &mut found);
            assert_eq!(found.next_from(0), number.checked_sub(5));
        }
        assert!(!is_kept(&Expressions::new(
            &routes(100..FEWEST_KEPT),
            Some(&second)
        )));
    }
}
