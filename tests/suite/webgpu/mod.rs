//! Every family at WebGPU's guaranteed limits, with no browser.

pub mod device;
#[path = "../../../web/src/families.rs"]
mod families;

use std::collections::BTreeMap;

use burn::prelude::*;
use cubecl::future::block_on;
use families::FAMILIES;

use crate::process::{WEBGPU, installed};
use crate::support::client;

fn assert_families(families: &[families::Family]) {
    assert_eq!(client().properties().hardware.max_bindings, 7);
    let mut faults = Vec::new();
    for family in families {
        let expected = block_on(family.values(&Device::flex())).unwrap();
        let outcome = block_on(family.on_tiles(&Device::default())).and_then(|it| families::compare(&it, &expected));
        faults.extend(outcome.err().map(|cause| format!("{}: {cause}", family.name)));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    let report = burn_tile::report();
    assert!(report.rows().iter().filter_map(|it| it.plan).any(|it| it.to_string().contains("workspace")), "{report}");
}

#[test]
fn products_and_reductions_keep_to_the_limits_and_are_still_split() {
    installed(WEBGPU, || assert_families(&FAMILIES[..FAMILIES.len() / 2]));
}

#[test]
fn the_other_families_keep_to_the_limits_and_are_still_split() {
    installed(WEBGPU, || assert_families(&FAMILIES[FAMILIES.len() / 2..]));
}

#[test]
#[ignore = "it tests nothing, and is how `scripts/dev/check-browser.sh` gets the host's values"]
fn write_the_hosts_values() {
    let values: BTreeMap<_, _> =
        FAMILIES.iter().map(|it| (it.name, block_on(it.values(&Device::flex())).unwrap())).collect();
    std::fs::write(std::env::var("BURN_TILE_HOST_VALUES").unwrap(), serde_json::to_vec(&values).unwrap()).unwrap();
}
