//! Folds: the terms along `k` of each row become one tally, which is then written, or used to rewrite the row.
//!
//! A fold's space has rows along `n`, and `m` and `batch` of 1. It is cut, scheduled and merged by
//! the same plans as a product.

mod finish;
mod kernel;
mod launch;
mod tally;
mod view;

pub use finish::{Finish, Marks};
pub use kernel::{Pass, Spot, count_from};
pub use launch::{FoldLaunch, Folding, Totals};
pub use tally::{Fold, Tally};
pub use view::{Dense, Held, Lanes, Source, Terms, View};
