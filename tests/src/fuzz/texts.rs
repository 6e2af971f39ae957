//! What a user hands over: addresses, keys and settings.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use uct::emu::Fabric;
use uct::{
    Address, AmId, AnyIface, Device, Environment, Ep, Iface, Remote, RemoteKey, Sender, Transport,
};

use super::{edit, open_pair};

/// Connects to a peer's address with edits in it, and sends.
pub fn addresses(input: &[u8]) -> bool {
    if let Ok(address) = Address::unpack(input) {
        assert_eq!(address.pack(), input);
    }
    let [choice, part, edits @ ..] = input else {
        return false;
    };
    let transport = Transport::ALL[usize::from(choice / 2) % Transport::ALL.len()];
    let (fabric, [mut a, mut b]) = open_pair(transport, *choice);
    let peer_ep = b.create_ep().and_then(|ep| b.ep_address(ep));
    let (device, iface) = (b.address().device(), b.address().iface());
    let mut parts = [device.to_vec(), iface.to_vec(), peer_ep.unwrap_or_default()];
    edit(&mut parts[usize::from(part % 3)], edits.as_chunks().0);
    let Ok(address) = Address::new(&parts[0], &parts[1]) else {
        return false;
    };
    let reachable = a.check_reachable(&address);
    let paired = a
        .create_ep()
        .and_then(|ep| a.connect_ep(ep, &address, &parts[2]).map(|()| ep));
    let connected = a.connect(&address);
    assert!(reachable.is_ok() || connected.is_err(), "{reachable:?}");
    for &ep in paired.iter().chain(&connected) {
        _ = a.ep(ep).unwrap().am_short(AmId::from_low_bits(0), b"hello");
    }
    for _ in 0..4 {
        fabric.advance(Duration::from_secs(5));
        a.progress(&mut ());
        b.progress(&mut ());
    }
    assert_eq!(fabric.take_violations(), []);
    paired.is_ok() || connected.is_ok()
}

/// What is read as a key or a remote address keeps its meaning when packed again.
pub fn keys(input: &[u8]) -> bool {
    let key = RemoteKey::unpack(input);
    if let Ok(key) = key {
        assert_eq!(RemoteKey::unpack(&key.pack()).unwrap(), key);
    }
    let remote = Remote::unpack(input);
    if let Ok(remote) = remote {
        assert_eq!(Remote::unpack(&remote.pack()).unwrap(), remote);
        let moved = remote.offset(usize::MAX);
        assert_eq!(moved.key(), remote.key());
    }
    key.is_ok() || remote.is_ok()
}

/// Each line is a byte that picks a variable, and then its value.
pub fn settings(input: &[u8]) -> bool {
    let defaults = Environment::from_vars([("", ""); 0]).unwrap();
    let known = defaults.settings();
    let vars = input.split(|&byte| byte == b'\n').filter_map(|line| {
        let (&pick, value) = line.split_first()?;
        let name = &known[usize::from(pick) % known.len()].name;
        Some((name, OsStr::from_bytes(value)))
    });
    let environment = match Environment::from_vars(vars) {
        Ok(environment) => environment,
        Err(error) => {
            assert!(known.iter().any(|setting| setting.name == error.name));
            return false;
        }
    };
    let printed = environment.settings().iter();
    let again = Environment::from_vars(printed.map(|setting| (&setting.name, &setting.value)));
    assert!(again.is_ok(), "what was printed does not load: {again:?}");
    // Huge queues are refused before their memory is touched.
    let limited = Fabric::builder(1).configure(|_, nic| nic.limits.memlock = 1 << 20);
    let fabric = limited.build().unwrap();
    let device = Device::emulated(&fabric.nics()[0]).unwrap();
    for &transport in environment.transports() {
        _ = AnyIface::open(&device, transport, environment.config());
    }
    assert_eq!(fabric.take_violations(), []);
    true
}
