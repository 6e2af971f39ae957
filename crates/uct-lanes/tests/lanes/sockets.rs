//! Listeners and their clients, on loopback.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use uct::Transport;
use uct_lanes::{Cause, ConnectionRequest, Event, Options};

use crate::net::{ALL, Net, bytes};

fn listen(net: &mut Net) -> SocketAddr {
    net.workers[1]
        .listen("127.0.0.1:0".parse().unwrap())
        .unwrap()
}

fn request(net: &mut Net) -> ConnectionRequest {
    match net.take(1, |event| matches!(event, Event::Request(_))) {
        Event::Request(request) => request,
        _ => unreachable!(),
    }
}

fn refusal(net: &mut Net, of: &TcpStream) -> String {
    let local = of.local_addr().unwrap();
    match net.take(
        1,
        |event| matches!(event, Event::Refused { client, .. } if *client == local),
    ) {
        Event::Refused { reason, .. } => reason,
        _ => unreachable!(),
    }
}

fn is_served(net: &mut Net, server: SocketAddr) {
    let ep = net.workers[0]
        .connect_socket(server, &Options::default())
        .unwrap();
    net.workers[0].send_tag(ep, 0, b"hello").unwrap();
    let request = request(net);
    let back = net.workers[1].accept(request, &Options::default()).unwrap();
    assert_eq!(net.expect(1, 0, b"hello"), back);
}

#[test]
fn an_accepted_client_has_an_endpoint_with_both_socket_addresses() {
    for transport in ALL {
        let mut net = Net::new(2, 2, |_, config| config.transports = vec![transport]);
        let (server, mut options) = (listen(&mut net), Options::default());
        options.client_id = 77;
        let there = net.workers[0].connect_socket(server, &options).unwrap();
        net.workers[0]
            .send_tag(there, 1, &bytes(1, 1 << 20))
            .unwrap();
        let request = request(&mut net);
        assert_eq!(
            (request.client_id(), request.name(), request.local_addr()),
            (77, "worker 0", server)
        );
        let client = request.remote_addr();
        let back = net.workers[1].accept(request, &Options::default()).unwrap();
        net.workers[1].send_tag(back, 2, b"welcome").unwrap();
        assert_eq!(net.expect(1, 1, &bytes(1, 1 << 20)), back);
        assert_eq!(net.expect(0, 2, b"welcome"), there);
        let (near, far) = (
            net.workers[0].query(there).unwrap(),
            net.workers[1].query(back).unwrap(),
        );
        assert_eq!(
            (near.local_addr, near.remote_addr),
            (Some(client), Some(server))
        );
        assert_eq!(
            (far.local_addr, far.remote_addr),
            (Some(server), Some(client))
        );
        assert_eq!((&*near.name, near.lanes.len()), ("worker 1", 2));
    }
}

#[test]
fn a_client_that_is_rejected_dropped_or_unanswered_learns_why() {
    let mut net = Net::new(2, 1, |n, config| config.transports = vec![ALL[n]]);
    let server = listen(&mut net);
    let mut outcome = |answer: &dyn Fn(&mut Net, ConnectionRequest)| {
        let ep = net.workers[0]
            .connect_socket(server, &Options::default())
            .unwrap();
        net.workers[0].flush(ep, 1).unwrap();
        let request = request(&mut net);
        answer(&mut net, request);
        assert!(net.done(0, 1).result.is_err());
        let failure = net.failure(0);
        (failure.cause, failure.detail)
    };
    let (cause, detail) = outcome(&|_, request| request.reject("not today"));
    assert!(
        cause == Cause::Rejected && detail.contains("not today"),
        "{detail}"
    );
    assert_eq!(outcome(&|_, request| drop(request)).0, Cause::Rejected);
    assert_eq!(
        outcome(&|net, _kept| net.run_for(Duration::from_secs(61))).0,
        Cause::TimedOut
    );
    let (_, detail) = outcome(&|net, request| {
        assert!(net.workers[1].accept(request, &Options::default()).is_err())
    });
    assert!(detail.contains("allow one transport at both"), "{detail}");

    assert!(
        net.workers[1]
            .listen(server)
            .unwrap_err()
            .to_string()
            .contains(&server.to_string())
    );
    assert!(net.workers[1].stop_listening(server) && !net.workers[1].stop_listening(server));
}

#[test]
fn garbage_and_other_versions_are_refused_with_a_cause() {
    let mut net = Net::pair(Transport::Rc);
    let server = listen(&mut net);
    for (sent, words) in [
        (&b"GET / HTTP/1.1\r\n\r\n"[..], "starts with \"GET \""),
        (b"UCTL\x01\x00\x00", "version 1"),
        (b"UCTL\x02\x03\x00\xff\xff\xff", "damaged"),
        (b"UCTL\x02\x05\x00\x03\x00\x00\x00\x00", "who it is"),
    ] {
        let mut stream = TcpStream::connect(server).unwrap();
        stream.write_all(sent).unwrap();
        let (cause, mut answer) = (refusal(&mut net, &stream), Vec::new());
        stream.read_to_end(&mut answer).unwrap();
        assert!(
            cause.contains(words) && answer.ends_with(cause.as_bytes()),
            "{cause}"
        );
    }
    is_served(&mut net, server);
}

#[test]
fn slow_clients_block_nobody_and_are_turned_away() {
    let mut net = Net::new(2, 1, |_, config| config.max_callers = 2);
    let server = listen(&mut net);
    let mut slow = [(); 3].map(|()| TcpStream::connect(server).unwrap());
    slow[2].write_all(b"UCTL\x02\x40").unwrap();
    is_served(&mut net, server);
    assert!(refusal(&mut net, &slow[0]).contains("max_callers"));
    assert!(net.fabric.now() < Duration::from_secs(10));
    for stream in &slow[1..] {
        assert!(refusal(&mut net, stream).contains("caller_timeout"));
    }
}
