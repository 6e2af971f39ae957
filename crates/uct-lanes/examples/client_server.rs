//! A client connects to a server's socket, and has a short and a long text put in capitals.
//!
//! It runs on the emulator, or on the device in `UCT_DEVICE`.

use std::net::SocketAddr;

use uct_lanes::{Buffer, Close, Config, Event, Options, Worker};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn serve(mut worker: Worker) -> Result<()> {
    worker.recv_tag(0, 0, Buffer::zeroed(1 << 20), 0)?;
    loop {
        match worker.wait(None)? {
            Some(Event::Request(request)) => _ = worker.accept(request, &Options::default())?,
            Some(Event::Done(done)) => {
                let (client, tag) = (done.endpoint.ok_or("canceled")?, done.value);
                let text = done.into_buffer()?;
                worker.send_tag(client, tag, &text.to_ascii_uppercase())?;
                worker.recv_tag(0, 0, text, 0)?;
            }
            Some(Event::Closed { .. }) => return Ok(()),
            other => return Err(format!("{other:?}").into()),
        }
    }
}

fn finish(worker: &mut Worker) -> Result<Buffer> {
    match worker.wait(None)? {
        Some(Event::Done(done)) => Ok(done.into_buffer()?),
        other => Err(format!("{other:?}").into()),
    }
}

fn ask(mut worker: Worker, server: SocketAddr) -> Result<()> {
    let server = worker.connect_socket(server, &Options::default())?;
    for text in ["hello".into(), "hello ".repeat(100_000)] {
        worker.send_tag(server, 7, text.as_bytes())?;
        worker.recv_tag(7, u64::MAX, Buffer::zeroed(text.len()), 0)?;
        assert_eq!(*finish(&mut worker)?, *text.to_uppercase().as_bytes());
    }
    println!("{}", worker.query(server)?);
    worker.close(server, Close::Flush, 0)?;
    finish(&mut worker).map(drop)
}

fn main() -> Result<()> {
    let device = std::env::var("UCT_DEVICE").unwrap_or("emu".into());
    let (devices, config) = ([uct::Device::open(&device)?], Config::default());
    let mut server = Worker::open(&devices, &config)?;
    let address = server.listen("127.0.0.1:0".parse()?)?;
    let serving = std::thread::spawn(move || serve(server));
    ask(Worker::open(&devices, &config)?, address)?;
    serving.join().expect("the server panicked")
}
