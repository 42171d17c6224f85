//! What a client sends. Burn caches graphs by an operation's name, so everything that varies is in its scalars.

use burn_ir::ScalarIr;
use serde::{Deserialize, Serialize};

use crate::ops::call::Call;

/// Takes nothing, and gives the server's [`VERSION`], or 0 where it runs no tile kernels.
pub const GREETING: &str = "burn_tile::greeting";
/// Takes a [`Request`].
pub const REQUEST: &str = "burn_tile::request";
/// Raise it when a request or a [`Call`] changes its meaning.
pub const VERSION: u16 = 2;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Matmul,
    Accumulate,
    /// Any labels are the last input.
    Call(Call),
}

impl Request {
    /// JSON, eight bytes a scalar, padded with spaces.
    pub fn to_scalars(&self) -> Vec<ScalarIr> {
        let mut text = serde_json::to_vec(self).expect("a request is plain data");
        text.resize(text.len().next_multiple_of(8), b' ');
        text.as_chunks().0.iter().map(|word| ScalarIr::UInt(u64::from_le_bytes(*word))).collect()
    }

    pub fn from_scalars(scalars: &[ScalarIr]) -> serde_json::Result<Self> {
        serde_json::from_slice(&scalars.iter().flat_map(|word| word.elem::<u64>().to_le_bytes()).collect::<Vec<_>>())
    }
}
