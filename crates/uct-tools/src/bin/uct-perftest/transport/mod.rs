//! The tests of one transport. Their traffic is `ucx_perftest`'s, so that figures compare and either
//! end can be UCX. Only `--verify` departs from it.

mod ep_info;
mod limits;
mod link;
mod loops;
#[cfg(test)]
mod tests;
mod traffic;

use anyhow::Result;
use uct::{AnyIface, Features, Sender};

use crate::catalog::Operation;
use crate::control::Control;
use crate::meter::Meter;
use crate::spec::{Role, Spec};
use crate::workload::{Host, Workload};
use ep_info::EpInfo;
use link::Link;
use traffic::Traffic;

/// An interface that can run a test, and its connection once it has one.
pub struct TransportTest {
    link: Link,
    role: Role,
}

pub fn open(host: &Host, spec: &mut Spec, role: Role) -> Result<TransportTest> {
    let mut config = host.environment.config().clone();
    // UD's puts let a peer write to any window, and the only one here is the test's.
    config.ud.put = spec.test.operation() == Operation::Put;
    let iface = AnyIface::open(&host.device, spec.transport.parse()?, &config)?;
    limits::settle(spec, iface.capabilities())?;
    let traffic = Traffic::new(spec, role, iface.domain())?;
    Ok(TransportTest {
        link: Link::new(iface, traffic, host.timeout),
        role,
    })
}

impl Workload for TransportTest {
    fn connect(&mut self, control: &mut Control) -> Result<()> {
        let Link { iface, traffic, .. } = &mut self.link;
        // Where a transport connects both ways, `ucx_perftest` pairs endpoints.
        let paired = iface
            .capabilities()
            .features
            .contains(Features::CONNECT_TO_EP);
        let ep = paired.then(|| iface.create_ep()).transpose()?;
        let mine = EpInfo {
            address: iface.address().clone(),
            ep: ep.map_or(Ok(Vec::new()), |ep| iface.ep_address(ep))?,
            memory: traffic.window().remote(),
        };
        let mut peer = EpInfo::unpack(&control.exchange(&mine.pack())?)?;
        if paired && self.role == Role::Both {
            let far = iface.create_ep()?;
            iface.connect_ep(far, &mine.address, &mine.ep)?;
            peer.ep = iface.ep_address(far)?;
        }
        let ep = match ep {
            Some(ep) => iface.connect_ep(ep, &peer.address, &peer.ep).map(|()| ep)?,
            None => iface.connect(&peer.address)?,
        };
        traffic.set_target(ep, peer.memory);
        self.link.flush(control)?;
        self.link.barrier(control)
    }

    fn run(&mut self, control: &mut Control, iterations: u64, meter: &mut Meter) -> Result<()> {
        loops::run(&mut self.link, control, iterations, meter)
    }

    fn disconnect(&mut self, control: &mut Control) -> Result<()> {
        self.link.barrier(control)
    }
}
