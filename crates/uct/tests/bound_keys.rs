//! A bound key works for one transfer, and never again.

#![cfg(feature = "emu")]

use std::collections::HashSet;
use std::time::Duration;

use uct::emu::{Fabric, FabricBuilder, LinkLayer, NicHandle, Op, Teardown, Usage, Verdict};
use uct::{
    Access, AnyIface, BoundKey, Buf, Completion, Config, Device, Ep, Handler, Iface, KeyBinder,
    Output, PortConfig, Remote, Sender, SetupError, Transport, Window,
};

const FOR_EVER: u32 = u32::MAX;
const LEN: usize = 64 << 10;
const TICK: Duration = Duration::from_micros(100);

#[derive(Default)]
struct Done(Option<Option<Buf>>);

impl Handler for Done {
    fn on_complete(&mut self, _: &mut impl Sender, done: Completion<'_>) {
        self.0 = Some(match done.output {
            Output::Buf(buf) if done.result.is_ok() => Some(buf),
            _ => None,
        });
    }
}

/// A binder on adapter 0, with memory whose own key gives peers no right, and a peer on adapter 1.
struct Owner {
    binder: KeyBinder,
    memory: Window,
    devices: [Device; 2],
    fabric: Fabric,
}

impl Owner {
    fn new() -> Owner {
        Owner::on(Fabric::builder(2))
    }

    fn on(builder: FabricBuilder) -> Owner {
        let fabric = builder.build().unwrap();
        let devices = [0, 1].map(|index| Device::emulated(&fabric.nics()[index]).unwrap());
        let memory = devices[0].domain().window_with(LEN, Access::empty());
        Owner {
            binder: KeyBinder::open(&devices[0], &PortConfig::default()).unwrap(),
            memory: memory.unwrap(),
            devices,
            fabric,
        }
    }

    fn nic(&self) -> &NicHandle {
        &self.fabric.nics()[0]
    }

    fn start(&mut self, at: usize, len: usize, access: Access) -> Result<BoundKey, SetupError> {
        let span = self.memory.registration().span(at, len).unwrap();
        // SAFETY: the binder is dropped before the memory, which is a window's.
        unsafe { self.binder.bind(span, access, 1) }
    }

    fn next(&mut self) -> (u64, Result<(), SetupError>) {
        for _ in 0..200_000 {
            if let Some(done) = self.binder.poll() {
                return done;
            }
            self.fabric.advance(TICK);
        }
        panic!("no token came");
    }

    fn bind(&mut self, at: usize, len: usize, access: Access) -> BoundKey {
        let key = self.start(at, len, access).unwrap();
        assert!(matches!(self.next(), (1, Ok(()))));
        key
    }

    fn revoke(&mut self, key: BoundKey) -> Result<(), SetupError> {
        self.binder.revoke(key, 2);
        let (token, result) = self.next();
        assert_eq!(token, 2);
        result
    }

    /// Has the binder's QP fail with no CQE.
    fn break_queue(&self) {
        self.nic().fail_cq(self.nic().cqs()[0]).unwrap();
    }

    fn peer(&self, transport: Transport) -> Peer {
        Peer::new(&self.fabric, &self.devices, transport)
    }

    fn can_get(&self, remote: Remote) -> bool {
        self.peer(Transport::Rc).get(remote, 8).is_some()
    }
}

/// Each operation gets new endpoints, since a refused one fails its own.
struct Peer {
    ifaces: [AnyIface; 2],
    fabric: Fabric,
}

impl Peer {
    fn new(fabric: &Fabric, devices: &[Device; 2], transport: Transport) -> Peer {
        let open = |device| AnyIface::open(device, transport, &Config::default()).unwrap();
        Peer {
            ifaces: devices.each_ref().map(open),
            fabric: fabric.clone(),
        }
    }

    fn post(&mut self, remote: Remote, len: usize, is_put: bool) {
        let [owner, peer] = &mut self.ifaces;
        let (id, _) = uct::pair(peer, owner).unwrap();
        let mut buf = peer.domain().alloc(len).unwrap();
        buf.fill(0xee);
        let mut ep = peer.ep(id).unwrap();
        match is_put {
            true => ep.put_zcopy(buf, remote, 0).unwrap(),
            false => ep.get_zcopy(buf, remote, 0).unwrap(),
        }
    }

    fn complete(&mut self) -> Option<Buf> {
        let mut done = Done::default();
        for _ in 0..5000 {
            self.fabric.advance(Duration::from_millis(1));
            self.ifaces[1].progress(&mut done);
            if let Some(outcome) = done.0 {
                return outcome;
            }
        }
        panic!("the operation never completed");
    }

    fn get(&mut self, remote: Remote, len: usize) -> Option<Vec<u8>> {
        self.post(remote, len, false);
        self.complete().map(|buf| buf.to_vec())
    }

    fn can_put(&mut self, remote: Remote, len: usize) -> bool {
        self.post(remote, len, true);
        self.complete().is_some()
    }
}

#[test]
fn a_key_gives_its_bytes_and_rights_alone_until_it_is_revoked() {
    for link in [LinkLayer::InfiniBand, LinkLayer::Roce] {
        for transport in [Transport::Rc, Transport::Dc] {
            println!("on {transport} over {link:?}");
            let builder = Fabric::builder(2).link(link);
            let mut owner =
                Owner::on(builder.configure(move |_, nic| nic.devx = link == LinkLayer::Roce));
            let mut peer = owner.peer(transport);
            owner.memory.write(101, b"first").unwrap();
            assert_eq!(peer.get(owner.memory.remote(), 1), None);

            let key = owner.bind(101, 5, Access::REMOTE_READ);
            let stale = key.remote();
            assert_eq!(peer.get(stale, 5).unwrap(), b"first");
            assert_eq!(peer.get(stale, 6), None);
            assert_eq!(
                peer.get(Remote::new(stale.addr() - 1, stale.key()), 1),
                None
            );
            assert!(!peer.can_put(stale, 5));
            owner.revoke(key).unwrap();
            assert_eq!(peer.get(stale, 5), None);

            // One of these has the same window, over the same bytes.
            let keys =
                [(); 32].map(|()| owner.bind(101, 5, Access::REMOTE_WRITE | Access::REMOTE_READ));
            assert_eq!(peer.get(stale, 5), None);
            assert!(peer.can_put(keys[0].remote(), 5));
            assert_eq!(peer.get(keys[31].remote(), 5).unwrap(), [0xee; 5]);
            assert_eq!(owner.fabric.take_violations(), []);
        }
    }
}

#[test]
fn the_rest_of_a_put_that_is_under_way_does_not_land() {
    for transport in [Transport::Rc, Transport::Dc] {
        let mut owner = Owner::new();
        let mut peer = owner.peer(transport);
        let key = owner.bind(0, LEN, Access::REMOTE_WRITE);
        owner
            .fabric
            .set_filter(|_, packet| match packet.header().op {
                Op::WriteLast => Verdict::Drop,
                _ => Verdict::Pass,
            });
        peer.post(key.remote(), LEN, true);
        owner.fabric.advance(TICK);
        owner.revoke(key).unwrap();
        owner.fabric.clear_filter();
        assert!(peer.complete().is_none());
        let mut bytes = vec![0; LEN];
        owner.memory.read(0, &mut bytes).unwrap();
        assert_eq!((bytes[0], bytes[LEN - 1]), (0xee, 0));
    }
}

#[test]
fn a_thousand_transfers_call_no_driver_and_allocate_nothing() {
    let mut owner = Owner::new();
    let key = owner.bind(0, 8, Access::REMOTE_READ);
    owner.revoke(key).unwrap();
    let (mut stale, before) = (Vec::with_capacity(1000), owner.nic().usage());
    owner.nic().fail_calls(true);
    for _ in 0..1000 {
        let counted = allocation_counter::measure(|| {
            let key = owner.start(0, 8, Access::REMOTE_READ).unwrap();
            stale.push(key.remote());
            owner.binder.revoke(key, 2);
            allocation_counter::opt_out(|| _ = owner.fabric.run_until_idle());
            assert!(matches!(owner.binder.poll(), Some((1, Ok(())))));
            assert!(matches!(owner.binder.poll(), Some((2, Ok(())))));
        });
        assert_eq!(counted.count_total, 0);
    }
    owner.nic().fail_calls(false);
    assert_eq!(owner.nic().usage(), before);

    // With every window bound to the same bytes again, only the key byte protects them.
    let keys = [(); 16].map(|()| owner.bind(0, 8, Access::REMOTE_READ));
    let mut peer = owner.peer(Transport::Dc);
    assert!(keys.iter().all(|key| peer.get(key.remote(), 8).is_some()));
    assert!(
        stale
            .into_iter()
            .all(|remote| peer.get(remote, 8).is_none())
    );
}

#[test]
fn no_value_comes_again_within_a_million_binds_and_the_pool_stops_growing() {
    let mut owner = Owner::new();
    let (mut seen, mut keys_at_the_end) = (HashSet::new(), Vec::new());
    for round in 0..32_500 {
        for _ in 0..32 {
            let key = owner.start(0, 8, Access::REMOTE_READ).unwrap();
            let is_new = seen.insert(key.remote().key().direct());
            assert!(is_new || seen.len() > 1_000_000, "after {}", seen.len());
            owner.binder.revoke(key, 2);
        }
        owner.fabric.run_until_idle();
        (0..64).for_each(|_| owner.binder.poll().unwrap().1.unwrap());
        if round >= 31_800 {
            keys_at_the_end.push(owner.nic().usage().keys);
        }
    }
    keys_at_the_end.dedup();
    assert!(
        matches!(keys_at_the_end[..], [..4100]),
        "{keys_at_the_end:?}"
    );
}

#[test]
fn tokens_come_in_order_up_to_the_bound() {
    let mut owner = Owner::new();
    let span = owner.memory.registration().span(0, 8).unwrap();
    let count = KeyBinder::MAX_KEYS as u64;
    // SAFETY: the binder is dropped before the memory.
    let bind = |token| unsafe { owner.binder.bind(span, Access::REMOTE_READ, token) }.unwrap();
    let keys = Vec::from_iter((0..count).map(bind));
    let full = owner.start(0, 8, Access::REMOTE_READ).unwrap_err();
    assert!(full.to_string().contains("4096 keys"), "{full}");
    for (token, key) in (count..).zip(keys) {
        owner.binder.revoke(key, token);
    }
    for token in 0..2 * count {
        assert!(owner.binder.is_busy());
        assert!(matches!(owner.next(), (next, Ok(())) if next == token));
    }
    assert!(!owner.binder.is_busy() && owner.binder.poll().is_none());
    assert_eq!(owner.fabric.take_violations(), []);
}

#[test]
fn what_cannot_be_bound_is_refused_with_no_token() {
    let mut owner = Owner::new();
    owner.start(0, 0, Access::REMOTE_READ).unwrap_err();
    owner.start(0, 8, Access::ON_DEMAND).unwrap_err();
    let other = owner.devices[1].domain().window(8).unwrap();
    let span = other.registration().span(0, 8).unwrap();
    // SAFETY: it is refused.
    unsafe { owner.binder.bind(span, Access::REMOTE_READ, 1) }.unwrap_err();
    let keys = [(); 16].map(|()| owner.bind(0, 8, Access::REMOTE_READ));
    owner.nic().change_limits(|limits| limits.keys = 0);
    let error = owner.start(0, 8, Access::REMOTE_READ).unwrap_err();
    assert!(matches!(error, SetupError::Exhausted { .. }), "{error}");
    assert!(!owner.binder.is_busy());
    keys.into_iter().for_each(|key| owner.revoke(key).unwrap());

    let builder = Fabric::builder(1).configure(|_, nic| nic.memory_windows = false);
    let device = Device::emulated(&builder.build().unwrap().nics()[0]).unwrap();
    let error = KeyBinder::open(&device, &PortConfig::default()).unwrap_err();
    assert!(error.to_string().contains("no memory windows"), "{error}");
}

#[test]
fn a_key_of_another_binder_is_not_revoked() {
    let (mut owner, mut other) = (Owner::new(), Owner::new());
    let (foreign, own) = (
        other.bind(0, 8, Access::REMOTE_READ),
        owner.start(0, 8, Access::REMOTE_READ),
    );
    owner.binder.revoke(foreign, 2);
    assert!(matches!(owner.next(), (1, Ok(()))));
    assert!(matches!(owner.next(), (2, Err(_))));
    assert!(owner.can_get(own.unwrap().remote()));
}

#[test]
fn after_the_queue_fails_a_key_is_destroyed_and_binding_goes_on() {
    let mut owner = Owner::new();
    let (first, second) = (
        owner.bind(0, 8, Access::REMOTE_READ),
        owner.bind(0, 8, Access::REMOTE_READ),
    );
    let stale = [first.remote(), second.remote()];
    owner.break_queue();
    let failed = owner.start(0, 8, Access::REMOTE_READ).unwrap();
    let error = owner.next().1.unwrap_err();
    assert!(error.to_string().contains("event on CQ"), "{error}");
    owner.revoke(first).unwrap();

    let key = owner.bind(0, 8, Access::REMOTE_READ);
    assert!(owner.can_get(key.remote()) && owner.can_get(stale[1]));
    let never_valid = failed.remote();
    owner.revoke(failed).unwrap();
    owner.revoke(second).unwrap();
    assert!(
        ![stale[0], stale[1], never_valid]
            .into_iter()
            .any(|key| owner.can_get(key))
    );
    assert_eq!(owner.fabric.take_violations(), []);
}

#[test]
fn a_revocation_that_the_adapter_refuses_says_so() {
    for refused in [Teardown::DestroyKey, Teardown::QpToReset] {
        let mut owner = Owner::new();
        let key = owner.bind(0, 8, Access::REMOTE_READ);
        let remote = key.remote();
        owner.break_queue();
        owner.nic().fail_teardown(refused, FOR_EVER);
        let error = owner.revoke(key).unwrap_err();
        assert!(error.to_string().contains("keep that allocated"), "{error}");

        owner.nic().fail_teardown(refused, 0);
        owner.binder.close().unwrap();
        let mut peer = Peer::new(&owner.fabric, &owner.devices, Transport::Rc);
        assert_eq!(peer.get(remote, 8), None);
    }
}

#[test]
fn closing_fails_only_if_a_key_may_still_work() {
    for is_bound in [false, true] {
        let mut owner = Owner::new();
        let key = owner.bind(0, 8, Access::REMOTE_READ);
        let remote = key.remote();
        if !is_bound {
            owner.revoke(key).unwrap();
        }
        owner.nic().fail_teardown(Teardown::DestroyKey, FOR_EVER);
        assert_eq!(owner.binder.close().is_err(), is_bound);
        owner.fabric.nics()[0].fail_teardown(Teardown::DestroyKey, 0);
        let mut peer = Peer::new(&owner.fabric, &owner.devices, Transport::Rc);
        assert_eq!(peer.get(remote, 8).is_some(), is_bound);
    }
}

#[test]
fn every_token_comes_although_the_adapter_dies() {
    for die in [NicHandle::fail_fatally, NicHandle::kill] {
        let mut owner = Owner::new();
        die(owner.nic());
        let key = owner.start(0, 8, Access::REMOTE_READ).unwrap();
        owner.binder.revoke(key, 2);
        assert!(matches!(owner.next(), (1, Err(_))));
        assert!(matches!(owner.next(), (2, Ok(()))));
    }
}

#[test]
fn dropping_a_busy_binder_leaves_nothing() {
    let mut owner = Owner::new();
    let _bound = owner.bind(0, 8, Access::REMOTE_READ);
    let _binding = [(); 100].map(|()| owner.start(0, 8, Access::REMOTE_READ).unwrap());
    let fabric = owner.fabric.clone();
    drop(owner);
    fabric.run_until_idle();
    assert_eq!(fabric.take_violations(), []);
    assert_eq!(fabric.nics()[0].usage(), Usage::default());
}
