//! Row reductions: the terms along `k` of each row become one partial state, which is then written, or used to rewrite the row.
//!
//! A row reduction's space has rows along `n`, and `m` and `batch` of 1. It is cut, scheduled and merged by
//! the same plans as a product.

mod finish;
mod kernel;
mod launch;
mod state;
mod terms;
mod view;

pub use self::launch::*;
pub use finish::*;
pub use kernel::*;
pub use state::*;
pub use terms::*;
pub use view::*;
