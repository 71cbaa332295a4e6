//! Routes by the value of a header or a query parameter that many of them ask about, such as a
//! tenant's name.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::Index;
use super::candidates::{Candidates, List};
use crate::config::{Conditions, Expect, Route};
use crate::message::Request;
use crate::policy::extract;

/// Fewer routes than this are tested sooner than they are looked up.
const WORTH_AN_INDEX: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    Header,
    Query,
}

#[derive(Default)]
pub(super) struct FieldValues {
    indexes: Vec<(Part, String, Index)>,
    others: List,
}

impl FieldValues {
    /// Files each route under the one of its values that the fewest others share.
    pub fn new(routes: &[Route]) -> FieldValues {
        let (mut names, mut values) = (HashMap::default(), HashMap::default());
        for (name, value) in routes.iter().flat_map(|route| wanted(&route.conditions)) {
            *names.entry(name).or_insert(0) += 1;
            *values.entry((name, value)).or_insert(0) += 1;
        }
        let (mut indexes, mut others) = (HashMap::<_, Index>::default(), List::new());
        for (number, route) in (0..).zip(routes) {
            let common = wanted(&route.conditions).filter(|(n, _)| names[n] >= WORTH_AN_INDEX);
            let list = match common.min_by_key(|pair| values[pair]) {
                Some((name, value)) => {
                    let index = indexes.entry(name).or_default();
                    index.entry(value.as_bytes().into()).or_default()
                }
                None => &mut others,
            };
            list.push(number);
        }
        let owned = |((part, name), index): ((_, &str), _)| (part, name.to_owned(), index);
        FieldValues {
            indexes: indexes.into_iter().map(owned).collect(),
            others,
        }
    }

    /// The routes that these values do not rule out, or `None` for all of them.
    pub fn suggest(&self, request: &Request) -> Option<Candidates<'_>> {
        if self.indexes.is_empty() {
            return None;
        }
        let mut lists = SmallVec::<[&List; 4]>::new();
        for (part, name, index) in &self.indexes {
            match part {
                Part::Header => {
                    let values = request.fields.any_spelling(name.as_bytes());
                    lists.extend(values.filter_map(|value| index.get(value)));
                }
                Part::Query => {
                    let values = extract::parameters(request, name);
                    lists.extend(values.filter_map(|value| index.get(&*value)));
                }
            }
        }
        // A request may repeat a value. No two lists share a route.
        lists.sort_unstable_by_key(|list| list.first());
        lists.dedup_by_key(|list| list.first());
        let mut found = Candidates::of(&self.others);
        found.extend(lists);
        Some(found)
    }
}

fn wanted(conditions: &Conditions) -> impl Iterator<Item = ((Part, &str), &str)> {
    let headers = conditions.headers.iter().map(|one| (Part::Header, one));
    let query = conditions.query.iter().map(|one| (Part::Query, one));
    (headers.chain(query)).filter_map(|(part, (name, expect))| match expect {
        Expect::Value(value) => Some(((part, name.as_str()), value.as_str())),
        Expect::Present | Expect::Absent => None,
    })
}
