//! Each operation's device code. A convolution is the product's kernel under other projections; most others
//! are passes of a row reduction.

pub mod activation;
pub mod attention;
pub mod convolution;
pub mod copy;
pub mod custom;
pub mod dropout;
pub mod element_wise;
pub mod formula;
pub mod indexed;
pub mod loss;
#[cfg(not(target_family = "wasm"))]
pub mod math_library;
pub mod matmul;
pub mod max_pool;
pub mod positions;
pub mod reduce;
pub mod resizing;
pub mod top_k;

use crate::tune::Family;

/// The families whose instructions and loaders have self-checks.
pub const CHECKED: [&dyn Family; 3] =
    [&matmul::ProductFamily::AnyLoad, &matmul::Fp8Family::ANY, &attention::AttentionFamily::ANY];
