//! The custom ops on a `burn-remote` server.
//!
//! A server that has called [`install`](crate::install) already runs Burn's own operations on tile kernels. For the
//! custom ops to run fused there too, it registers [`handlers`], and the client calls [`attach`].
//!
//! ```no_run
//! use burn::prelude::*;
//! use burn::remote::RemoteHost;
//! use burn::server::{RemoteServer, TokenAuthorizer, WebSocketTransport};
//! use burn_tile::ops::remote;
//!
//! fn server(token: &str) -> anyhow::Result<()> {
//!     burn_tile::install()?;
//!     let transport = WebSocketTransport::from_listener(std::net::TcpListener::bind("127.0.0.1:3000")?);
//!     let server = RemoteServer::new([Device::default()]).with_authorizer(TokenAuthorizer::new(token)?);
//!     Ok(server.with_custom_ops(remote::handlers()).serve(transport)?)
//! }
//!
//! fn client(token: &str) -> anyhow::Result<Device> {
//!     let host = RemoteHost::websocket("ws://127.0.0.1:3000").with_credential(token);
//!     let device = Device::remote_options(&host).init()?;
//!     remote::attach(&device)?;
//!     Ok(device)
//! }
//! ```

use std::sync::Arc;

use burn_cubecl::Cube;
use burn_router::CustomOpRegistry;
use serde::Deserialize;

pub use super::dispatch::remote::attach;
use super::dispatch::{Op, server};
use super::{
    attention, blocks, cache, convolution, experts, gated, grouped, linear, lora, loss, matmul, norm, packed, pooling,
    projections, rotary, softmax,
};

/// The server's side of the custom ops, for `RemoteServer::with_custom_ops`. Register any of your own in it.
///
/// Each request goes through the checks that a client runs, and a bad one gives an error to whoever reads its result.
/// Burn's own operations have no such checks, so give the server an authorizer too.
pub fn handlers() -> CustomOpRegistry<Cube> {
    server::handlers::<Known>()
}

macro_rules! known {
    ($($module:ident::$op:ident),+ $(,)?) => {
        /// The ops that a server runs.
        #[derive(Deserialize)]
        #[serde(tag = "op")]
        enum Known {
            $($op($module::$op)),+
        }

        impl From<Known> for Arc<dyn Op> {
            fn from(known: Known) -> Self {
                match known {
                    $(Known::$op(op) => Arc::new(op)),+
                }
            }
        }
    };
}

known![
    attention::Attend,
    blocks::BlockLinear,
    cache::Append,
    convolution::Convolve,
    experts::GatedExperts,
    gated::Gated,
    gated::Gate,
    grouped::GroupedMatmul,
    linear::Linear,
    lora::Lora,
    loss::CrossEntropy,
    loss::LinearCrossEntropy,
    matmul::Accumulate,
    matmul::Matmul,
    norm::Normalise,
    packed::Pack,
    packed::PackedLinear,
    packed::Unpack,
    pooling::MaskedMean,
    projections::Projections,
    rotary::Rotary,
    softmax::Softmax,
];
