//! A `burn-remote` server whose clients' models run on tile kernels.

use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result, bail};
use burn::server::{RemoteServer, TokenAuthorizer, WebSocketTransport};
use clap::Parser;

use crate::devices;
use crate::devices::token::Token;

/// Serves this machine's devices over WebSocket, on tile kernels. Ctrl-C stops it and prints the report.
///
/// Clients must present a token, which it keeps in a file that only you can read. Your examples on this machine find
/// it there. On another, BURN_TILE_TOKEN_FILE names a copy. The variable also gives the server another file.
#[derive(Parser)]
pub struct Arguments {
    /// The traffic is not encrypted, so anyone who can watch it can learn the token
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// A backend, with #N for its Nth device, such as vulkan#1. Repeat it for several
    #[arg(long)]
    device: Vec<String>,
}

pub fn run(Arguments { listen, device }: &Arguments) -> Result<()> {
    burn_tile::cache_kernels();
    burn_tile::install()?;

    if let Some(name) = device.iter().find(|name| name.starts_with("ws://") || name.starts_with("flex")) {
        bail!("--device {name} cannot be served: it is not one of this machine's devices that run tile kernels");
    }
    let devices = devices::open(device)?;
    let listener = TcpListener::bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
    let address = listener.local_addr()?;
    let token = Token::for_server(address.port())?;
    let server = RemoteServer::new(devices)
        .with_authorizer(TokenAuthorizer::new(token.secret)?)
        .with_custom_ops(burn_tile::ops::remote::handlers());
    println!("serving on ws://{address}, to clients with the token in {}", token.path.display());
    server.serve(WebSocketTransport::from_listener(listener))?;
    println!("{}", burn_tile::report());
    Ok(())
}
