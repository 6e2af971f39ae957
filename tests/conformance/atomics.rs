//! 64-bit atomics.

use std::sync::atomic::Ordering::SeqCst;

use uct::{Error, Iface};
use uct_tests::{A, B, Form, Link, Net};

uct_tests::cases! {
    changes_one_word_at_the_extremes_of_its_range[Form::ATOMICS],
    a_misaligned_target_is_refused[Form::ATOMICS],
    a_compare_swap_that_does_not_match_changes_nothing: ATOMICS,
    adds_from_many_peers_each_count_once: ATOMICS,
    one_of_many_compare_swaps_wins: ATOMICS,
    replies_in_flight_do_not_mix: ATOMICS,
}

fn changes_one_word_at_the_extremes_of_its_range(net: &mut Net<impl Iface>, form: Form) {
    let (link, _) = net.pair();
    let window = net.window(B, 24);
    let values = [0, 1, u64::from(u32::MAX), 0x0102_0304_0506_0708, u64::MAX];
    for (old, operand) in values.into_iter().flat_map(|old| values.map(|n| (old, n))) {
        window.words()[1].store(old, SeqCst);
        let op = form.of(8).numbered(operand).comparing(old);
        let token = net.post(link, op.at(window.remote().offset(8)));
        net.flush(link);
        if form.completes() {
            assert_eq!(net.wait(A, token).value, Some(old));
        }
        let new = match form {
            Form::CompareSwap => operand,
            _ => old.wrapping_add(operand),
        };
        let expected = [0, new, 0].map(u64::to_ne_bytes);
        net.expect_bytes(&window, 0, expected.as_flattened());
    }
}

fn a_misaligned_target_is_refused(net: &mut Net<impl Iface>, form: Form) {
    let (link, _) = net.pair();
    let window = net.window(B, 16);
    for target in (1..8).map(|offset| window.remote().offset(offset)) {
        let (addr, size) = (target.addr(), 8);
        let refusal = net.try_post(link, form.of(8).numbered(1).at(target));
        assert_eq!(refusal, Err(Error::Misaligned { addr, size }));
    }
    net.expect_working(link, B);
    net.expect_bytes(&window, 0, &[0; 16]);
}

fn a_compare_swap_that_does_not_match_changes_nothing(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let window = net.window(B, 8);
    window.words()[0].store(5, SeqCst);
    for compare in [0, 4, 5 | 1 << 32, 5u64.swap_bytes()] {
        let op = Form::CompareSwap.of(8).numbered(9).comparing(compare);
        assert_eq!(net.call(link, op.at(window.remote())).value, Some(5));
    }
    assert_eq!(window.words()[0].load(SeqCst), 5);
}

fn four_peers(net: &mut Net<impl Iface>) -> [Link; 4] {
    net.add();
    [(); 4].map(|()| {
        let peer = net.add();
        net.connect(peer, A).0
    })
}

fn sorted_values(net: &mut Net<impl Iface>, links: [Link; 4]) -> Vec<u64> {
    let mut values = Vec::new();
    for link in links {
        net.flush(link);
        values.extend(net[link.node].log.done.iter().filter_map(|done| done.value));
    }
    values.sort_unstable();
    values
}

fn adds_from_many_peers_each_count_once(net: &mut Net<impl Iface>) {
    let links = four_peers(net);
    let window = net.window(A, 8);
    for link in links.into_iter().cycle().take(400) {
        net.post(link, Form::FetchAdd.of(8).numbered(1).at(window.remote()));
    }
    assert_eq!(sorted_values(net, links), (0..400).collect::<Vec<_>>());
    net.expect_bytes(&window, 0, &400u64.to_ne_bytes());
}

fn one_of_many_compare_swaps_wins(net: &mut Net<impl Iface>) {
    let links = four_peers(net);
    let window = net.window(A, 8);
    for link in links {
        let op = Form::CompareSwap.of(8).numbered(link.node as u64);
        net.post(link, op.at(window.remote()));
    }
    let values = sorted_values(net, links);
    let winner = window.words()[0].load(SeqCst);
    assert!(
        winner != 0 && values == [0, winner, winner, winner],
        "{values:?}"
    );
}

fn replies_in_flight_do_not_mix(net: &mut Net<impl Iface>) {
    for inline_reply in [0, 32, 64] {
        net.settings.queues.inline_reply = inline_reply;
        let (a, b) = (net.add(), net.add());
        let (link, _) = net.connect(a, b);
        let window = net.window(b, 8);
        let add = |form: Form| form.of(8).numbered(1).at(window.remote());
        let tokens: Vec<_> = (0..300)
            .map(|_| [Form::FetchAdd, Form::Add].map(|form| net.post(link, add(form)))[0])
            .collect();
        for (count, token) in (0..).zip(tokens) {
            assert_eq!(net.wait(a, token).value, Some(2 * count));
        }
        net.flush(link);
    }
}
