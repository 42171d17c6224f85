//! What a program compiles and tunes before it is warm.

use std::fs;

use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::prelude::*;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::launched::LaunchedKernels;
use cubecl_environment::persistence::{Namespace, Store, StoreOptions};

use crate::process::{Cache, as_child, installed};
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
fn compiled_kernels_are_kept_unless_the_user_has_decided() {
    as_child(|role| {
        if role == "set in code" {
            CubeClRuntimeConfig::set(CubeClRuntimeConfig::from_current_dir());
        }
        burn_tile::install().unwrap();
        let x = Host::integers([3, 3], 1);
        x.matmul(&x).assert_is(x.upload().matmul(x.upload()));
        let kernels = cubecl::environment::namespaces().into_iter().filter(|it| !it.namespace.starts_with("burn-tile"));
        kernels
            .filter(|it| it.namespace.contains("spirv") || it.namespace.contains("ptx"))
            .any(|it| it.entries > 0)
            .to_string()
    });
    assert_eq!(Cache::new().run("", &[]).answer, "true");
    assert_eq!(Cache::new().run("set in code", &[]).answer, "false");
    for (file, prefix) in [("cubecl.toml", ""), ("burn.toml", "cubecl.")] {
        let cache = Cache::new();
        fs::remove_file(cache.path().join("cubecl.toml")).unwrap();
        fs::write(
            cache.path().join(file),
            format!("{prefix}environment.path = \"local\"\n{prefix}compilation.cache = false\n"),
        )
        .unwrap();
        assert_eq!(cache.run("", &[]).answer, "false", "{file}");
    }
}

#[test]
fn kernels_of_old_builds_do_not_pile_up() {
    as_child(|role| {
        burn_tile::install().unwrap();
        let open =
            |name: &str| Store::<u32, String>::new(StoreOptions::new().storage(Namespace::from(name.to_string())));
        if role == "fill" {
            let mut kernels = open("vulkan/0.1/old");
            (0..130).for_each(|key| kernels.insert(key, "k".repeat(1 << 20)).unwrap());
            open("burn-tile/other").insert(0, "a plan".into()).unwrap();
        }
        format!("{:?}", ["vulkan/0.1/old", "burn-tile/other"].map(|name| open(name).len()))
    });
    let cache = Cache::new();
    assert_eq!(["fill", ""].map(|role| cache.run(role, &[]).answer), ["[130, 1]", "[0, 1]"]);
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

/// The two differ only in an argument that CubeCL's own hash would leave out.
#[test]
fn the_cache_does_not_take_a_sums_kernel_for_a_means() {
    installed(&[("BURN_TILE_TUNE", "off")], || {
        let x = Host::from_fn([64, 8], |_| 3.0).upload();
        Host::from_fn([1, 8], |_| 192.0).assert_is(x.clone().sum_dim(0));
        Host::from_fn([1, 8], |_| 3.0).assert_is(x.mean_dim(0));
        assert_eq!(burn_tile::report().tile_launches(), 2);
    });
}
