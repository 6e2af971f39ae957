#![no_main]
#![allow(
    dead_code,
    unused_imports,
    unfulfilled_lint_expectations,
    reason = "the rig serves other tests too"
)]

// What the rig expects to find above it.
use mlx5_emu::firmware::{COMPLETION_EQ, Object, UserContext, general, modify, query};
use mlx5_emu::*;

#[path = "../../crates/mlx5-emu/src/firmware/tests.rs"]
mod rig;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    rig::run_corrupted(input);
});
