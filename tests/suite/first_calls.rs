//! What a program compiles and tunes before it is warm.

use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::prelude::*;
use cubecl::launched::LaunchedKernels;

use crate::process::installed;
use crate::reference::Host;
use crate::support::{assert_on_tiles, client, launches};

fn encoder() -> impl Fn(usize) -> TensorData {
    let device = Device::default();
    let config = TransformerEncoderConfig::new(16, 32, 2, 1);
    let encoder = config.init(&device).load_record(config.init(&Device::flex()).into_record());
    move |length| encoder.forward(TransformerEncoderInput::new(Host::integers([1, length, 16], 1).upload())).into_data()
}

#[test]
fn an_encoders_first_call_sets_off_no_tuning() {
    installed(&[], || {
        crate::support::pass_self_checks();
        let encode = encoder();
        let [first, second] = [(); 2].map(|()| launches(|| encode(6)).1.len());
        let report = burn_tile::report();
        assert!(first == second && report.rows().iter().all(|row| row.plan.is_some()), "{first}, {second}: {report}");
    });
}

#[test]
fn after_warming_up_no_length_needs_another_kernel() {
    installed(&[], || {
        let (encode, warming) = (encoder(), LaunchedKernels::new());
        burn_tile::warm_up(&Device::default(), 17..=32, &encode).unwrap();
        let (compiled, serving) = (warming.finish(), LaunchedKernels::new());
        (17..=32).for_each(|length| drop(encode(length)));
        let needed = serving.finish();
        assert!(!needed.is_empty() && needed.iter().all(|kernel| compiled.contains(kernel)));
    });
}

#[test]
fn ragged_sizes_share_their_kernels_on_a_cpu() {
    installed(&[("BURN_TILE_TUNE", "off")], || {
        let launched = LaunchedKernels::new();
        for [k, n] in [32, 31, 30].into_iter().flat_map(|k| [32, 31, 30].map(|n| [k, n])) {
            let (lhs, rhs) = (Host::integers([8, k], 1), Host::integers([k, n], 2));
            lhs.matmul(&rhs).assert_is(lhs.upload().matmul(rhs.upload()));
        }
        assert_on_tiles(9);
        let is_gpu = client().properties().identity.physical.is_some();
        assert!(launched.finish().len() <= if is_gpu { 9 } else { 3 });
    });
}
