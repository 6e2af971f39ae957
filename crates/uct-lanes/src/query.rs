//! Asking a worker about itself and its endpoints.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use uct::{Iface, Sender, Snapshot, Transport};

use crate::endpoint::State;
use crate::plan::{Atomics, COPY_BANDWIDTH, Plan, RENDEZVOUS_TRIPS, ZCOPY_OVERHEAD};
use crate::{EndpointId, Error, ErrorMode, Thresholds, Worker};

/// How a message travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// Inside a work request.
    Short,
    /// Copied into the lane's buffers.
    Bcopy,
    /// From its own buffer, if that is registered, into the peer's receive buffers.
    Zcopy,
    /// Announced, and moved over all rails once its receive is posted.
    Rendezvous,
}

impl Thresholds {
    /// How a message of `len` bytes travels.
    pub fn protocol(&self, len: usize) -> Protocol {
        match len {
            _ if len >= self.rendezvous => Protocol::Rendezvous,
            _ if len >= self.zcopy => Protocol::Zcopy,
            _ if len > self.short => Protocol::Bcopy,
            _ => Protocol::Short,
        }
    }
}

/// One lane of an endpoint.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LaneInfo {
    /// Its transport.
    pub transport: Transport,
    /// The device at this end.
    pub device: String,
    /// Which of the peer's devices is at the other, counting from 0.
    pub remote_device: usize,
    /// Nominal bytes a second.
    pub bandwidth: f64,
    /// Its part of a large transfer, from 0 to 1.
    pub share: f64,
    /// What it carries: any of `am`, `tag`, `tag_offload`, `rma`, `atomics`, `keepalive`, `am_bulk`
    /// and `rma_bulk`.
    pub roles: Vec<&'static str>,
}

/// What there is to know about an endpoint. It prints as a table of lanes and thresholds.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EndpointInfo {
    /// The name that it was given, or else its peer's.
    pub name: String,
    /// Its [`user_data`](crate::Options::user_data).
    pub user_data: u64,
    /// Whether wire-up is over, and the endpoint is not. Until then its lanes may change.
    pub connected: bool,
    /// The mode in effect.
    pub error_mode: ErrorMode,
    /// Its lanes: none until a socket's server has chosen them.
    pub lanes: Vec<LaneInfo>,
    /// The device whose UD interface carries wire-up and resets.
    pub wireup_device: Option<String>,
    /// Whether the peer's CPU carries out puts and gets.
    pub cpu_rma: bool,
    /// Whether it carries out atomics.
    pub cpu_atomics: bool,
    /// Where the protocols change.
    pub thresholds: Thresholds,
    /// This end of the socket that it was connected by.
    pub local_addr: Option<SocketAddr>,
    /// The peer's end.
    pub remote_addr: Option<SocketAddr>,
}

/// What a worker holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Endpoints, counting those whose end has not been reported.
    pub endpoints: usize,
    /// Different sets of lanes and thresholds among them.
    pub configurations: usize,
    /// Operations under way.
    pub requests: usize,
    /// Receives that no message has matched.
    pub posted_receives: usize,
    /// Those of them that an adapter holds.
    pub offloaded_receives: usize,
    /// Messages that an adapter has matched so far.
    pub offloaded_matches: u64,
    /// What waiting messages take of [`max_unexpected`](crate::Config::max_unexpected).
    pub unexpected_bytes: usize,
    /// What copies take of [`max_copied`](crate::Config::max_copied).
    pub copied_bytes: usize,
    /// Sockets in mid-conversation.
    pub sockets: usize,
}

fn roles(plan: &Plan, lane: usize) -> Vec<&'static str> {
    let (first, bulk) = (lane == 0, plan.lanes[lane].share > 0.0);
    let atomics = plan.atomics == Atomics::Lane(lane) || first && plan.atomics == Atomics::Cpu;
    let all = [
        ("am", first),
        ("tag", first),
        ("tag_offload", first && plan.max_tag != 0),
        ("rma", first),
        ("atomics", atomics),
        ("keepalive", first),
        ("am_bulk", bulk),
        ("rma_bulk", bulk && plan.rma),
    ];
    all.into_iter()
        .filter_map(|(role, has)| has.then_some(role))
        .collect()
}

impl Worker {
    /// Describes an endpoint.
    pub fn query(&self, id: EndpointId) -> Result<EndpointInfo, Error> {
        let ep = self.core.endpoints.get(id)?;
        let (plan, about) = (&ep.link.plan, &ep.about);
        let device = |iface: usize| self.ifaces[iface].capabilities().device.clone();
        let lanes = plan.lanes.iter().enumerate().map(|(n, lane)| LaneInfo {
            transport: lane.transport,
            device: device(lane.iface),
            remote_device: lane.remote_device.into(),
            bandwidth: lane.bandwidth as f64,
            share: lane.share,
            roles: roles(plan, n),
        });
        Ok(EndpointInfo {
            name: ep.name().into(),
            user_data: about.user_data,
            connected: ep.state == State::Open,
            error_mode: if about.keepalive {
                ErrorMode::Peer
            } else {
                ErrorMode::None
            },
            lanes: lanes.collect(),
            wireup_device: about
                .peer
                .letterbox
                .as_ref()
                .map(|(iface, _)| device(*iface)),
            cpu_rma: !plan.rma,
            cpu_atomics: plan.atomics == Atomics::Cpu,
            thresholds: plan.thresholds,
            local_addr: about.socket_addresses.map(|(local, _)| local),
            remote_addr: about.socket_addresses.map(|(_, remote)| remote),
        })
    }

    /// Changes an endpoint's [`user_data`](crate::Options::user_data).
    pub fn set_user_data(&mut self, id: EndpointId, user_data: u64) -> Result<(), Error> {
        self.core.endpoints.get_mut(id)?.about.user_data = user_data;
        Ok(())
    }

    /// The cost model's time from sending `len` bytes to their being received, if the endpoint has
    /// lanes yet. It comes from nominal link rates and constants, and is not a measurement.
    pub fn estimate(&self, id: EndpointId, len: usize) -> Result<Option<Duration>, Error> {
        let plan = &self.core.endpoints.get(id)?.link.plan;
        if plan.lanes.is_empty() {
            return Ok(None);
        }
        let bytes = len as f64;
        let more = match plan.thresholds.protocol(len) {
            Protocol::Short | Protocol::Bcopy => {
                bytes * (plan.eager_per_byte() + 1.0 / COPY_BANDWIDTH)
            }
            Protocol::Zcopy => ZCOPY_OVERHEAD + bytes * plan.eager_per_byte(),
            Protocol::Rendezvous => {
                RENDEZVOUS_TRIPS * plan.latency
                    + 2.0 * ZCOPY_OVERHEAD
                    + bytes * plan.rendezvous_per_byte()
            }
        };
        Ok(Some(
            Duration::try_from_secs_f64(plan.latency + more).unwrap_or(Duration::MAX),
        ))
    }

    /// What the worker holds. It visits every endpoint.
    pub fn usage(&self) -> Usage {
        let core = &self.core;
        let held: usize = core
            .endpoints
            .all
            .iter()
            .map(|(_, ep)| ep.window.held)
            .sum();
        Usage {
            endpoints: core.endpoints.all.len(),
            configurations: core.plans.in_use(),
            requests: core.requests.len(),
            posted_receives: core.posted.len() + core.offload.waiting(),
            offloaded_receives: core.offload.waiting(),
            offloaded_matches: core.offload.matches,
            unexpected_bytes: held + core.orphaned,
            copied_bytes: core.copied,
            sockets: self.sockets.streams(),
        }
    }

    /// Each interface's capabilities, with its counters and queue state.
    pub fn interfaces(&self) -> impl Iterator<Item = (&uct::Capabilities, Snapshot)> {
        self.ifaces
            .iter()
            .map(|iface| (iface.capabilities(), iface.snapshot()))
    }
}

impl fmt::Display for EndpointInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.connected {
            "connected"
        } else {
            "not connected"
        };
        write!(
            f,
            "endpoint to {:?}: {state}, error mode {:?}",
            self.name, self.error_mode
        )?;
        if let (Some(local), Some(remote)) = (self.local_addr, self.remote_addr) {
            write!(f, "\n  socket    {local} -> {remote}")?;
        }
        if let Some(device) = &self.wireup_device {
            write!(f, "\n  wire-up   {} {device}", Transport::Ud)?;
        }
        for (n, lane) in self.lanes.iter().enumerate() {
            let LaneInfo {
                transport,
                device,
                remote_device,
                ..
            } = lane;
            let (rate, percent, roles) = (
                lane.bandwidth / 1e9,
                lane.share * 100.0,
                lane.roles.join(" "),
            );
            write!(
                f,
                "\n  lane {n}    {transport} {device} -> device {remote_device}, "
            )?;
            write!(f, "{rate:.1} GB/s, {percent:.0}% of bulk: {roles}")?;
        }
        if self.lanes.is_empty() {
            return Ok(());
        }
        let Thresholds {
            short,
            zcopy,
            rendezvous,
            ..
        } = self.thresholds;
        let mut starts = vec![0, short + 1, zcopy, rendezvous];
        starts.sort_unstable();
        starts.dedup_by_key(|&mut start| self.thresholds.protocol(start));
        let ranges = starts
            .iter()
            .map(|&start| format!("{:?} from {start}", self.thresholds.protocol(start)));
        write!(
            f,
            "\n  messages  {}",
            ranges.collect::<Vec<_>>().join(", ").to_lowercase()
        )?;
        match self.cpu_rma {
            true => write!(f, "\n  put, get  by the peer's CPU"),
            false => write!(f, "\n  put, get  by the adapter, zcopy from {zcopy}"),
        }
    }
}
