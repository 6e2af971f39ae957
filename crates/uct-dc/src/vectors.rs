//! Address vectors, stored so that an endpoint pays only for the parts that it needs.

use std::collections::HashMap;

use mlx5_abi::{AddressVector, BaseAv, Be32, GrhAv};
use uct_api::SetupError;
use uct_ib_mlx5::{Gid, Port, UCX_KEY};
use zerocopy::FromZeros;

use crate::grants::{MAX_GRANTS, Origin};

/// The routing part of every vector that is extended only because the adapter has no compact form.
const NO_ROUTE: u32 = 0;

/// An endpoint's address vector, less the key that they all share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Vector {
    tail: [u8; 8],
    route: u32,
}

impl Vector {
    #[inline(always)]
    pub(crate) fn words(&self) -> [u64; 2] {
        [u64::from(UCX_KEY).to_be(), u64::from_ne_bytes(self.tail)]
    }

    #[inline(always)]
    fn base(&self) -> BaseAv {
        zerocopy::transmute!(self.words())
    }

    #[inline(always)]
    pub(crate) fn is_extended(&self) -> bool {
        self.base().is_extended()
    }

    pub(crate) fn has_grh(&self) -> bool {
        self.route != NO_ROUTE
    }

    pub(crate) fn size(&self) -> usize {
        self.base().wqe_size()
    }
}

pub(crate) struct Vectors {
    routes: Vec<GrhAv>,
    vacant: Vec<u32>,
    /// Resolving takes system calls, which a grant to a known peer must not.
    replies: HashMap<Origin, AddressVector>,
    service_level: u8,
}

impl Vectors {
    pub(crate) fn new(service_level: u8) -> Vectors {
        Vectors {
            routes: vec![GrhAv::new_zeroed()],
            vacant: Vec::new(),
            replies: HashMap::new(),
            service_level,
        }
    }

    /// Points `av` at a DCT, which is to answer on the same service level.
    fn aim(&self, mut av: AddressVector, dct: u32) -> AddressVector {
        av.base.key = u64::from(UCX_KEY).into();
        av.base.dqp_dct |= Be32::new(u32::from(self.service_level) << 24 | dct);
        av
    }

    pub(crate) fn insert(&mut self, av: AddressVector, has_grh: bool, dct: u32) -> Vector {
        let [_key, tail]: [[u8; 8]; 2] = zerocopy::transmute!(self.aim(av, dct).base);
        let route = if !has_grh {
            NO_ROUTE
        } else if let Some(route) = self.vacant.pop() {
            self.routes[route as usize] = av.grh;
            route
        } else {
            if self.routes.len() == self.routes.capacity() {
                // Doubling would waste up to as much again on each endpoint.
                self.routes.reserve_exact(self.routes.len() / 16 + 4);
            }
            self.routes.push(av.grh);
            self.routes.len() as u32 - 1
        };
        Vector { tail, route }
    }

    pub(crate) fn remove(&mut self, vector: Vector) {
        self.vacant.extend(vector.has_grh().then_some(vector.route));
    }

    #[inline(always)]
    pub(crate) fn route(&self, vector: &Vector) -> &GrhAv {
        &self.routes[vector.route as usize]
    }

    /// The way back to a DCT that asked for a grant.
    pub(crate) fn reply(
        &mut self,
        port: &Port,
        origin: Origin,
        dct: u32,
    ) -> Result<AddressVector, SetupError> {
        if let Some(&av) = self.replies.get(&origin) {
            return Ok(self.aim(av, dct));
        }
        let av = port.address_vector(&port.path_to_sender(origin.lid, origin.gid, 0)?)?;
        if self.replies.len() >= MAX_GRANTS {
            self.forget_replies();
        }
        self.replies.insert(origin, av);
        Ok(self.aim(av, dct))
    }

    pub(crate) fn forget_replies(&mut self) {
        self.replies.clear();
    }

    /// The two ends, for an error.
    pub(crate) fn describe(&self, port: &Port, vector: &Vector) -> String {
        let (device, base) = (port.device().name(), vector.base());
        let dct = base.dest_qpn();
        if vector.has_grh() {
            let (from, to) = (port.gid(), Gid(self.route(vector).rgid));
            let (gid, index) = (from.gid, from.index);
            format!("{device} GID {gid} (index {index}) to DCT {dct:#x} at GID {to}")
        } else {
            format!("{device} to DCT {dct:#x} at LID {}", base.rlid)
        }
    }
}
