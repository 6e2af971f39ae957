//! Device memory, compressed CQEs and the options of a path.

use mlx5_abi::cqe::op_own;
use mlx5_abi::*;
use mlx5_emu::host::CqOptions;
use mlx5_emu::packet::Op;
use mlx5_emu::*;

use crate::rig::*;
use crate::wqe::*;

#[test]
fn device_memory_is_addressed_from_zero_and_runs_out() {
    let rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    let memory = rig.a.context.alloc_device_memory(100).unwrap();
    poke(memory.start(), 8, b"on board");
    sq.post(Wqe::write(
        rig.b.remote(0),
        DataSeg::new(8, 8, memory.key()),
    ));
    rig.run();
    assert_eq!(
        (rig.b.load(0, 8), rig.a.nic().stats().device_memory_wqes),
        (b"on board".into(), 1)
    );

    let refusal = rig.a.context.alloc_device_memory(128 << 10).err().unwrap();
    assert!(
        refusal.to_string().contains("on top of 128 exceed"),
        "{refusal}"
    );
    drop(memory);
    rig.a.context.alloc_device_memory(128 << 10).unwrap();
}

/// A connected pair whose sends and receives complete to CQs of 16 entries that compress.
fn compressing(rig: &Rig) -> ([Poller; 2], [Sq; 2]) {
    let options = CqOptions {
        entries: 16,
        compress: true,
        ..CqOptions::default()
    };
    let cqs = [&rig.a, &rig.b].map(|node| node.context.create_cq(&options).unwrap());
    let sqs = [(&rig.a, &cqs[0]), (&rig.b, &cqs[1])].map(|(node, cq)| {
        let mut options = node.options(QpKind::Rc);
        (options.send_cq, options.recv_cq) = (cq, cq);
        node.qp(&options)
    });
    rig.join(&sqs[0], &sqs[1], Terms::default());
    (cqs.map(Poller::new), sqs)
}

/// The lap, and the byte counts, of the block at `index`.
fn block(cq: &Poller, index: u32) -> Option<(u8, Vec<u32>)> {
    let block: MiniCqeBlock = zerocopy::transmute!(cq.entry(index).0);
    let minis = block.minis.iter().take(usize::from(block.op_own >> 4) + 1);
    let is_block = block.op_own & op_own::FORMAT_MASK == op_own::FORMAT_MASK;
    is_block.then(|| (block.lap, minis.map(|mini| mini.byte_cnt.get()).collect()))
}

#[test]
fn a_run_follows_its_title_in_blocks_of_seven_and_ends_with_the_lap() {
    let mut rig = Rig::new();
    let ([sends, receives], [mut sq, _peer]) = compressing(&rig);
    for lengths in [1..=10, 11..=18] {
        for len in lengths.clone() {
            rig.b.receive(0, 64);
            sq.post(Wqe::send(&vec![0; len]));
        }
        rig.run();
        for cq in [&sends, &receives] {
            set_record(cq.cq.queue(), *lengths.end() as u32);
        }
        if lengths.contains(&1) {
            assert_eq!(block(&receives, 0), None);
            assert_eq!(block(&receives, 1), Some((0, (2..=8).collect())));
            assert_eq!(receives.entry(2).0.opcode(), CqeOpcode::INVALID);
            assert_eq!(block(&receives, 8), Some((0, vec![9, 10])));
        }
    }
    assert_eq!(block(&receives, 10), Some((0, (11..=16).collect())));
    let (title, _) = receives.entry(16);
    assert_eq!(
        (
            title.signature,
            title.byte_cnt.get(),
            title.wqe_counter.get()
        ),
        (1, 17, 16)
    );
    assert_eq!(block(&receives, 17), Some((1, vec![18])));
    assert_eq!(rig.a.nic().stats().compressed_cqes, 16);
}

#[test]
fn a_failure_is_never_compressed_and_follows_the_block_before_it() {
    let rig = Rig::new();
    let ([sends, _], [mut sq, _peer]) = compressing(&rig);
    (0..3).for_each(|_| _ = sq.post(Wqe::new(Opcode::NOP)));
    (0..2).for_each(|_| _ = sq.post(Wqe::write(RemoteAddrSeg::new(0, 0), rig.a.local(0, 8))));
    rig.run();
    assert_eq!(block(&sends, 1), Some((0, vec![0, 0])));
    assert!([3, 4].iter().all(|&index| sends.entry(index).0.is_error()));
}

#[test]
fn a_write_overtakes_a_lost_one_unless_its_target_forces_order() {
    for (forced, early) in [(None, 9), (Some(false), 0)] {
        let rig =
            Rig::on(Fabric::builder(2).configure(|_, config| config.out_of_order_writes = true));
        let (mut sq, peer) = rig.rc();
        let mut options = PathOptions::default();
        options.out_of_order = forced;
        peer.qp.set_path_options(options).unwrap();
        rig.a.store(0, &9u64.to_ne_bytes());
        rig.once(Op::WriteOnly, Verdict::Drop);
        for at in [0, 8] {
            sq.post(Wqe::write(rig.b.remote(at), rig.a.local(0, 8)));
        }
        rig.fabric.step();
        assert_eq!((rig.b.word(0), rig.b.word(8)), (0, early));
        rig.run();
        assert_eq!((rig.b.word(0), rig.b.word(8)), (9, 9));
    }
}

#[test]
fn options_that_the_adapter_lacks_are_refused() {
    let rig = Rig::new();
    let (sq, _peer) = rig.rc();
    let (mut ordered, mut second_port) = (PathOptions::default(), PathOptions::default());
    (ordered.out_of_order, second_port.lag_port) = (Some(true), 2);
    for (options, expected) in [
        (ordered, "no out-of-order placement"),
        (second_port, "no port 2"),
    ] {
        let refusal = sq.qp.set_path_options(options).unwrap_err();
        assert!(refusal.to_string().contains(expected), "{refusal}");
    }
}

#[test]
fn the_dma_engine_copies_once_even_if_the_queue_goes_back() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    let data = pattern(3, 5000);
    rig.a.store(0, &data);
    let opaque = DataSeg::new(rig.a.addr(20_000), 0, rig.a.key.value());
    let copy = Wqe {
        opmod: 1,
        ..Wqe::new(Opcode::MMO)
    }
    .with(opaque)
    .with(rig.a.local(0, 5000));
    rig.once(Op::WriteOnly, Verdict::Drop);
    sq.write(Wqe::write(rig.b.remote(0), rig.a.local(0, 8)));
    sq.post(copy.clone().with(rig.a.local(8192, 5000)));
    rig.run();
    rig.a.store(0, &[0; 5000]);
    rig.fabric.advance(LONG);
    assert_eq!(
        (rig.a.sends.outcomes(), rig.a.load(8192, 5000)),
        (vec![None; 2], data)
    );

    sq.post(copy.with(rig.a.local(MEMORY - 4999, 5000)));
    assert!(matches!(
        rig.violations()[..],
        [Violation::DmaOutsideKey { .. }]
    ));
    assert_eq!(rig.a.sends.outcomes(), [Some(Syndrome::LOCAL_PROTECTION)]);
}
