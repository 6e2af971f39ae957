//! And, or, xor, swap, and the 32-bit atomics.

use mlx5_abi::Opcode;
use uct::{Atomic, Error, Features, Iface};
use uct_tests::{A, B, Form, Link, Net};

uct_tests::cases! {
    each_changes_its_word_alone_wherever_its_reply_arrives: MASKED,
    so_do_they_all_on_an_adapter_with_big_endian_replies: MASKED | STEPPED,
    a_target_must_be_aligned_to_its_own_size: MASKED,
    replies_of_both_sizes_in_flight_do_not_mix: MASKED,
    where_they_are_missing_the_call_says_why: MASKED | STEPPED,
}

const GUARD: u8 = 0x5a;

/// Each atomic with `operand`, and what it makes of `old`.
fn outcomes(old: u64, operand: u64) -> [(Atomic, u64); 14] {
    use Atomic::*;
    let (half, compare) = (operand as u32, old as u32);
    [
        (Add32(half), old.wrapping_add(operand)),
        (Add64(operand), old.wrapping_add(operand)),
        (And32(half), old & operand),
        (And64(operand), old & operand),
        (Or32(half), old | operand),
        (Or64(operand), old | operand),
        (Xor32(half), old ^ operand),
        (Xor64(operand), old ^ operand),
        (Swap32(half), operand),
        (Swap64(operand), operand),
        (
            CompareSwap32 {
                compare,
                swap: half,
            },
            operand,
        ),
        (
            CompareSwap32 {
                compare: compare ^ 1 << 31,
                swap: half,
            },
            old,
        ),
        (
            CompareSwap64 {
                compare: old,
                swap: operand,
            },
            operand,
        ),
        (
            CompareSwap64 {
                compare: old ^ 1 << 63,
                swap: operand,
            },
            old,
        ),
    ]
}

fn check_all(net: &mut Net<impl Iface>, link: Link, peer: usize) {
    let window = net.window(peer, 24);
    let pairs = [
        (0x0102_0304_0506_0708, 0xf1e2_d3c4_b5a6_9788),
        (u64::MAX, 1),
        (0, u64::MAX),
    ];
    for (old, operand) in pairs {
        for (atomic, new) in outcomes(old, operand) {
            let size = atomic.size();
            let image = |word: u64| {
                let mut bytes = [GUARD; 24];
                bytes[size..][..size].copy_from_slice(&word.to_le_bytes()[..size]);
                bytes
            };
            for form in [Form::Add, Form::FetchAdd] {
                window.write(0, &image(old)).unwrap();
                let op = form.of(size).applying(atomic);
                let token = net.post(link, op.at(window.remote().offset(size)));
                net.flush(link);
                if form.completes() {
                    let expected = old & u64::MAX >> (64 - 8 * size);
                    assert_eq!(
                        net.wait(link.node, token).value,
                        Some(expected),
                        "{atomic:x?}"
                    );
                }
                net.expect_bytes(&window, 0, &image(new));
            }
        }
    }
}

fn each_changes_its_word_alone_wherever_its_reply_arrives(net: &mut Net<impl Iface>) {
    for inline_reply in [0, 32, 64] {
        net.settings.queues.inline_reply = inline_reply;
        let (a, b) = (net.add(), net.add());
        let (link, _) = net.connect(a, b);
        check_all(net, link, b);
    }
}

fn so_do_they_all_on_an_adapter_with_big_endian_replies(net: &mut Net<impl Iface>) {
    for inline_reply in [0, 64] {
        net.settings.queues.inline_reply = inline_reply;
        let a = net.add_with(|nic| nic.big_endian_atomic_replies = true);
        let b = net.add();
        let (link, _) = net.connect(a, b);
        check_all(net, link, b);
        let masked = [Opcode::ATOMIC_MASKED_FA, Opcode::ATOMIC_MASKED_CS];
        assert_eq!(masked.map(|opcode| net.bed.stats(a).wqes(opcode)), [18, 48]);
    }
}

fn a_target_must_be_aligned_to_its_own_size(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let window = net.window(B, 16);
    for (atomic, _) in outcomes(0, 1) {
        let size = atomic.size();
        let target = window.remote().offset(size / 2);
        let refusal = net.try_post(link, Form::Add.of(size).applying(atomic).at(target));
        let addr = target.addr();
        assert_eq!(refusal, Err(Error::Misaligned { addr, size }));
    }
    net.expect_working(link, B);
}

/// More than a send queue holds, so that WQEs of two blocks wrap it at each point.
fn replies_of_both_sizes_in_flight_do_not_mix(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let window = net.window(B, 16);
    let fetch = |atomic, offset| {
        Form::FetchAdd
            .of(8)
            .applying(atomic)
            .at(window.remote().offset(offset))
    };
    let big = |n: u64| n << 40 | n;
    let tokens: Vec<_> = (1..=400)
        .map(|n| {
            [fetch(Atomic::Add32(1), 4), fetch(Atomic::Swap64(big(n)), 8)]
                .map(|op| net.post(link, op))
        })
        .collect();
    for (n, tokens) in (0..).zip(tokens) {
        assert_eq!(
            tokens.map(|token| net.wait(A, token).value),
            [Some(n), Some(big(n))]
        );
    }
}

fn where_they_are_missing_the_call_says_why(net: &mut Net<impl Iface>) {
    let nodes = [
        net.add_with(|nic| nic.masked_atomics = false),
        net.add_with(|nic| nic.devx = false),
    ];
    let peer = net.add();
    let window = net.window(peer, 8);
    for node in nodes {
        let (link, _) = net.connect(node, peer);
        let features = net[node].iface.capabilities().features;
        assert!(!features.contains(Features::MASKED_ATOMICS));
        for (atomic, _) in outcomes(0, 1) {
            match net.try_post(link, Form::Add.of(8).applying(atomic).at(window.remote())) {
                Ok(_) => assert!(features.contains(atomic.feature()), "{atomic:?}"),
                Err(error) => {
                    assert_eq!(atomic.feature(), Features::MASKED_ATOMICS);
                    assert!(error.to_string().contains("DEVX"), "{error}");
                }
            }
        }
        net.flush(link);
    }
}
