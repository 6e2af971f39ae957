//! UCX's flow control for one DC endpoint.
//!
//! A message costs one credit. With a quarter of the window left, the endpoint asks for a grant,
//! which makes the window whole again.

/// The window of every endpoint of an interface, or `None` if sending is not limited.
pub(crate) type WindowSize = Option<u16>;

#[derive(Debug)]
pub(crate) struct FcWindow {
    /// Messages until the next request or, while one is open, until the window is empty.
    fast: u16,
    /// Goes up with each request and each grant, so it is odd while a request is open. Its top bit
    /// is [`TIMED`].
    sequence: u16,
}

/// The open request is being timed.
const TIMED: u16 = 1 << 15;

/// What has to happen before the next message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Send,
    Ask,
    Wait,
}

fn last_quarter(size: u16) -> u16 {
    (size / 4).max(1)
}

impl FcWindow {
    pub(crate) fn new(size: WindowSize) -> FcWindow {
        FcWindow {
            fast: size.map_or(u16::MAX, |size| size - last_quarter(size)),
            sequence: 0,
        }
    }

    /// Whether a message may go with no look at [`FcWindow::next`].
    #[inline(always)]
    pub(crate) fn has_fast_credit(&self) -> bool {
        self.fast != 0
    }

    /// Spends a credit if the window [`has_fast_credit`](FcWindow::has_fast_credit).
    #[inline(always)]
    pub(crate) fn take_fast_credit(&mut self) {
        self.fast -= 1;
    }

    pub(crate) fn next(&self, size: WindowSize) -> Next {
        match self.request() {
            _ if self.has_fast_credit() || size.is_none() => Next::Send,
            None => Next::Ask,
            Some(_) => Next::Wait,
        }
    }

    /// Spends a credit after [`Next::Send`] or [`Next::Ask`]. After the second it opens a request,
    /// and returns its number.
    pub(crate) fn take(&mut self, size: WindowSize) -> Option<u64> {
        let asks = self.next(size) == Next::Ask;
        self.sequence += u16::from(asks);
        if !self.has_fast_credit() {
            self.fast = size.map_or(u16::MAX, last_quarter);
        }
        self.take_fast_credit();
        self.request().filter(|_| asks)
    }

    /// The number of the open request.
    pub(crate) fn request(&self) -> Option<u64> {
        (self.sequence % 2 == 1).then_some((self.sequence & !TIMED).into())
    }

    /// Takes a grant, if it answers the open request.
    pub(crate) fn grant(&mut self, sequence: u64, size: WindowSize) -> bool {
        let answers = self.request() == Some(sequence);
        if answers {
            self.fast = FcWindow::new(size).fast;
            self.sequence = self.sequence & TIMED | self.sequence.wrapping_add(1) & !TIMED;
        }
        answers
    }

    /// Notes whether its requests are being timed, and returns whether they were.
    pub(crate) fn set_timed(&mut self, is_timed: bool) -> bool {
        let was_timed = self.sequence & TIMED != 0;
        self.sequence = self.sequence & !TIMED | if is_timed { TIMED } else { 0 };
        was_timed
    }

    pub(crate) fn credits(&self, size: WindowSize) -> usize {
        match (size, self.request()) {
            (None, _) => usize::MAX,
            (Some(_), Some(_)) => self.fast.into(),
            (Some(size), None) => (self.fast + last_quarter(size)).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// The request that goes ahead of the message, or `Err` if the window is empty.
    fn send(window: &mut FcWindow, size: WindowSize) -> Result<Option<u64>, ()> {
        match window.next(size) {
            Next::Wait => Err(()),
            _ => Ok(window.take(size)),
        }
    }

    #[test]
    fn the_default_window_asks_where_ucx_does() {
        let mut window = FcWindow::new(Some(512));
        let sent: Vec<_> = std::iter::from_fn(|| send(&mut window, Some(512)).ok()).collect();
        assert_eq!(sent.len(), 512);
        assert_eq!(sent.iter().position(Option::is_some), Some(384));
    }

    #[test]
    fn without_a_window_sending_never_stops_or_asks() {
        let mut window = FcWindow::new(None);
        assert!((0..200_000).all(|_| send(&mut window, None) == Ok(None)));
        assert_eq!(window.credits(None), usize::MAX);
    }

    #[test]
    fn request_numbers_wrap() {
        let mut window = FcWindow::new(Some(1));
        for _ in 0..70_000 {
            let request = send(&mut window, Some(1)).unwrap().unwrap();
            assert!(window.grant(request, Some(1)));
        }
    }

    proptest! {
        #[test]
        fn it_matches_a_simple_counter(size in 1..20u16, events in prop::collection::vec((0..4u8, any::<prop::sample::Index>()), 0..300)) {
            let mut window = FcWindow::new(Some(size));
            let (mut credits, mut open, mut asked) = (size, None, vec![0, u64::MAX]);
            for (event, which) in events {
                if event == 0 {
                    // Any grant: forged, late, repeated, or the one that is due.
                    let grant = *which.get(&asked);
                    prop_assert_eq!(window.grant(grant, Some(size)), open == Some(grant));
                    if open.take_if(|open| *open == grant).is_some() {
                        credits = size;
                    }
                } else if credits == 0 {
                    prop_assert_eq!(send(&mut window, Some(size)), Err(()));
                } else {
                    let request = send(&mut window, Some(size)).unwrap();
                    prop_assert_eq!(request.is_some(), credits == (size / 4).max(1));
                    prop_assert!(request.is_none_or(|request| !asked.contains(&request)));
                    asked.extend(request);
                    open = open.or(request);
                    credits -= 1;
                }
                prop_assert_eq!(window.credits(Some(size)), usize::from(credits));
                prop_assert_eq!(window.request(), open);
            }
        }
    }
}
