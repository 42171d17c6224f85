//! The custom ops on a `burn-remote` server.
//!
//! A server that has called [`install`](crate::install) already runs Burn's own operations on tile kernels. For the
//! custom ops to run fused there too, it registers [`handlers`], and the client calls [`attach`].
//!
//! ```no_run
//! use burn::prelude::*;
//! use burn::remote::RemoteHost;
//! use burn::server::{RemoteServer, WebSocketTransport};
//! use burn_tile::ops::remote;
//!
//! fn server() -> anyhow::Result<()> {
//!     burn_tile::install()?;
//!     let transport = WebSocketTransport::from_listener(std::net::TcpListener::bind("127.0.0.1:3000")?);
//!     Ok(RemoteServer::new([Device::default()]).with_custom_ops(remote::handlers()).serve(transport)?)
//! }
//!
//! fn client() -> anyhow::Result<Device> {
//!     let device = Device::remote_options(&RemoteHost::websocket("ws://127.0.0.1:3000")).init()?;
//!     remote::attach(&device)?;
//!     Ok(device)
//! }
//! ```

mod client;
mod server;
mod wire;

pub use client::attach;
pub(super) use client::is_attached;
pub use server::handlers;
