//! RC between two emulated adapters, from opening to dropping.

#![cfg(feature = "emu")]

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use uct::emu::{BlueFlame, Fabric, LinkLayer, Usage};
use uct::{
    AmId, Atomic, Completion, Device, Ep, Handler, Iface, Message, Output, RcConfig, RcIface,
    Sender,
};

#[derive(Default)]
struct Seen {
    messages: Vec<Vec<u8>>,
    done: Vec<(u64, Vec<u8>)>,
}

impl Handler for Seen {
    fn on_am(&mut self, _: &mut impl Sender, message: Message<'_>) {
        self.messages.push(message.data().to_vec());
    }

    fn on_complete(&mut self, _: &mut impl Sender, done: Completion<'_>) {
        done.result.unwrap();
        let bytes = match done.output {
            Output::Bytes(bytes) => bytes.to_vec(),
            Output::Buf(buf) => buf.to_vec(),
            Output::Value(value) => value.to_le_bytes().to_vec(),
            _ => Vec::new(),
        };
        self.done.push((done.token, bytes));
    }
}

fn exchange(devices: [Device; 2], step: impl Fn()) {
    assert!(devices.iter().all(Device::is_emulated));
    let [mut a, mut b] =
        devices.map(|device| RcIface::open(&device, &RcConfig::default()).unwrap());
    let (to_b, _) = uct::pair(&mut a, &mut b).unwrap();

    let long: Vec<u8> = (0..6000).map(|n| (n % 251) as u8).collect();
    let window = b.domain().window(8192).unwrap();
    window.words()[0].store(40, Ordering::Relaxed);
    let (word, text) = (window.remote(), window.remote().offset(8));
    let [mut source, sink] = [(); 2].map(|()| a.domain().alloc(long.len()).unwrap());
    source.copy_from_slice(&long);

    let id = AmId::new(3).unwrap();
    let mut ep = a.ep(to_b).unwrap();
    ep.am_short(id, b"short").unwrap();
    let pack = |buf: &mut [u8]| {
        buf[..long.len()].copy_from_slice(&long);
        long.len()
    };
    ep.am_bcopy(id, pack).unwrap();
    ep.put_zcopy(source, text, 1).unwrap();
    ep.get_zcopy(sink, text, 2).unwrap();
    ep.get_bcopy(5, text, 3).unwrap();
    ep.fetch_atomic(Atomic::Add64(2), word, 4).unwrap();
    ep.flush(5).unwrap();

    let (mut at_a, mut at_b) = (Seen::default(), Seen::default());
    let started = Instant::now();
    while at_a.done.len() < 5 || at_b.messages.len() < 2 {
        assert!(started.elapsed() < Duration::from_secs(60), "stuck");
        step();
        a.progress(&mut at_a);
        b.progress(&mut at_b);
    }
    assert_eq!(at_b.messages, [b"short".to_vec(), long.clone()]);
    let expected = [&long[..], &long, &long[..5], &40u64.to_le_bytes(), &[]];
    assert_eq!(
        at_a.done,
        (1..).zip(expected.map(Vec::from)).collect::<Vec<_>>()
    );
    assert_eq!(window.words()[0].load(Ordering::Relaxed), 42);
}

#[test]
fn every_operation_works_on_each_link_and_doorbell() {
    for link in [LinkLayer::InfiniBand, LinkLayer::Roce] {
        for mode in [BlueFlame::Dedicated, BlueFlame::Shared, BlueFlame::Absent] {
            let fabric = Fabric::builder(2)
                .link(link)
                .blueflame(mode)
                .build()
                .unwrap();
            let nics = fabric.nics();
            exchange([0, 1].map(|n| Device::emulated(&nics[n]).unwrap()), || {
                fabric.step();
            });
            assert_eq!(fabric.take_violations(), [], "{link:?} {mode:?}");
            assert_eq!(
                nics[0].stats().blueflame_bytes > 0,
                mode == BlueFlame::Dedicated
            );
            assert!(nics.iter().all(|nic| nic.usage() == Usage::default()));
        }
    }
}

#[test]
fn devices_opened_by_name_share_a_fabric_that_steps_itself() {
    for names in [["emu", " EMU:1 "], ["emu_1", "emu_3:1"]] {
        let fabric = Fabric::process_local().unwrap();
        exchange(
            names.map(|name| Device::open(name).unwrap()),
            std::thread::yield_now,
        );
        assert_eq!(fabric.take_violations(), []);
    }
}
