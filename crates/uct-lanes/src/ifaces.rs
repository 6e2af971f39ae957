//! A worker's interfaces, and which of them are in use.
//!
//! A worker opens every transport on every device, and most endpoints need few of those. Only an
//! interface with a lane is polled on each call. An idle UD interface may bring a wire-up message at
//! any time, so those take turns on calls that find nothing else. The timer tick polls all the rest.

use std::ops::{Deref, DerefMut};

use uct::{AnyIface, Device, Sender, SetupError, Transport};

use crate::config::{Config, MAX_DEVICES};
use crate::ep::config::EpConfig;
use crate::wire::address::{AddressEntry, TRANSPORTS};

pub(crate) struct Interfaces {
    all: Vec<AnyIface>,
    /// The lanes on each.
    lanes: Vec<usize>,
    /// The lanes on each device that carry bulk data.
    load: [u32; MAX_DEVICES],
    /// Those with a lane, and the UD interfaces without one.
    in_use: Vec<usize>,
    listening: Vec<usize>,
    next_listening: usize,
}

impl Interfaces {
    /// Also returns how peers find each.
    pub(crate) fn open(
        devices: &[Device],
        config: &Config,
    ) -> Result<(Interfaces, Vec<AddressEntry>), SetupError> {
        let (mut all, mut entries, mut missing) = (Vec::new(), Vec::new(), None);
        let mut settings = config.interfaces.clone();
        settings.rc.queues.multi_packet = false;
        settings.dc.queues.multi_packet = false;
        for (n, device) in devices.iter().enumerate() {
            for transport in TRANSPORTS {
                let carries_data = config.transports.contains(&transport);
                if !carries_data && transport != Transport::Ud {
                    continue;
                }
                match AnyIface::open(device, transport, &settings) {
                    Ok(iface) => {
                        let (capabilities, address) = (iface.capabilities(), iface.address());
                        entries.push(AddressEntry::new(
                            transport,
                            n,
                            carries_data,
                            capabilities,
                            address,
                        ));
                        all.push(iface);
                    }
                    // Not every adapter has DC, and only trying tells.
                    Err(
                        error @ (SetupError::Driver { .. }
                        | SetupError::Unusable { .. }
                        | SetupError::Operation(_)),
                    ) if transport == Transport::Dc => {
                        uct_support::log::debug!(%error, device = device.name(), "DC is left out");
                        missing = Some(error);
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        if let Some(error) = missing.filter(|_| !entries.iter().any(|entry| entry.carries_data)) {
            return Err(error);
        }
        let mut ifaces = Interfaces {
            lanes: vec![0; all.len()],
            all,
            load: [0; _],
            in_use: Vec::new(),
            listening: Vec::new(),
            next_listening: 0,
        };
        ifaces.sort_out();
        Ok((ifaces, entries))
    }

    fn sort_out(&mut self) {
        let is_ud = |&iface: &usize| matches!(self.all[iface], AnyIface::Ud(_));
        let (in_use, idle): (Vec<_>, Vec<_>) =
            (0..self.all.len()).partition(|&iface| self.lanes[iface] != 0);
        self.listening = idle.into_iter().filter(is_ud).collect();
        self.in_use = in_use;
    }

    /// Counts an endpoint's lanes in, or with a `change` of -1, out.
    pub(crate) fn count_lanes(&mut self, config: &EpConfig, change: i8) {
        let mut changed = false;
        for lane in &config.lanes {
            let (lanes, load) = (
                &mut self.lanes[lane.iface],
                &mut self.load[usize::from(lane.device)],
            );
            let before = std::mem::replace(lanes, lanes.wrapping_add_signed(change.into()));
            changed |= before == 0 || *lanes == 0;
            if lane.rail.is_some() {
                *load = load.wrapping_add_signed(change.into());
            }
        }
        if changed {
            self.sort_out();
        }
    }

    pub(crate) fn load(&self) -> [u32; MAX_DEVICES] {
        self.load
    }

    /// Sums `poll` over the interfaces in use. If that is 0 it goes on to one listening interface,
    /// or if a wire-up message is `awaited`, to all.
    #[inline(always)]
    pub(crate) fn poll_in_use(
        &mut self,
        awaited: bool,
        mut poll: impl FnMut(&mut AnyIface, usize) -> usize,
    ) -> usize {
        let mut count = 0;
        for &iface in &self.in_use {
            count += poll(&mut self.all[iface], iface);
        }
        if count != 0 {
            return count;
        }
        for _ in 0..self
            .listening
            .len()
            .min(if awaited { usize::MAX } else { 1 })
        {
            if self.next_listening >= self.listening.len() {
                self.next_listening = 0;
            }
            let iface = self.listening[self.next_listening];
            self.next_listening += 1;
            count += poll(&mut self.all[iface], iface);
        }
        count
    }

    /// Sums `poll` over the interfaces that are not in use.
    pub(crate) fn poll_idle(
        &mut self,
        mut poll: impl FnMut(&mut AnyIface, usize) -> usize,
    ) -> usize {
        let idle = self
            .all
            .iter_mut()
            .enumerate()
            .filter(|(n, _)| self.lanes[*n] == 0);
        idle.map(|(n, iface)| poll(iface, n)).sum()
    }
}

impl Deref for Interfaces {
    type Target = [AnyIface];

    #[inline(always)]
    fn deref(&self) -> &[AnyIface] {
        &self.all
    }
}

impl DerefMut for Interfaces {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [AnyIface] {
        &mut self.all
    }
}
