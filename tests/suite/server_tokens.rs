//! The example server's token, and how the examples' clients find it. Every server here is on loopback.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use burn::prelude::*;
use burn::server::{RemoteServer, TokenAuthorizer, WebSocketTransport};
use burn_tile_examples::devices::token::{Token, VARIABLE};
use burn_tile_examples::{devices, server};
use clap::Parser;

use crate::process::{Cache, FORCED, as_child};

/// Runs `body` in a process with an empty home folder, and `named` for the token's file.
fn at_home(named: &str, body: impl FnOnce()) {
    as_child(|_| {
        body();
        String::new()
    });
    let cache = Cache::new();
    let home = cache.path().to_str().unwrap();
    cache.run("", &[FORCED[0], FORCED[1], ("HOME", home), ("XDG_DATA_HOME", home), (VARIABLE, named)]);
}

fn run_example(flags: &[&str]) -> anyhow::Result<()> {
    server::run(&server::Arguments::parse_from(["server"].iter().chain(flags)))
}

/// The example's URL and its token's file, whose name has the port.
fn start_example() -> (String, PathBuf) {
    let server = thread::spawn(|| run_example(&["--listen", "127.0.0.1:0"]).unwrap());
    let folder = dirs::data_local_dir().unwrap().join("burn-tile");
    while !server.is_finished() {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let name = entry.file_name().into_string().unwrap();
            if let Some(port) = name.strip_prefix("server-").and_then(|rest| rest.strip_suffix(".token")) {
                return (format!("ws://127.0.0.1:{port}"), entry.path());
            }
        }
        thread::sleep(Duration::from_millis(20));
    }
    panic!("the server stopped");
}

fn serve_flex(listener: TcpListener) {
    let token = Token::for_server(listener.local_addr().unwrap().port()).unwrap();
    let server = RemoteServer::new([Device::flex()]).with_authorizer(TokenAuthorizer::new(token.secret).unwrap());
    thread::spawn(move || server.serve(WebSocketTransport::from_listener(listener)).unwrap());
}

fn listen() -> (String, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (format!("ws://{}", listener.local_addr().unwrap()), listener)
}

#[track_caller]
fn assert_served(url: &str) -> Device {
    let device = devices::open(&[url.into()]).unwrap().remove(0);
    assert_eq!((Tensor::<1>::from_floats([2.0], &device) * 3.0).into_scalar::<f32>(), 6.0);
    device
}

#[track_caller]
fn assert_refused<T>(outcome: anyhow::Result<T>, parts: &[&str]) {
    let message = format!("{:#}", outcome.err().expect("it is refused"));
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn the_example_serves_only_a_client_with_its_token() {
    at_home("", || {
        let (url, file) = start_example();
        let (aside, open) = (file.with_extension("aside"), || devices::open(std::slice::from_ref(&url)));
        // The server has read its file once it answers.
        let stranger = Device::remote_options(&burn::remote::RemoteHost::websocket(&url)).init();
        assert!(matches!(stranger, Err(burn::remote::ConnectError::Unauthorized)), "{stranger:?}");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);

        fs::copy(&file, &aside).unwrap();
        fs::write(&file, "a guess").unwrap();
        assert_refused(open(), &["refused the token in", file.to_str().unwrap(), VARIABLE]);
        fs::remove_file(&file).unwrap();
        assert_refused(open(), &["asks for a token", VARIABLE]);
        fs::rename(aside, &file).unwrap();
        burn_tile::ops::remote::attach(&assert_served(&url)).unwrap();
    });
}

#[test]
fn a_client_may_start_before_the_token_is_written() {
    at_home("", || {
        let (url, listener) = listen();
        let client = thread::spawn(move || assert_served(&url));
        thread::sleep(Duration::from_millis(500));
        serve_flex(listener);
        client.join().unwrap();
    });
}

#[test]
fn two_servers_have_a_token_each_and_a_restart_keeps_it() {
    at_home("", || {
        let servers = [listen(), listen()].map(|(url, listener)| {
            let port = listener.local_addr().unwrap().port();
            serve_flex(listener);
            (url, port)
        });
        let [first, second] = servers.map(|(url, port)| {
            assert_served(&url);
            let secret = Token::for_client(&url).unwrap().unwrap().secret;
            assert_eq!(Token::for_server(port).unwrap().secret, secret);
            secret
        });
        assert!(first != second && first.len() == 64);
    });
}

#[test]
fn servers_that_start_at_once_agree_on_a_named_file() {
    at_home("shared.token", || {
        let starts = [1, 2, 3, 4].map(|port| thread::spawn(move || Token::for_server(port).unwrap().secret));
        for secret in starts.map(|start| start.join().unwrap()) {
            assert_eq!(secret, fs::read_to_string("shared.token").unwrap().trim());
        }
    });
}

/// Nothing is dialled: it only asks which token would be sent.
#[test]
fn a_token_is_offered_to_no_other_host_or_port() {
    at_home("", || {
        let secret = Token::for_server(3000).unwrap().secret;
        let offered = |host| Token::for_client(&format!("ws://{host}")).unwrap().map(|token| token.secret);
        for host in ["127.0.0.1:3000", "localhost:3000/", "[::1]:3000", "0.0.0.0:3000"] {
            assert_eq!(offered(host).as_ref(), Some(&secret), "{host}");
        }
        let others = ["127.0.0.1:3001", "192.0.2.1:3000", "localhost.invalid:3000", "localhost:3000@gpu.invalid:3000"];
        for host in others {
            assert_eq!(offered(host), None, "{host}");
        }
    });
}

#[test]
fn a_named_file_goes_to_any_host_unless_it_is_missing_loose_or_empty() {
    at_home("copy.token", || {
        let offered = || Token::for_client("ws://gpu.invalid:3000");
        assert_refused(offered(), &["copy.token", "No such file"]);
        fs::write("copy.token", "secret\r\n").unwrap();
        fs::set_permissions("copy.token", Permissions::from_mode(0o644)).unwrap();
        assert_refused(offered(), &["copy.token", "mode 644", "chmod 600"]);
        assert_refused(Token::for_server(3000), &["copy.token", "mode 644"]);

        fs::set_permissions("copy.token", Permissions::from_mode(0o600)).unwrap();
        assert_eq!(offered().unwrap().unwrap().secret, "secret");
        let (url, listener) = listen();
        serve_flex(listener);
        assert_served(&url);
        fs::write("copy.token", "\n").unwrap();
        assert_refused(Token::for_server(3000), &["copy.token", "empty"]);
    });
}

#[test]
fn the_example_names_a_flag_that_it_cannot_follow() {
    at_home("", || {
        let (url, listener) = listen();
        assert_refused(run_example(&["--device", &url]), &["--device ws://", "cannot be served"]);
        assert_refused(run_example(&["--device", "flex"]), &["--device flex", "cannot be served"]);
        let taken = listener.local_addr().unwrap().to_string();
        assert_refused(run_example(&["--listen", &taken]), &["cannot listen on", &taken]);
    });
}
