//! Each operation's device code. A convolution is the product's kernel under other projections; most others
//! are passes of a row reduction.

pub mod activation;
pub mod convolution;
pub mod copy;
pub mod custom;
pub mod loss;
pub mod matmul;
pub mod norm;
pub mod reduce;
pub mod softmax;
