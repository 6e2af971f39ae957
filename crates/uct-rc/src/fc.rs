//! UCX's flow control for one RC endpoint.
//!
//! A message costs one credit. At half of the window it asks for a grant on the peer's next message,
//! and at a quarter for one at once. Any grant makes the window whole again.

use uct_rc_common::{GRANT, HARD_REQUEST, SOFT_REQUEST};

#[derive(Debug)]
pub(crate) struct FcWindow {
    /// Credits for messages that carry no bits, so that the fast path needs one test.
    fast: u16,
    /// The other credits.
    rest: u16,
    size: Option<u16>,
    /// The peer made a soft request, which our next message answers.
    owes_grant: bool,
}

impl FcWindow {
    /// Without a `size`, sending is not limited.
    pub(crate) fn new(size: Option<u16>) -> FcWindow {
        let mut window = FcWindow {
            fast: 0,
            rest: 0,
            size,
            owes_grant: false,
        };
        window.refill();
        window
    }

    pub(crate) fn credits(&self) -> usize {
        self.size
            .map_or(usize::MAX, |_| usize::from(self.fast + self.rest))
    }

    #[inline(always)]
    pub(crate) fn has_fast_credit(&self) -> bool {
        self.fast != 0
    }

    /// Spends a credit if the window [`has_fast_credit`](FcWindow::has_fast_credit).
    #[inline(always)]
    pub(crate) fn take_fast_credit(&mut self) {
        self.fast -= 1;
    }

    /// Spends one of the [`credits`](FcWindow::credits), and returns the message's bits.
    pub(crate) fn take(&mut self) -> u8 {
        let grant = if std::mem::take(&mut self.owes_grant) {
            GRANT
        } else {
            0
        };
        let Some([soft, hard]) = self.thresholds() else {
            self.refill();
            return grant;
        };
        let credits = self.fast + self.rest;
        self.set_credits(credits - 1);
        grant
            | if credits == hard {
                HARD_REQUEST
            } else if credits == soft {
                SOFT_REQUEST
            } else {
                0
            }
    }

    pub(crate) fn refill(&mut self) {
        self.set_credits(self.size.unwrap_or(u16::MAX));
    }

    pub(crate) fn owe_grant(&mut self) {
        self.owes_grant = true;
        self.set_credits(self.fast + self.rest);
    }

    fn thresholds(&self) -> Option<[u16; 2]> {
        self.size.map(|size| [(size / 2).max(1), (size / 4).max(1)])
    }

    fn set_credits(&mut self, credits: u16) {
        let next_request = self
            .thresholds()
            .into_iter()
            .flatten()
            .find(|&at| at <= credits);
        self.rest = if self.owes_grant {
            credits
        } else {
            next_request.unwrap_or(0)
        };
        self.fast = credits - self.rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn send(window: &mut FcWindow) -> Option<u8> {
        if window.has_fast_credit() {
            window.take_fast_credit();
            return Some(0);
        }
        (window.credits() > 0).then(|| window.take())
    }

    #[test]
    fn the_default_window_asks_where_ucx_does() {
        let mut window = FcWindow::new(Some(512));
        assert!(window.has_fast_credit());
        let bits: Vec<u8> = std::iter::from_fn(|| send(&mut window)).collect();
        let requests: Vec<_> = bits
            .iter()
            .enumerate()
            .filter(|(_, bits)| **bits != 0)
            .collect();
        assert_eq!(bits.len(), 512);
        assert_eq!(requests, [(256, &SOFT_REQUEST), (384, &HARD_REQUEST)]);
    }

    #[test]
    fn without_a_window_sending_never_stops_and_still_grants() {
        let mut window = FcWindow::new(None);
        assert!((0..200_000).all(|_| send(&mut window) == Some(0)));
        window.owe_grant();
        assert_eq!(
            [send(&mut window), send(&mut window)],
            [Some(GRANT), Some(0)]
        );
    }

    proptest! {
        #[test]
        fn it_matches_a_simple_counter(size in 1..20u16, events in prop::collection::vec(0..12u8, 0..200)) {
            let mut window = FcWindow::new(Some(size));
            let (mut credits, mut owed) = (size, 0);
            for event in events {
                match event {
                    0 => { window.refill(); credits = size; }
                    1 => { window.owe_grant(); owed = GRANT; }
                    _ if credits == 0 => prop_assert_eq!(send(&mut window), None),
                    _ => {
                        let request = match credits {
                            n if n == (size / 4).max(1) => HARD_REQUEST,
                            n if n == size / 2 => SOFT_REQUEST,
                            _ => 0,
                        };
                        prop_assert_eq!(send(&mut window), Some(request | std::mem::take(&mut owed)));
                        credits -= 1;
                    }
                }
                prop_assert_eq!(window.credits(), usize::from(credits));
            }
        }
    }
}
