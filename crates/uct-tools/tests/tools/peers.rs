//! The control connection with a peer that is absent, is something else, or cannot run the test.
//! Tests that succeed need one fabric under two processes, so they are in `cargo xtask interop`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, ChildStderr, Output, Stdio};

use crate::{PERFTEST, assert_refused, tool};

struct Server {
    child: Child,
    messages: BufReader<ChildStderr>,
    port: u16,
}

impl Server {
    fn start(words: &str, vars: &[(&str, &str)]) -> Server {
        let mut command = tool(PERFTEST, &format!("-d emu --listen 127.0.0.1 -p 0 {words}"));
        command.envs(vars.iter().copied()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (mut messages, mut line) =
            (BufReader::new(child.stderr.take().unwrap()), String::new());
        while !line.starts_with("waiting") {
            line.clear();
            assert_ne!(
                messages.read_line(&mut line).unwrap(),
                0,
                "it never listened"
            );
        }
        let port = line
            .trim()
            .rsplit(':')
            .next()
            .unwrap()
            .parse()
            .expect(&line);
        Server {
            child,
            messages,
            port,
        }
    }

    /// Sends `bytes`, and keeps the connection until the server has had enough.
    fn after(self, bytes: &[u8]) -> Output {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        stream.write_all(bytes).unwrap();
        self.output()
    }

    fn output(mut self) -> Output {
        let mut stderr = Vec::new();
        self.messages.read_to_end(&mut stderr).unwrap();
        Output {
            status: self.child.wait().unwrap(),
            stdout: Vec::new(),
            stderr,
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn client(port: u16, words: &str) -> Output {
    tool(
        PERFTEST,
        &format!("-d emu -t am_bw -p {port} {words} 127.0.0.1"),
    )
    .output()
    .unwrap()
}

fn listener() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

#[test]
fn a_client_learns_why_its_server_refuses() {
    let server = Server::start("", &[("UCX_RC_SEG_SIZE", "1k")]);
    let output = client(server.port, "-s 4000");
    assert_refused(&output, &["the other end failed", "cannot move 4000 bytes"]);
    assert_refused(&server.output(), &["cannot move 4000 bytes"]);
}

#[test]
fn the_built_in_emulator_does_not_reach_another_process() {
    let server = Server::start("", &[]);
    assert_refused(&client(server.port, ""), &["mlx5-emu run"]);
    assert_refused(&server.output(), &["mlx5-emu run"]);
}

#[test]
fn ucx_at_only_one_end_is_pointed_out() {
    for (server_words, client_words) in [("--ucx", ""), ("", "--ucx")] {
        let server = Server::start(server_words, &[]);
        assert_refused(&client(server.port, client_words), &["--ucx"]);
        assert_refused(&server.output(), &["--ucx"]);
    }
}

#[test]
fn a_server_gives_up_on_a_stranger() {
    let cases: &[(&str, &[u8], &str)] = &[
        (
            "",
            b"GET / HTTP/1.1\r\nHost: a\r\n\r\n",
            "does not speak as uct-perftest",
        ),
        ("", b"uct-perftest 99\n", "another version"),
        ("", b"uct-perftest 01\n\x02\0\0\0\0\0\0\0{}", "same version"),
        (
            "",
            b"uct-perftest 01\n\xff\xff\xff\xff\xff\xff\xff\xff",
            "out of turn",
        ),
        ("--timeout 0.3", b"", "did not answer"),
        // The parameters of older releases of UCX are shorter.
        ("--timeout 0.3 --ucx", &[0; 240], "UCX 1.22"),
        ("--ucx", &[1; 700], "UCX 1.22"),
    ];
    for (words, bytes, phrase) in cases {
        assert_refused(&Server::start(words, &[]).after(bytes), &[phrase]);
    }
}

#[test]
fn a_client_gives_up_on_a_silent_server() {
    let (_listener, port) = listener();
    assert_refused(&client(port, "--timeout 0.3"), &["did not answer", "--ucx"]);
    assert_refused(
        &client(port, "--timeout 0.3 --ucx"),
        &["did not answer", "UCX 1.22"],
    );
}

#[test]
fn a_port_without_a_server_or_with_another_is_named() {
    let (listener, port) = listener();
    let second = tool(PERFTEST, &format!("-d emu --listen 127.0.0.1 -p {port}")).output();
    assert_refused(&second.unwrap(), &[&port.to_string(), "-p"]);

    // The near end of a connection holds a port on which nothing listens.
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let closed = near.local_addr().unwrap().port();
    assert_refused(
        &client(closed, "--timeout 0.3"),
        &[&closed.to_string(), "start the server"],
    );
}
