//! The receiving side of a connection: what comes next, and when to report a gap.

use super::psn::Psn;
use super::send::MAX_WINDOW;

/// No sender's window reaches this far.
const REACH: u16 = 2 * MAX_WINDOW;
/// A NACK is repeated at every PSN that this divides, in case it was lost.
const NACK_INTERVAL: u16 = 32;

/// Where a packet falls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    Next,
    /// Packets before it are missing.
    Early,
    Duplicate,
    /// It cannot belong to this connection.
    Stale,
}

#[derive(Clone, Debug)]
pub(crate) struct ReceiveWindow {
    /// Every packet up to this one has been accepted.
    received: Psn,
    /// The last acknowledgement that is known to have been sent.
    acked: Psn,
    /// How many later ones the peer is known to have sent.
    missing: u16,
    /// The gap in front of us has been reported.
    reported: bool,
}

impl ReceiveWindow {
    pub(crate) fn after(received: Psn) -> ReceiveWindow {
        ReceiveWindow {
            received,
            acked: received,
            missing: 0,
            reported: false,
        }
    }

    #[inline(always)]
    pub(crate) fn received(&self) -> Psn {
        self.received
    }

    #[inline(always)]
    pub(crate) fn expected(&self) -> Psn {
        self.received.plus(1)
    }

    #[inline(always)]
    pub(crate) fn has_gap(&self) -> bool {
        self.missing != 0
    }

    /// Whether packets were accepted since the last [`ReceiveWindow::note_acked`].
    pub(crate) fn owes_ack(&self) -> bool {
        self.acked != self.received
    }

    #[inline]
    pub(crate) fn note_acked(&mut self) {
        self.acked = self.received;
    }

    #[inline]
    pub(crate) fn classify(&self, psn: Psn) -> Arrival {
        match psn.since(self.expected()) {
            0 => Arrival::Next,
            1..=REACH => Arrival::Early,
            _ if self.received.since(psn) <= REACH => Arrival::Duplicate,
            _ => Arrival::Stale,
        }
    }

    /// Accepts the expected packet, when there is no gap.
    #[inline(always)]
    pub(crate) fn advance_in_order(&mut self) {
        self.received = self.expected();
    }

    /// Accepts the expected packet.
    #[inline]
    pub(crate) fn advance(&mut self) {
        self.advance_in_order();
        self.missing = self.missing.saturating_sub(1);
        self.reported = false;
    }

    /// The peer has sent `psn`, which has not been accepted. Returns whether to send a NACK.
    pub(crate) fn note_sent(&mut self, psn: Psn) -> bool {
        let missing = psn.since(self.received);
        let further = missing > self.missing;
        self.missing = self.missing.max(missing);
        let repeat = further && psn.0.is_multiple_of(NACK_INTERVAL);
        !std::mem::replace(&mut self.reported, true) || repeat
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_fall_around_the_expected_one_across_the_wrap() {
        let window = ReceiveWindow::after(Psn(u16::MAX));
        let at = |offset: i16| window.classify(Psn(offset.cast_unsigned()));
        assert_eq!(at(0), Arrival::Next);
        assert_eq!([1, 2048].map(at), [Arrival::Early; 2]);
        assert_eq!([-1, -2049].map(at), [Arrival::Duplicate; 2]);
        assert_eq!([2049, -2050].map(at), [Arrival::Stale; 2]);
    }

    #[test]
    fn a_gap_is_reported_at_once_and_then_at_intervals_until_it_closes() {
        let mut window = ReceiveWindow::after(Psn(0));
        let reports = Vec::from_iter((3..=70).filter(|&psn| window.note_sent(Psn(psn))));
        assert_eq!(reports, [3, 32, 64]);
        assert!(!window.note_sent(Psn(64)));
        window.advance();
        assert!(window.note_sent(Psn(5)));
        for _ in 2..=70 {
            assert!(window.has_gap());
            window.advance();
        }
        assert!(!window.has_gap() && window.expected() == Psn(71));
        assert!(window.note_sent(Psn(96)) && !window.note_sent(Psn(96)));
    }
}
