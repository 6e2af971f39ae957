//! The transports of [`uct`] as a component of UCX 1.22: `rc_rs`, `dc_rs` and `ud_rs`.
//!
//! UCX loads this library as `libuct_rs.so.0` from `UCX_PLUGIN_PATH`. It uses the public API of
//! `uct` and the base classes of libuct, and none of UCX's InfiniBand code.
//!
//! | Layer | Files |
//! |---|---|
//! | The calls of `uct.h` | `component`, `domain`, `interface`, `endpoint`, `post`, `flush`, `pending` |
//! | The library's events, as UCT's callbacks | `callbacks` |
//! | The state behind the handles | `handles`, `lock`, `sender`, `operations`, `flush_state`, `pending_queue`, `wakeup` |
//! | UCX's layouts, symbols and conventions | `abi`, `ucx`, `status`, `errors`, `address`, `iov`, `attributes` |
//!
//! # Safety
//!
//! Every `extern "C"` function here implements the call of `uct.h` that it is named for, and relies
//! on that call's contract. A handle that UCX passes in is one that this library gave out.

mod abi;
mod address;
mod attributes;
mod callbacks;
mod component;
mod domain;
mod endpoint;
mod errors;
mod flush;
mod flush_state;
mod handles;
mod interface;
mod iov;
mod lock;
mod operations;
mod pending;
mod pending_queue;
mod post;
mod sender;
mod status;
mod ucx;
mod wakeup;

use std::io::Write;

use crate::errors::guard;
use crate::status::Status;

/// UCX calls this once, after loading the library, and unloads it on failure.
#[unsafe(no_mangle)]
extern "C" fn ucs_module_global_init() -> Status {
    guard(Status::IO_ERROR, || match ucx::attach() {
        Ok(()) => {
            component::register();
            Status::OK
        }
        Err(reason) => {
            // The log of a UCX that we do not know is not safe to call.
            let _ = writeln!(std::io::stderr(), "libuct_rs.so.0 is not in use: {reason}");
            Status::UNSUPPORTED
        }
    })
}
