//! Copies of a flow's first datagrams, for when it leaves the queue or its backend refuses them.

use std::cell::Cell;

const MOST_DATAGRAMS: usize = 32;
const MOST_BYTES: usize = 8 << 20;

/// The bytes that all of a socket's flows hold.
#[derive(Default)]
pub struct Allowance(Cell<usize>);

pub struct Held<'a> {
    allowance: &'a Allowance,
    datagrams: Vec<Box<[u8]>>,
}

impl<'a> Held<'a> {
    pub fn new(allowance: &'a Allowance) -> Held<'a> {
        let datagrams = Vec::new();
        Held {
            allowance,
            datagrams,
        }
    }

    /// Whether there was room.
    pub fn keep(&mut self, payload: &[u8]) -> bool {
        let total = self.allowance.0.get() + payload.len();
        let fits = self.datagrams.len() < MOST_DATAGRAMS && total <= MOST_BYTES;
        if fits {
            self.allowance.0.set(total);
            self.datagrams.push(payload.into());
        }
        fits
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.datagrams.iter().map(|payload| &**payload)
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let bytes: usize = self.iter().map(<[u8]>::len).sum();
        self.allowance.0.update(|total| total - bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flows_share_an_allowance_and_give_it_back() {
        let allowance = Allowance::default();
        let [mut first, mut second] = [(); 2].map(|()| Held::new(&allowance));
        assert!(first.keep(&vec![0; MOST_BYTES]));
        assert!(!second.keep(b"x"));
        drop(first);
        assert!((0..MOST_DATAGRAMS).all(|_| second.keep(b"x")));
        assert!(!second.keep(b""));
    }
}
