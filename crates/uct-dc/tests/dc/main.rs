//! What DC adds to the conformance suite, on the emulator's virtual clock.

mod cluster;
mod flow_control;
mod pools;
mod recovery;
mod scale;
