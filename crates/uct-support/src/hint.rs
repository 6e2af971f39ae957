//! Steering the compiler on the data path. None of this emits an instruction.

use std::sync::atomic::{Ordering, compiler_fence};

#[cold]
#[inline(always)]
fn rare() {}

/// `condition`, which is nearly always true.
#[inline(always)]
pub fn likely(condition: bool) -> bool {
    if condition {
        true
    } else {
        rare();
        false
    }
}

/// [`likely`], for one of a row of tests on counters. Each stays a comparison with memory and a
/// branch, where the compiler would load all the counters and merge the results in registers.
#[inline(always)]
pub fn passes(condition: bool) -> bool {
    let passed = likely(condition);
    if passed {
        compiler_fence(Ordering::SeqCst);
    }
    passed
}
