//! The table's large samples at WebGPU's guaranteed limits, with no browser.

pub mod device;

use std::collections::BTreeMap;

use burn::prelude::*;
use burn_tile::ops::table;
use cubecl::future::block_on;

use crate::process::{WEBGPU, installed};
use crate::support::client;

fn assert_half_of_the_samples(nth: usize) {
    assert_eq!(client().properties().hardware.max_bindings, 7);
    let (samples, mut faults) = (table::large(), Vec::new());
    for sample in samples.chunks(samples.len().div_ceil(2)).nth(nth).unwrap() {
        let expected = block_on(sample.values(&Device::flex())).unwrap();
        let outcome = block_on(sample.on_tiles(&Device::default())).and_then(|it| table::compare(&it, &expected));
        faults.extend(outcome.err().map(|cause| format!("{}: {cause}", sample.name)));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    let report = burn_tile::report();
    assert!(report.rows().iter().filter_map(|it| it.plan).any(|it| it.to_string().contains("workspace")), "{report}");
}

#[test]
fn the_first_samples_keep_to_the_limits_and_are_still_split() {
    installed(WEBGPU, || assert_half_of_the_samples(0));
}

#[test]
fn the_other_samples_keep_to_the_limits_and_are_still_split() {
    installed(WEBGPU, || assert_half_of_the_samples(1));
}

#[test]
#[ignore = "it tests nothing, and is how `scripts/dev/check-browser.sh` gets the host's values"]
fn write_the_hosts_values() {
    let values: BTreeMap<_, _> =
        table::large().iter().map(|it| (it.name, block_on(it.values(&Device::flex())).unwrap())).collect();
    std::fs::write(std::env::var("BURN_TILE_HOST_VALUES").unwrap(), serde_json::to_vec(&values).unwrap()).unwrap();
}
