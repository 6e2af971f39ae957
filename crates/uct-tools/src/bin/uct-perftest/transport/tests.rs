//! A client and a server in two threads, which can be made to disagree.

use std::net::{TcpListener, TcpStream};

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::catalog::Test;
use crate::control::Control;
use crate::meter::Meter;
use crate::options::Options;
use crate::spec::{Role, Spec};
use crate::workload::{Host, Workload};

fn spec(test: Test, seed: u64) -> Spec {
    Spec {
        test,
        transport: "rc_mlx5".into(),
        layout: None,
        size: 8,
        iterations: 20,
        warmup: 0,
        outstanding: test.default_outstanding(),
        window: 4,
        batch: 1,
        verify: true,
        seed,
    }
}

fn run_end(stream: TcpStream, role: Role, mut spec: Spec) -> Result<()> {
    let options = Options::parse_from(["uct-perftest", "-d", "emu"]);
    let host = Host::open(&options)?;
    let mut test = super::open(&host, &mut spec, role)?;
    Control::new(stream, role, &options)?.explaining_failure(|control| {
        test.connect(control)?;
        test.run(control, spec.iterations, &mut Meter::new(&spec, role)?)?;
        test.disconnect(control)
    })
}

fn run_both(client: Spec, server: Spec) -> [Result<()>; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let far = listener.accept().unwrap().0;
    let server = std::thread::spawn(|| run_end(far, Role::Server, server));
    [run_end(near, Role::Client, client), server.join().unwrap()]
}

#[test]
fn every_test_passes_the_right_data_and_fails_both_ends_on_other_data() {
    for &test in Test::value_variants() {
        for end in run_both(spec(test, 1), spec(test, 1)) {
            end.unwrap_or_else(|error| panic!("{test}: {error:#}"));
        }
        for end in run_both(spec(test, 1), spec(test, 2)) {
            let message = end.expect_err(&test.to_string()).to_string();
            assert!(message.contains("verification failed"), "{test}: {message}");
        }
    }
}
