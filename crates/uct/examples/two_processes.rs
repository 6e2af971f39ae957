//! A client and an echo server in two processes. They exchange addresses over TCP, and then talk
//! through their adapters.
//!
//! ```sh
//! two_processes server 0.0.0.0:7471 dc_mlx5    # on node1
//! two_processes client node1:7471 dc_mlx5      # on node2
//! ```
//!
//! Each opens the device in `UCT_DEVICE`, or else `mlx5_0:1`. The device `emu` reaches only its own
//! process, so with no adapter put both under one launcher:
//!
//! ```sh
//! cargo build --workspace && cargo build -p uct --example two_processes
//! PATH=$PWD/target/debug:$PWD/target/debug/examples:$PATH mlx5-emu run -- sh -c \
//!     'two_processes server 127.0.0.1:7471 & sleep 1; two_processes client 127.0.0.1:7471; wait'
//! ```

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use uct::{AmId, AnyIface, FnHandler, Iface, Pairing, PendingMessages};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ID: AmId = AmId::new(0).unwrap();
const MESSAGES: usize = 1000;
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let device = std::env::var("UCT_DEVICE").unwrap_or("mlx5_0:1".into());
    let open = |transport: &[&str]| uct::open(&device, transport.first().unwrap_or(&"rc_mlx5"));
    match args[..] {
        ["server", at, ref rest @ ..] => server(open(rest)?, TcpListener::bind(at)?.accept()?.0),
        ["client", at, ref rest @ ..] => client(open(rest)?, TcpStream::connect(at)?),
        _ => Err("usage: two_processes server|client HOST:PORT [TRANSPORT]".into()),
    }
}

fn server(mut iface: AnyIface, mut socket: TcpStream) -> Result<()> {
    // The server connects before it answers, so the client can send as soon as it has connected.
    let (pairing, address) = Pairing::start(&mut iface)?;
    let client = pairing.finish(&mut iface, &receive(&mut socket)?)?;
    send(&mut socket, &address)?;

    let (replies, mut served) = (PendingMessages::new(MESSAGES), 0);
    let mut echo = FnHandler::new().on_request(&replies, |reply, request| {
        served += 1;
        reply.send(client, ID, request.data())
    });
    socket.set_nonblocking(true)?;
    while !is_closed(&mut socket)? {
        if echo.progress(&mut iface)? == 0 {
            std::thread::yield_now();
        }
    }
    iface.shutdown(&mut echo, SHUTDOWN_TIMEOUT)?;
    echo.check()?;
    println!("served {served} requests");
    Ok(())
}

fn client(mut iface: AnyIface, mut socket: TcpStream) -> Result<()> {
    let (pairing, address) = Pairing::start(&mut iface)?;
    send(&mut socket, &address)?;
    let server = pairing.finish(&mut iface, &receive(&mut socket)?)?;

    let requests = Vec::from_iter((0..MESSAGES).map(|n| format!("request {n}").into_bytes()));
    let pending = PendingMessages::new(MESSAGES);
    for request in &requests {
        pending.send(&mut iface, server, ID, request)?;
    }
    let mut replies = Vec::new();
    socket.set_nonblocking(true)?;
    while replies.len() < MESSAGES {
        let handler = FnHandler::new().on_am(|reply| replies.push(reply.data().to_vec()));
        if handler.pending(&pending).progress(&mut iface)? == 0 {
            // An interface learns of a peer's death only when it sends, and the socket at once.
            if is_closed(&mut socket)? {
                return Err("the server has left".into());
            }
            std::thread::yield_now();
        }
    }
    assert_eq!(replies, requests);

    // This waits until all that was sent has arrived, and acknowledges all that was received. The
    // socket closes after it, which tells the server to shut down too.
    let mut handler = FnHandler::new();
    iface.shutdown(&mut handler, SHUTDOWN_TIMEOUT)?;
    handler.check()?;
    println!("{MESSAGES} replies, all in order");
    Ok(())
}

/// Sends a 16-bit length and then `bytes`.
fn send(socket: &mut TcpStream, bytes: &[u8]) -> Result<()> {
    let len = u16::try_from(bytes.len())?.to_le_bytes();
    Ok(socket.write_all(&[&len, bytes].concat())?)
}

fn receive(socket: &mut TcpStream) -> Result<Vec<u8>> {
    let mut len = [0; 2];
    socket.read_exact(&mut len)?;
    let mut bytes = vec![0; u16::from_le_bytes(len).into()];
    socket.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Whether the other process has closed a non-blocking socket.
fn is_closed(socket: &mut TcpStream) -> Result<bool> {
    match socket.read(&mut [0]) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
        read => Ok(read? == 0),
    }
}
