#![no_main]
#![allow(dead_code, reason = "the rig serves other tests too")]

#[path = "../../crates/mlx5-emu/tests/nic/corruption.rs"]
mod corruption;
#[path = "../../crates/mlx5-emu/tests/nic/rig.rs"]
mod rig;
#[path = "../../crates/mlx5-emu/tests/nic/wqe.rs"]
mod wqe;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    corruption::post_corrupted(input);
});
