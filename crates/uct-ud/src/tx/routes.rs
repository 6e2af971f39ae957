//! The address vectors of peers, each shared by all endpoints that use it.
//!
//! An endpoint keeps only the eight bytes of an [`Av`] that the fast path needs. The GRH, which
//! names the row of our source GID, is here alone, so that it can follow a GID that moves.

#![forbid(unsafe_code)]

use std::collections::HashMap;

use mlx5_abi::{AddressVector, BaseAv, Be32, GrhAv, Opcode};
use uct_api::SetupError;
use uct_ib_mlx5::{Path, Port, UCX_KEY, device_address_len};
use zerocopy::transmute;

/// The way to one peer's QP. It holds a use of its route until [`Routes::release`].
#[derive(Debug)]
pub(crate) struct Av {
    /// The half of a [`BaseAv`] that differs between peers, the QP number among it.
    base: [u8; 8],
    /// The route's slot, above a byte with the opcode of its messages, which is quickest to load.
    route_and_opcode: u32,
}

impl Av {
    pub(crate) const NONE: Av = Av {
        base: [0; 8],
        route_and_opcode: u32::MAX,
    };

    #[inline(always)]
    pub(crate) fn base(&self) -> BaseAv {
        transmute!([BaseAv::key_from_qkey(UCX_KEY).to_bytes(), self.base])
    }

    #[inline(always)]
    pub(crate) fn is_extended(&self) -> bool {
        self.base[0] & BaseAv::EXTENDED.to_be_bytes()[0] != 0
    }

    #[inline]
    pub(crate) fn qpn(&self) -> u32 {
        self.base().dest_qpn()
    }

    /// Equal for all that lead to one port on one path.
    #[inline(always)]
    pub(crate) fn route(&self) -> u32 {
        self.route_and_opcode >> 8
    }

    #[inline(always)]
    pub(crate) fn opcode(&self) -> Opcode {
        Opcode(self.route_and_opcode as u8)
    }

    /// Says whether its messages carry a key.
    pub(crate) fn set_keyed(&mut self, is_keyed: bool) {
        self.route_and_opcode = self.route() << 8 | u32::from(send_opcode(is_keyed).0);
    }
}

pub(super) fn send_opcode(is_keyed: bool) -> Opcode {
    if is_keyed {
        Opcode::SEND_IMM
    } else {
        Opcode::SEND
    }
}

/// The place of the source GID's row in `grh_gid_fl`.
const GID_INDEX_SHIFT: u32 = 20;

/// A peer's device address, and a path index.
type Name = (Box<[u8]>, u8);

struct Route {
    vector: AddressVector,
    path: Path,
    name: Name,
    users: u32,
}

#[derive(Default)]
pub(crate) struct Routes {
    routes: slab::Slab<Route>,
    by_name: HashMap<Name, usize>,
}

impl Routes {
    /// The way to the QP `qpn` at the packed address `device`, on path number `index`.
    pub(crate) fn acquire(
        &mut self,
        port: &Port,
        (device, index): (&[u8], u8),
        qpn: u32,
    ) -> Result<Av, SetupError> {
        let path = port.path(device, index)?;
        let len = device.first().map_or(0, |&flags| device_address_len(flags));
        let name: Name = (device.iter().copied().take(len).collect(), index);
        // On RoCE a peer can come back with its old GID and another MAC, which no path shows.
        let vector = port.address_vector(&path)?;
        let slot = *self.by_name.entry(name).or_insert_with_key(|name| {
            self.routes.insert(Route {
                vector,
                path: path.clone(),
                name: name.clone(),
                users: 0,
            })
        });
        let route = &mut self.routes[slot];
        (route.vector, route.path) = (vector, path);
        route.users += 1;
        let mut base = route.vector.base;
        base.dqp_dct = Be32::new(base.dqp_dct.get() & BaseAv::EXTENDED | qpn);
        let [_key, base]: [[u8; 8]; 2] = transmute!(base);
        let route_and_opcode = (slot as u32) << 8;
        Ok(Av {
            base,
            route_and_opcode,
        })
    }

    pub(crate) fn release(&mut self, av: Av) {
        let slot = av.route() as usize;
        if let Some(route) = self.routes.get_mut(slot) {
            route.users -= 1;
            if route.users == 0 {
                self.by_name.remove(&self.routes.remove(slot).name);
            }
        }
    }

    /// Has every GRH name the row that our GID has now. The next hops stay as they are, since the
    /// kernel can take a second to resolve each.
    pub(crate) fn follow_gid(&mut self, port: &Port) {
        let Some(row) = port.rows().gid else {
            return;
        };
        for (_, route) in &mut self.routes {
            if route.path.has_grh() {
                let grh = &mut route.vector.grh;
                let change = u32::from(grh.sgid_index() ^ row) << GID_INDEX_SHIFT;
                grh.grh_gid_fl = Be32::new(grh.grh_gid_fl.get() ^ change);
            }
        }
    }

    pub(crate) fn path(&self, av: &Av) -> Option<&Path> {
        Some(&self.routes.get(av.route() as usize)?.path)
    }

    #[inline(always)]
    pub(crate) fn grh(&self, av: &Av) -> &GrhAv {
        &self.routes[av.route() as usize].vector.grh
    }
}
