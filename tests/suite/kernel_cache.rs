//! CubeCL's cache of compiled kernels, and its settings, which are the program's to choose.

use std::fs;

use burn_std::config::BurnConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::prelude::*;
use cubecl_environment::persistence::{Namespace, Store, StoreOptions};

use crate::process::{Cache, as_child, installed, isolated};
use crate::reference::Host;
use crate::support::{assert_on_tiles, client};

#[cube(launch)]
fn add_or_negate(cells: &mut [f32], addend: &ComptimeOption<f32>) {
    #[comptime]
    match addend {
        ComptimeOption::Some(addend) => cells[0] += *addend,
        ComptimeOption::None => cells[0] = -cells[0],
    }
}

#[test]
fn a_users_kernel_runs_each_of_its_variants() {
    as_child(|role| {
        if role == "cached" {
            burn_tile::cache_kernels();
        }
        burn_tile::install().unwrap();
        let client = client();
        let results = [Some(3.0), None].map(|addend| {
            let cells = client.create_from_slice(f32::as_bytes(&[10.0]));
            // SAFETY: the buffer holds one f32.
            let argument = unsafe { BufferArg::from_raw_parts(cells.clone(), 1) };
            add_or_negate::launch(&client, CubeCount::new_single(), CubeDim::new_single(), argument, addend.into());
            f32::from_bytes(&client.read_one(cells).unwrap())[0]
        });
        format!("{results:?}")
    });
    // The third run shows that the cache does confuse them, and the last that its entries are then left unread.
    let cache = Cache::new();
    let answers = ["", "", "cached", ""].map(|role| cache.run(role, &[]).answer == "[13.0, -10.0]");
    assert_eq!(answers, [true, true, false, true]);
}

#[test]
fn a_program_can_configure_cubecl_and_burn_after_installing() {
    isolated(&[], || {
        burn_tile::install().unwrap();
        let mut settings = CubeClRuntimeConfig::from_current_dir();
        settings.environment.name = "later".into();
        CubeClRuntimeConfig::set(settings);
        BurnConfig::set(BurnConfig::default());
        let x = Host::integers([3, 3], 1);
        x.matmul(&x).assert_is(x.upload().matmul(x.upload()));
        assert_on_tiles(1);
        assert!(cubecl::environment::path().ends_with("store/later.db") && cubecl::environment::path().is_file());
        assert_eq!(BurnConfig::get().fusion().beam_search.max_blocks, 1);
    });
}

#[test]
fn compiled_kernels_are_kept_on_request_unless_the_settings_decide() {
    as_child(|role| {
        if role == "set in code" {
            CubeClRuntimeConfig::set(CubeClRuntimeConfig::from_current_dir());
        }
        if role != "not asked" {
            burn_tile::cache_kernels();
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
    assert_eq!(Cache::new().run("not asked", &[]).answer, "false");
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
        burn_tile::cache_kernels();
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

#[test]
#[cfg(feature = "cuda-cpp")]
fn kernels_of_another_toolkit_are_dropped() {
    as_child(|role| {
        burn_tile::cache_kernels();
        let open =
            |name: &str| Store::<String, String>::new(StoreOptions::new().storage(Namespace::from(name.to_string())));
        match role {
            "fill" => open("cuda/0.1/old").insert("kernel".into(), "PTX".into()).unwrap(),
            "pose as another" => {
                let mut toolkits = open("burn-tile/toolkit");
                toolkits.purge();
                toolkits.insert("nvrtc".into(), "99.0".into()).unwrap();
            }
            _ => {}
        }
        open("cuda/0.1/old").len().to_string()
    });
    let cache = Cache::new();
    assert_eq!(["fill", "", "pose as another", ""].map(|role| cache.run(role, &[]).answer), ["1", "1", "1", "0"]);
}
