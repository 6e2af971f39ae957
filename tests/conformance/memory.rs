//! The memory domain: buffers, windows, registrations and keys.

use uct::{Access, Error, Iface, Remote, RemoteKey, SetupError};
use uct_tests::{A, B, Form, Net, pattern};

uct_tests::cases! {
    buffers_are_zeroed_aligned_and_apart,
    empty_memory_can_be_had,
    an_impossible_size_is_an_error,
    ranges_outside_memory_are_refused,
    a_packed_key_reaches_the_same_memory: PUT,
    the_callers_own_memory_can_be_a_target: PUT | GET,
    interfaces_on_one_device_share_memory_across_threads,
}

fn buffers_are_zeroed_aligned_and_apart(net: &mut Net<impl Iface>) {
    net.add();
    let domain = net[A].iface.domain();
    assert_eq!(domain.alloc(100).unwrap().as_ptr().addr() % 4096, 0);
    let mut bufs = domain.alloc_many(5, 100).unwrap();
    for (byte, buf) in (1..).zip(&mut bufs) {
        assert!(**buf == [0; 100] && buf.as_ptr().addr() % 64 == 0);
        buf.fill(byte);
    }
    let last = bufs.pop().unwrap();
    assert!((1..).zip(bufs).all(|(byte, buf)| *buf == [byte; 100]));
    assert_eq!(*last, [5; 100]);
}

fn empty_memory_can_be_had(net: &mut Net<impl Iface>) {
    net.add();
    let domain = net[A].iface.domain();
    assert!(domain.alloc(0).unwrap().is_empty());
    assert!(domain.alloc_many(0, 8).unwrap().is_empty());
    assert_eq!(domain.alloc_many(2, 0).unwrap().len(), 2);
    assert!(domain.window(0).unwrap().words().is_empty());
}

fn an_impossible_size_is_an_error(net: &mut Net<impl Iface>) {
    net.add();
    let domain = net[A].iface.domain();
    for error in [
        domain.alloc(usize::MAX).unwrap_err(),
        domain.alloc_many(usize::MAX, 2).unwrap_err(),
        domain.alloc_many(2, usize::MAX).unwrap_err(),
        domain.window(1 << 62).unwrap_err(),
    ] {
        assert!(matches!(error, SetupError::OutOfMemory { .. }), "{error}");
    }
}

fn ranges_outside_memory_are_refused(net: &mut Net<impl Iface>) {
    net.add();
    let window = net.window(A, 13);
    let outside = |offset, len| {
        Some(Error::OutOfBounds {
            offset,
            len,
            size: 13,
        })
    };
    for offset in [6, 14, usize::MAX] {
        assert_eq!(window.write(offset, &[1; 8]).err(), outside(offset, 8));
        assert_eq!(window.read(offset, &mut [1; 8]).err(), outside(offset, 8));
        let span = window.registration().span(offset, 8);
        assert_eq!(span.err(), outside(offset, 8));
    }
    net.expect_bytes(&window, 0, &[0; 13]);
    let mut buf = net[A].iface.domain().alloc(13).unwrap();
    assert_eq!(buf.set_len(14).err(), outside(0, 14));
}

fn a_packed_key_reaches_the_same_memory(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let windows = [(); 2].map(|()| net.window(B, 64));
    let [first, second] = [0, 1].map(|n| windows[n].remote());
    assert_ne!(first.key(), second.key());
    let key = RemoteKey::unpack(&second.key().pack()).unwrap();
    let targets = [
        Remote::unpack(&first.pack()).unwrap(),
        Remote::new(second.addr(), key),
    ];
    for (number, (window, target)) in (1..).zip(windows.iter().zip(targets)) {
        net.call(link, Form::PutZcopy.of(64).numbered(number).at(target));
        net.expect_bytes(window, 0, &pattern(number, 64));
    }
}

fn the_callers_own_memory_can_be_a_target(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let mut memory = vec![0u8; 5003];
    let domain = net[B].iface.domain().clone();
    let start = memory[3..].as_mut_ptr();
    // SAFETY: `memory` outlives the registration, and is not touched until that is dropped.
    let registration = unsafe { domain.register(start, 5000, Access::REMOTE) }.unwrap();
    let target = registration.remote();
    net.call(link, Form::PutZcopy.of(5000).numbered(1).at(target));
    let got = net.call(link, Form::GetBcopy.of(5000).at(target)).bytes;
    drop(registration);
    assert!(got == pattern(1, 5000) && memory == [&[0; 3], &got[..]].concat());
}

fn interfaces_on_one_device_share_memory_across_threads(net: &mut Net<impl Iface>) {
    net.add();
    net.add();
    let device = net[A].device.clone();
    net.restart(B, device.clone());
    let (link, _) = net.connect(A, B);
    let allocate = move || device.domain().alloc(64).unwrap();
    let buf = std::thread::spawn(allocate).join().unwrap();
    net[A].log.ledger.donate(buf);
    net.call(link, Form::AmZcopy.of(64).numbered(4));
    net.expect(B, [4]);
}
