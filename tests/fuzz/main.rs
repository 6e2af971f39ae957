//! The fuzz targets of the library, on seeded input.

use std::panic::catch_unwind;

use fastrand::Rng;
use uct::Transport;
use uct_tests::fuzz;

/// Fails unless at least one input in ten gets past the first check.
fn run(seeds: u64, input: fn(&mut Rng) -> Vec<u8>, target: fn(&[u8]) -> bool) {
    let reaches = |&seed: &u64| {
        let input = input(&mut Rng::with_seed(seed));
        catch_unwind(|| target(&input)).unwrap_or_else(|_| panic!("seed {seed}: {input:02x?}"))
    };
    let reached = (0..seeds).filter(reaches).count() as u64;
    assert!(
        10 * reached >= seeds,
        "only {reached} of {seeds} got through"
    );
}

fn bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    (0..len).map(|_| rng.u8(..)).collect()
}

fn edits(rng: &mut Rng) -> Vec<u8> {
    let len = rng.usize(5..40);
    bytes(rng, len)
}

#[test]
fn addresses() {
    run(600, |rng| bytes(rng, 5), fuzz::addresses);
    run(300, edits, fuzz::addresses);
}

#[test]
fn keys() {
    let input = |rng: &mut Rng| {
        let len = 4 * rng.usize(..6);
        bytes(rng, len)
    };
    run(1000, input, fuzz::keys);
}

#[test]
fn settings() {
    const WORDS: &str = "0|1|2|7|16|255|65536|4294967296|18446744073709551615|1e300|.5|-|k|MB|ns|s|m\
                         |auto|inf|nan|y|no|try|rand|0x|,|^|[|*| |\u{e9}";
    let input = |rng: &mut Rng| {
        let words: Vec<_> = WORDS.split('|').collect();
        let mut line = vec![rng.u8(..)];
        for _ in 0..rng.usize(1..3) {
            line.extend(rng.choice(&words).unwrap().bytes());
        }
        line
    };
    run(3000, input, fuzz::settings);
}

#[test]
fn rc_packets() {
    run(200, edits, |input| fuzz::packets(Transport::Rc, input));
}

#[test]
fn dc_packets() {
    run(200, edits, |input| fuzz::packets(Transport::Dc, input));
}

#[test]
fn ud_packets() {
    run(200, edits, |input| fuzz::packets(Transport::Ud, input));
}

#[test]
fn tag_packets() {
    run(200, edits, fuzz::tag_packets);
}

#[test]
fn lanes_addresses() {
    run(200, |rng| bytes(rng, 5), fuzz::lanes_addresses);
}

#[test]
fn lanes_packets() {
    run(200, edits, fuzz::lanes_packets);
}
