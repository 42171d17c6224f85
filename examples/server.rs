//! A `burn-remote` server whose clients' models run on tile kernels.

mod devices;

use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;

use anyhow::{Context, Result};
use burn::server::{RemoteServer, WebSocketTransport};
use clap::Parser;

/// Serves this machine's devices over WebSocket, on tile kernels. Ctrl-C stops it and prints the report.
#[derive(Parser)]
struct Arguments {
    /// Anyone who can reach this address can use the devices, and the traffic is not encrypted
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    #[arg(long, help = devices::HELP)]
    device: Vec<String>,
}

fn main() -> ExitCode {
    let outcome = run(&Arguments::parse());
    outcome.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(Arguments { listen, device }: &Arguments) -> Result<()> {
    burn_tile::install()?;

    let server = RemoteServer::new(devices::open(device)?).with_custom_ops(burn_tile::ops::remote::handlers());
    let listener = TcpListener::bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
    println!("serving on ws://{}", listener.local_addr()?);
    server.serve(WebSocketTransport::from_listener(listener))?;
    println!("{}", burn_tile::report());
    Ok(())
}
