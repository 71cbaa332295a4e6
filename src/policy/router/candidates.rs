//! A set of routes, as the union of a few sorted lists.

use smallvec::SmallVec;

/// Route numbers, in rising order.
pub(super) type List = SmallVec<[u32; 2]>;

const MOST_LISTS: usize = 6;

pub(super) struct Candidates<'a> {
    lists: [&'a [u32]; MOST_LISTS],
    used: usize,
    /// Any further lists, merged, so that a step costs the same however many there were.
    overflow: Vec<u32>,
}

impl<'a> Candidates<'a> {
    pub fn of(list: &'a List) -> Candidates<'a> {
        let mut lists = [&[][..]; MOST_LISTS];
        lists[0] = list;
        Candidates {
            lists,
            used: usize::from(!list.is_empty()),
            overflow: Vec::new(),
        }
    }

    pub fn extend(&mut self, lists: impl IntoIterator<Item = &'a List>) {
        let before = self.overflow.len();
        for list in lists.into_iter().filter(|list| !list.is_empty()) {
            match self.lists.get_mut(self.used) {
                Some(free) => (*free, self.used) = (list, self.used + 1),
                None => self.overflow.extend_from_slice(list),
            }
        }
        if self.overflow.len() > before {
            self.overflow.sort();
        }
    }

    /// The first route at or after `from`.
    pub fn next_from(&self, from: u32) -> Option<u32> {
        let next = |list: &[u32]| match list.first() {
            Some(&first) if first >= from => Some(first),
            // The list of a condition that no route has is every number.
            _ if list.get(from as usize) == Some(&from) => Some(from),
            _ => list.get(list.partition_point(|&n| n < from)).copied(),
        };
        let lists = self.lists[..self.used].iter().copied();
        lists.chain([&self.overflow[..]]).filter_map(next).min()
    }

    pub fn contains(&self, number: u32) -> bool {
        self.next_from(number) == Some(number)
    }
}
