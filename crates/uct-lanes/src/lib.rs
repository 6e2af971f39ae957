//! Endpoints that choose their own transports, and carry messages of any size.
//!
//! A [`Worker`] owns interfaces on one or more devices. Connect it to a peer by [`Address`] or by
//! socket, post operations on the [`EndpointId`], and take [`Event`]s from [`Worker::poll`] or
//! [`Worker::wait`].
//!
//! ```
//! use uct_lanes::{Buffer, Config, Event, Options, Worker};
//!
//! let mut worker = Worker::open(&[uct::Device::open("emu")?], &Config::default())?;
//! let myself = worker.connect(&worker.address(), &Options::default())?;
//! worker.send_tag(myself, 7, b"hello")?;
//! worker.recv_tag(7, u64::MAX, Buffer::zeroed(64), 0)?;
//! let Some(Event::Done(done)) = worker.wait(None)? else { panic!() };
//! assert_eq!(&done.into_buffer()?[..], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![deny(unsafe_code)]

mod address;
mod config;
mod ending;
mod endpoint;
mod error;
mod event;
mod futures;
mod inbound;
mod link;
mod mail;
mod matching;
#[allow(unsafe_code)]
mod memory;
mod messages;
#[allow(unsafe_code)]
mod offload;
mod one_sided;
mod outbound;
mod plan;
mod query;
mod request;
mod ring;
mod selection;
mod sleep;
mod socket;
#[allow(unsafe_code)]
mod transfer;
mod wire;
mod wireup;
mod worker;

pub use address::Address;
pub use config::{Config, ErrorMode, Options};
pub use ending::{Close, ErrorHandler};
pub use endpoint::EndpointId;
pub use error::{Cause, Error, Failure, Refused};
pub use event::{Completion, Event, Message};
pub use futures::{AsyncWorker, Driver};
pub use memory::{Buffer, DeviceMemory, Region, RegionKey};
pub use messages::Probed;
pub use plan::Thresholds;
pub use query::{EndpointInfo, LaneInfo, Protocol, Usage};
pub use sleep::Signal;
pub use socket::ConnectionRequest;
pub use uct::{Armed, Atomic};
pub use worker::Worker;
