//! The address vectors of peers, each resolved once for all endpoints that use it.

#![forbid(unsafe_code)]

use std::collections::HashMap;

use mlx5_abi::{BaseAv, Be32, GrhAv, MASK_24};
use uct_api::SetupError;
use uct_ib_mlx5::{Path, Port, UCX_KEY};
use zerocopy::transmute;

/// The half of a [`BaseAv`] that differs between peers, the QP number among it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Destination([u8; 8]);

impl Destination {
    #[inline(always)]
    pub(crate) fn base(self) -> BaseAv {
        transmute!([BaseAv::key_from_qkey(UCX_KEY).to_bytes(), self.0])
    }

    #[inline(always)]
    pub(crate) fn is_extended(self) -> bool {
        self.0[0] & BaseAv::EXTENDED.to_be_bytes()[0] != 0
    }

    pub(crate) fn qpn(self) -> u32 {
        self.base().dest_qpn()
    }

    /// Whether the low 24 bits of `word` are its QP number.
    #[inline(always)]
    pub(crate) fn has_qpn(self, word: Be32) -> bool {
        let (ours, theirs): (u64, u32) = (transmute!(self.0), transmute!(word));
        (ours as u32 ^ theirs) & MASK_24.to_be() == 0
    }
}

struct Route {
    base: BaseAv,
    grh: GrhAv,
    path: Path,
    users: u32,
    /// A peer on it has gone silent, so its next hop may have changed.
    doubted: bool,
    /// How many times each interface on it has been connected to, by QP number.
    serials: HashMap<u32, u32>,
}

#[derive(Default)]
pub(crate) struct Routes {
    routes: Vec<Route>,
    vacant: Vec<u32>,
    /// UCX numbers its connections for each address vector, which several paths may share.
    by_path: HashMap<Path, u32>,
}

impl Routes {
    /// The route on `path`, if it is in use.
    pub(crate) fn find(&self, path: &Path) -> Option<u32> {
        self.by_path.get(&path.unnumbered()).copied()
    }

    /// The route on `path`, until it is [released](Routes::release).
    pub(crate) fn acquire(&mut self, port: &Port, path: Path) -> Result<u32, SetupError> {
        if let Some(index) = self.find(&path) {
            let route = &mut self.routes[index as usize];
            if route.doubted {
                let vector = port.address_vector(&path)?;
                (route.base, route.grh, route.doubted) = (vector.base, vector.grh, false);
            }
            route.users += 1;
            return Ok(index);
        }
        let vector = port.address_vector(&path)?;
        let route = Route {
            base: vector.base,
            grh: vector.grh,
            path: path.clone(),
            users: 1,
            doubted: false,
            serials: HashMap::new(),
        };
        let index = self.vacant.pop().unwrap_or(self.routes.len() as u32);
        match self.routes.get_mut(index as usize) {
            Some(vacant) => *vacant = route,
            None => self.routes.push(route),
        }
        self.by_path.insert(path.unnumbered(), index);
        Ok(index)
    }

    pub(crate) fn release(&mut self, index: u32) {
        let Some(route) = self.routes.get_mut(index as usize) else {
            return;
        };
        route.users -= 1;
        // A peer would take a repeated serial for a restart of this interface.
        if route.users == 0 && route.serials.is_empty() {
            self.by_path.remove(&route.path.unnumbered());
            self.vacant.push(index);
        }
    }

    /// Has the route resolved again for the next endpoint.
    pub(crate) fn doubt(&mut self, index: u32) {
        if let Some(route) = self.routes.get_mut(index as usize) {
            route.doubted = true;
        }
    }

    pub(crate) fn path(&self, index: u32) -> Option<&Path> {
        Some(&self.routes.get(index as usize)?.path)
    }

    #[inline(always)]
    pub(crate) fn grh(&self, index: u32) -> &GrhAv {
        &self.routes[index as usize].grh
    }

    pub(crate) fn destination(&self, index: u32, qpn: u32) -> Destination {
        let mut base = self.routes[index as usize].base;
        base.dqp_dct = Be32::new(base.dqp_dct.get() & BaseAv::EXTENDED | qpn);
        let [_key, rest]: [[u8; 8]; 2] = transmute!(base);
        Destination(rest)
    }

    /// The serial of the next connection to the interface `qpn`.
    pub(crate) fn next_serial(&mut self, index: u32, qpn: u32) -> u32 {
        let next = self.routes[index as usize].serials.entry(qpn).or_default();
        std::mem::replace(next, next.wrapping_add(1))
    }
}
