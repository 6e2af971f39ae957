use std::collections::{BTreeSet, VecDeque};

use proptest::prelude::*;

use super::*;
use crate::protocol::receive::{Arrival, ReceiveWindow};

/// PSNs are written as offsets from here, so that every script crosses the wrap.
const BASE: Psn = Psn(u16::MAX - 4);

/// A window of `size` that has sent the packets `1..=sent`.
fn window(size: u16, sent: u16) -> SendWindow {
    let mut window = SendWindow::starting_at(BASE.plus(1), MAX_WINDOW);
    (window.size, window.next) = (size, BASE.plus(sent + 1));
    window
}

fn ack(window: &mut SendWindow, offset: u16) -> u16 {
    window.on_ack(BASE.plus(offset), false, MAX_WINDOW)
}

fn nack(window: &mut SendWindow, offset: u16) -> u16 {
    window.on_ack(BASE.plus(offset), true, MAX_WINDOW)
}

/// Sends what is due, of which only the last packet may ask.
fn resends(window: &mut SendWindow) -> Vec<u16> {
    let mut sent = Vec::new();
    while let Some((psn, asks)) = window.due() {
        window.note_resent();
        assert_eq!(asks, window.due().is_none());
        sent.push(psn.since(BASE));
        assert!(sent.len() <= MAX_WINDOW.into());
    }
    sent
}

#[test]
fn a_window_starts_small_and_asks_at_each_quarter() {
    assert_eq!(SendWindow::new(3).room(), 3);
    let mut window = SendWindow::new(MAX_WINDOW);
    assert_eq!((window.room(), window.until_ask()), (16, 3));
    assert!(!window.has_unasked() && !window.awaits_answer());
    assert_eq!([window.take(), window.take()], [Psn(1), Psn(2)]);
    assert_eq!((window.room(), window.until_ask()), (14, 1));
    assert!(window.has_unasked() && !window.awaits_answer());
    window.note_asked();
    assert!(!window.has_unasked() && window.awaits_answer());
    assert_eq!(window.until_ask(), 3);
    window.on_ack(Psn(1), false, MAX_WINDOW);
    assert!(window.awaits_answer());
    window.take();
    window.on_ack(Psn(3), false, MAX_WINDOW);
    assert!(!window.has_unasked() && !window.awaits_answer());
}

#[test]
fn only_an_acknowledgement_of_packets_in_flight_counts() {
    let mut window = window(16, 10);
    assert!(window.is_plausible(BASE.plus(10)) && !window.is_plausible(BASE.plus(11)));
    assert_eq!([11, 6, 6, 5].map(|n| ack(&mut window, n)), [0, 6, 0, 0]);
    assert!(window.is_plausible(BASE));
    nack(&mut window, 5);
    nack(&mut window, 11);
    assert_eq!((window.in_flight(), window.due()), (4, None));
    assert_eq!((nack(&mut window, 10), window.is_repairing()), (4, false));
}

#[test]
fn it_doubles_each_round_trip_until_a_loss_and_then_grows_by_an_eighth() {
    let mut window = window(80, 80);
    ack(&mut window, 16);
    assert_eq!(window.size, 96);
    nack(&mut window, 16);
    assert_eq!(window.size, 96 - 7);
    ack(&mut window, 16 + 41);
    assert_eq!(window.size, 89 + 6);
    window.on_ack(BASE.plus(80), false, 96);
    assert_eq!(window.size, 96);
}

#[test]
fn it_never_shrinks_to_nothing() {
    for size in [1, 2, 3] {
        let mut window = window(size, 1);
        nack(&mut window, 0);
        assert_eq!(window.size, size.min(2));
    }
}

#[test]
fn a_peer_that_holds_early_packets_gets_each_hole_once() {
    let mut window = window(64, 40);
    nack(&mut window, 2);
    assert!(window.awaits_answer());
    assert_eq!(resends(&mut window), [3]);
    nack(&mut window, 2);
    assert_eq!(resends(&mut window), []);
    nack(&mut window, 9);
    assert_eq!(resends(&mut window), [10]);
    assert!(window.room() > 0);
    ack(&mut window, 30);
    assert!(!window.is_repairing());
}

#[test]
fn a_peer_that_holds_nothing_gets_runs_that_double_and_no_new_packets() {
    let mut window = window(64, 20);
    nack(&mut window, 0);
    assert_eq!((resends(&mut window), window.size), (vec![1], 59));
    ack(&mut window, 1);
    assert_eq!((resends(&mut window), window.size), (vec![2, 3], 60));
    ack(&mut window, 3);
    assert_eq!((resends(&mut window), window.size), (vec![4, 5, 6, 7], 31));
    assert_eq!(window.room(), 0);
    ack(&mut window, 7);
    assert_eq!((resends(&mut window).len(), window.size), (8, 31));
    ack(&mut window, 15);
    assert_eq!(resends(&mut window), [16, 17, 18, 19, 20]);
    ack(&mut window, 20);
    assert_eq!(window.room(), 31);
}

#[test]
fn a_run_is_no_longer_than_the_window() {
    let mut window = window(10, 100);
    nack(&mut window, 0);
    let mut lengths = Vec::new();
    while let Some(&last) = resends(&mut window).last().filter(|_| lengths.len() < 5) {
        lengths.push(ack(&mut window, last));
    }
    assert_eq!(lengths, [1, 2, 4, 6, 6]);
}

#[test]
fn packets_sent_after_the_resend_are_not_taken_for_lost_without_a_nack() {
    for nacked in [false, true] {
        let mut window = window(64, 1);
        nack(&mut window, 0);
        resends(&mut window);
        window.take();
        window.on_ack(BASE.plus(1), nacked, MAX_WINDOW);
        assert_eq!(resends(&mut window), &[2][..nacked.into()]);
    }
}

#[test]
fn a_run_skips_what_has_arrived_and_restarts_shorter_after_a_loss_inside_it() {
    let mut window = window(64, 40);
    window.schedule(8);
    window.note_resent();
    ack(&mut window, 3);
    assert_eq!(resends(&mut window), [4, 5, 6, 7, 8]);
    ack(&mut window, 4);
    assert_eq!(resends(&mut window), []);
    nack(&mut window, 5);
    assert_eq!(resends(&mut window), [6, 7, 8, 9]);
    window.resend_oldest();
    assert_eq!(resends(&mut window), [6]);
}

#[test]
fn an_abandoned_window_shows_no_gap_and_resends_nothing() {
    let mut window = window(16, 10);
    nack(&mut window, 4);
    window.abandon();
    window.resend_oldest();
    assert_eq!((window.next(), window.due()), (BASE.plus(5), None));
}

proptest! {
    /// The two windows, joined by a line that loses packets each way as `losses` say.
    #[test]
    fn every_packet_arrives(
        start: u16,
        holds: bool,
        max in 1..40u16,
        losses in prop::collection::vec(prop::bool::weighted(0.25), 0..600),
    ) {
        const COUNT: u16 = 300;
        let start = Psn(start);
        let mut sender = SendWindow::starting_at(start.plus(1), max);
        let (mut receiver, mut held) = (ReceiveWindow::after(start), BTreeSet::new());
        let mut losses = losses.into_iter();
        let mut timeouts_allowed = 1 + losses.clone().filter(|&lost| lost).count();
        // Each is a PSN, whether the packet has a body, and whether it asks.
        let mut line = VecDeque::new();
        while sender.acked() != start.plus(COUNT) {
            while let Some((psn, asks)) = sender.due() {
                prop_assert!(psn.is_after(sender.acked()) && sender.next().is_after(psn));
                line.push_back((psn, true, asks));
                sender.note_resent();
            }
            while sender.room() != 0 && sender.next() != start.plus(COUNT + 1) {
                let asks = sender.until_ask() == 0;
                line.push_back((sender.take(), true, asks));
                if asks {
                    sender.note_asked();
                }
            }
            prop_assert!(sender.in_flight() <= max);
            let Some((psn, has_body, mut answer)) = line.pop_front() else {
                if sender.awaits_answer() {
                    prop_assert!(timeouts_allowed > 0, "a timeout with no loss");
                    timeouts_allowed -= 1;
                }
                if sender.is_repairing() {
                    sender.resend_oldest();
                } else {
                    line.push_back((sender.next(), false, true));
                    sender.note_asked();
                }
                continue;
            };
            if losses.next() == Some(true) {
                continue;
            }
            match (receiver.classify(psn), has_body) {
                (Arrival::Early, false) => answer |= receiver.note_sent(psn.previous()),
                (Arrival::Early, true) => {
                    answer |= receiver.note_sent(psn);
                    held.extend(holds.then_some(psn.0));
                }
                (Arrival::Next, true) => {
                    receiver.advance();
                    while held.remove(&receiver.expected().0) {
                        receiver.advance();
                        answer = true;
                    }
                }
                (arrival, _) => prop_assert_ne!(arrival, Arrival::Stale),
            }
            if answer && losses.next() != Some(true) {
                sender.on_ack(receiver.received(), receiver.has_gap(), max);
            }
        }
        prop_assert_eq!(receiver.received(), start.plus(COUNT));
    }
}
