//! When the self-checks of instructions and loaders run, and what they leave behind.

use burn::prelude::*;

use crate::process::{Cache, ON_CUDA, Outcome, as_child};
use crate::reference::Host;
use crate::support::plans_of;

/// Runs a product that an H100 gives to `mma.sync`, and answers with its plans in the order of their first use.
fn product_in_child() {
    as_child(|role| {
        burn_tile::install().unwrap();
        let (lhs, rhs) = (Host::integers([96, 512], 1), Host::integers([512, 96], 2));
        let (left, right) = (lhs.upload(), rhs.upload());
        let call = || left.clone().matmul(right.clone());
        Device::default().sync().unwrap();
        log::info!(target: "burn_tile", "the device is open");
        if role == "capture" {
            let mut graph = burn::tensor::capture(&Device::default(), call);
            // SAFETY: the operands outlive the graph, and nothing else uses them.
            lhs.matmul(&rhs).assert_is(unsafe { graph.replay() }.clone());
            log::info!(target: "burn_tile", "captured with {:?}", plans_of("matmul"));
        }
        lhs.matmul(&rhs).assert_is(call());
        format!("{:?}", plans_of("matmul"))
    });
}

/// The checks that passed before `mark` in the log, and after it.
fn passes(outcome: &Outcome, mark: &str) -> [usize; 2] {
    <[&str; 2]>::from(outcome.log.split_once(mark).unwrap()).map(|it| it.matches("passed its self-check").count())
}

fn captured_with_mma(outcome: &Outcome) -> bool {
    outcome.log.lines().find(|it| it.contains("captured with")).unwrap().contains("mma")
}

#[test]
fn a_path_is_checked_at_its_first_use_outside_a_capture_and_never_again() {
    product_in_child();
    let cache = Cache::new();
    let first = cache.run("capture", ON_CUDA);
    assert!(matches!(passes(&first, "captured with"), [0, (1..)]), "{}", first.log);
    assert!(!captured_with_mma(&first) && first.answer.contains("mma"), "{}", first.log);
    let second = cache.run("capture", ON_CUDA);
    assert!(passes(&second, "captured with") == [0, 0] && captured_with_mma(&second), "{}", second.log);
}

#[test]
fn a_determinism_mode_checks_every_path_when_the_device_opens_whatever_is_stored() {
    product_in_child();
    let (cache, variables) = (Cache::new(), [("BURN_TILE_DETERMINISM", "repeatable"), ("BURN_DEVICE", "cuda")]);
    let [first, second] = ["capture", ""].map(|role| cache.run(role, &variables));
    assert!(matches!(passes(&first, "the device is open"), [(4..), 0]) && captured_with_mma(&first), "{}", first.log);
    assert_eq!(passes(&second, "the device is open"), passes(&first, "the device is open"));
    assert_eq!(first.answer, second.answer);
}
