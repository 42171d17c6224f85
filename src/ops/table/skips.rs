//! The record of cases that tests leave out because of the device.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;

/// Names the file from which `scripts/test.sh` makes its list of skips.
const SKIPS_PATH: &str = "BURN_TILE_TEST_SKIPS";

/// Returns `is_present`. If that is false, it records that the running test leaves out the cases that need `feature`.
///
/// A test that would have no case left must fail instead, since the harness would count it as passed.
pub fn device_has(feature: impl Display, is_present: bool) -> bool {
    if !is_present {
        let line = format!("{feature}\t{}\n", std::thread::current().name().unwrap_or("a thread with no name"));
        match std::env::var_os(SKIPS_PATH) {
            // Tests append at the same time, and a single write keeps each line whole.
            Some(path) => {
                File::options().create(true).append(true).open(path).unwrap().write_all(line.as_bytes()).unwrap()
            }
            None => eprint!("skipped, since the device has no {line}"),
        }
    }
    is_present
}
