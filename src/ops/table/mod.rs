//! Each op, described once with its samples. The test suite, the browser check and the machine-code check walk this
//! table. It is no part of the crate's API.

#[cfg(test)]
pub(crate) mod bare;
mod entries;
mod large;
mod sample;
mod skips;
#[cfg(test)]
mod tests;
mod weighted_gram;

pub use large::{Noise, calls_on_tiles, compare};
pub use sample::{Door, Entry, LargeSample, RowSample, SMALL, SmallSample, Supplier, Terms};
pub use skips::device_has;

pub fn entries() -> impl Iterator<Item = &'static Entry> + Clone {
    entries::BY_SUBJECT.iter().copied().flatten()
}

pub fn small(door: Door) -> impl Iterator<Item = &'static SmallSample> {
    entries().flat_map(|entry| entry.small).filter(move |sample| sample.door == door)
}

pub fn large() -> Vec<&'static LargeSample> {
    entries().flat_map(|entry| entry.large).collect()
}
