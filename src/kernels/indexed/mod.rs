//! Work that follows indices on the device: sorting them into groups, and adding rows where they point.

mod groups;
mod keys;
mod scatter;
mod sort;
#[cfg(test)]
mod tests;
mod to_rows;

pub use groups::starts_of_sizes;
pub use keys::Indices;
pub use scatter::ScatterAdd;
pub use sort::Sorted;
pub use to_rows::{ToRows, ToRowsLaunch};
