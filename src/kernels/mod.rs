//! Each operation's device code. Products have a kernel of their own; the others are passes of a fold.

pub mod activation;
pub mod loss;
pub mod matmul;
pub mod norm;
pub mod reduce;
pub mod softmax;
