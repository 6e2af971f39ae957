//! The end of a whole interface: by a fatal device, a CQ or SRQ error, a lost address, a shutdown
//! or a drop.
//!
//! None of those shows that the adapter has stopped using the posted buffers. After a CQ error, for
//! one, a DCT goes on writing to tagged receives. So the end has two steps. Every endpoint fails at
//! once. Operations and receives end only when all QPs and DCTs are proven to have stopped, and if
//! the adapter refuses that, a timer tries again.

#![forbid(unsafe_code)]

use std::time::Duration;

use uct_api::Cause;
use uct_engine::Deadlines;
use uct_support::log;

use crate::iface_ops::IfaceOps;

/// How long to wait before asking the adapter again to stop a queue.
pub const STOP_RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn poll_device_events(ops: &mut impl IfaceOps) {
    let events = ops.iface().queues().take_events();
    if let Some(failure) = events.failure.filter(|_| ops.iface().failure().is_none()) {
        abort(ops, failure.cause(), &failure.to_string());
    }
    if let Err(change) = ops.on_device_events(&events) {
        abort(ops, Cause::AddressChanged, &change.to_string());
    }
}

/// Returns whether the queues have stopped. The first cause stands.
#[cold]
pub(crate) fn abort(ops: &mut impl IfaceOps, cause: Cause, detail: &str) -> bool {
    if ops.iface_mut().set_failure(cause) {
        ops.fail_all(cause, detail);
    }
    try_to_stop(ops)
}

pub(crate) fn run_timer(ops: &mut impl IfaceOps, deadlines: &mut Deadlines) {
    if !try_to_stop(ops) {
        deadlines.is_due(deadlines.after(STOP_RETRY_INTERVAL));
    }
}

/// Returns false if the interface has failed, and its queues may still be running.
fn try_to_stop(ops: &mut impl IfaceOps) -> bool {
    let Some(cause) = ops
        .iface()
        .failure()
        .filter(|_| ops.iface().is_stop_pending())
    else {
        return true;
    };
    match ops.iface().queues().halt_all() {
        Ok(stopped) => {
            ops.abandon_all(stopped, cause);
            ops.iface_mut().on_stopped(stopped);
            true
        }
        Err(error) => {
            log::error!(%error, "cannot stop the queues of a failed interface; keeping their buffers");
            ops.iface_mut().base_mut().start_timer();
            false
        }
    }
}
