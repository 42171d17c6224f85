//! When plans are timed, and what becomes of the choices.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use burn::prelude::*;
use burn_tile::Source;
use cubecl::bundle::BundleFormat;
use cubecl::launched::LaunchedKernels;
use cubecl_environment::persistence::{Namespace, Store, StoreOptions};

use crate::process::{Cache, OPTIMISED, Outcome, TUNED, as_child, installed, isolated};
use crate::reference::Host;
use crate::support::{assert_on_tiles, launches};

/// Runs one product and answers with the source of its plan, then the plan.
fn product_in_child() {
    as_child(|role| {
        burn_tile::install().unwrap();
        let (lhs, rhs) = (Host::integers([2, 300], 1), Host::integers([300, 8], 2));
        let (left, right) = (lhs.upload(), rhs.upload());
        if let Some(bundle) = role.strip_prefix("import ") {
            cubecl::bundle::import(&*cubecl::bundle::open(bundle).unwrap());
        }
        lhs.matmul(&rhs).assert_is(left.matmul(right));
        assert_on_tiles(1);
        if role == "export" {
            cubecl::environment::bundle().save("plans.bundle", BundleFormat::Flat).unwrap();
        }
        if let Some(text) = role.strip_prefix("overwrite ") {
            overwrite_stored_plans(text);
        }
        let report = burn_tile::report();
        format!("{:?} {}", report.rows()[0].source.unwrap(), report.rows()[0].plan.unwrap())
    });
}

pub fn our_namespace() -> String {
    cubecl::environment::namespaces()
        .into_iter()
        .map(|it| it.namespace)
        .find(|it| it.starts_with("burn-tile/r1/"))
        .unwrap()
}

fn overwrite_stored_plans(text: &str) {
    let mut store = open(&our_namespace());
    let key = "matmul f32 2x8x384 NN".to_string();
    assert!(store.purge_key(&key).is_some(), "the key's format is part of stored data");
    store.insert(key, text.into()).unwrap();
}

fn store_entries(cache: &Cache) -> Vec<PathBuf> {
    let files: Vec<PathBuf> = fs::read_dir(cache.path().join("store")).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!files.is_empty());
    files
}

#[test]
fn a_choice_persists_and_ships_in_a_bundle() {
    product_in_child();
    let cache = Cache::new();
    let tuned = cache.run("export", TUNED);
    assert!(tuned.answer.starts_with("Tuned") && tuned.log.contains("is the fastest"), "{}", tuned.log);
    let stored = tuned.answer.replace("Tuned", "Stored");
    assert_eq!(cache.run("", TUNED).answer, stored);
    assert_eq!(
        Cache::new().run(&format!("import {}", cache.path().join("plans.bundle").display()), &[]).answer,
        stored
    );
}

/// Checks that a released bundle has these entries, and then runs a product and a sum in their buckets. It was exported on
/// lavapipe with two cores, so on any other device the entries are moved over.
fn run_after_importing(bundle: &[u8], entries: &[(&str, &str)]) {
    const RELEASED: &str = "burn-tile/r1/wgpu<spirv>/spirv_65541_0/llvmpipe (LLVM 23.1.1, 256 bits)/2";
    burn_tile::install().unwrap();
    let x = Host::integers([3, 3], 1);
    x.matmul(&x).assert_is(x.upload().matmul(x.upload()));
    let own = our_namespace();

    fs::write("released.bundle", bundle).unwrap();
    cubecl::bundle::import(&*cubecl::bundle::open("released.bundle").unwrap());
    let released = open(RELEASED);
    for &(key, value) in entries {
        assert_eq!(released.get(&key.into()).map(String::as_str), Some(value));
        open(&own).insert(key.into(), value.into()).unwrap();
    }

    let (lhs, rhs) = (Host::integers([2, 300], 1), Host::integers([300, 8], 2));
    let (product, total) = (lhs.upload().matmul(rhs.upload()), lhs.matmul(&rhs).values.iter().sum::<f64>());
    assert_eq!(product.sum().into_scalar::<f64>(), total);
}

fn open(namespace: &str) -> Store<String, String> {
    Store::new(StoreOptions::new().storage(Namespace::from(namespace.to_string())))
}

#[test]
fn a_bundle_of_revision_2_opens_whole_and_its_plans_run() {
    const ENTRIES: [(&str, &str); 4] = [
        ("matmul f32 2x8x384 NN", "r2 m1x1x2 n1x8x1 k1x1x16 v4 fma direct whole"),
        ("sum f32 1x16 N", "r2 m1x1x1 n1x1x1 k1x1x64 v4 fma direct whole"),
        ("matmul f32 2x8x384 NN search", "r2 2.125; m1x1x2 n1x8x1 k1x1x16 v4 fma direct whole"),
        ("sum f32 1x16 N search", "r2 0.355; m1x1x1 n1x1x1 k1x1x64 v4 fma direct whole"),
    ];
    isolated(TUNED, || {
        run_after_importing(include_bytes!("../stored/tune-r2.bundle"), &ENTRIES);
        let report = burn_tile::report();
        for (bucket, value) in &ENTRIES[..2] {
            let row = report.rows().iter().find(|row| row.bucket == *bucket).unwrap();
            assert_eq!((row.source, &*format!("r2 {}", row.plan.unwrap())), (Some(Source::Stored), *value));
        }
    });
}

#[test]
fn a_bundle_of_revision_1_opens_whole_and_its_plans_are_timed_again() {
    const PLANS: [(&str, &str); 2] = [
        ("matmul f32 2x8x384 NN", "m1x1x2 n1x1x4 k1x8x4 v1 fma direct whole"),
        ("sum f32 1x16 N", "m1x1x1 n1x1x1 k1x1x16 v4 fma direct whole"),
    ];
    as_child(|_| {
        run_after_importing(include_bytes!("../stored/tune.bundle"), &PLANS);
        let report = burn_tile::report();
        assert!(report.rows().iter().all(|row| row.source == Some(Source::Tuned)), "{report}");
        assert!(PLANS.iter().all(|(key, _)| open(&our_namespace()).get(&(*key).into()).unwrap().starts_with("r2 m")));
        String::new()
    });
    let log = Cache::new().run("", &[TUNED[0], TUNED[1], ("RUST_LOG", "burn_tile=debug")]).log;
    let was_timed = |plan: &str| log.lines().any(|line| line.contains("times as long as") && line.contains(plan));
    assert!(PLANS.iter().all(|(_, plan)| was_timed(plan)) && !log.contains("WARN"), "{log}");
}

#[test]
fn a_stale_entry_costs_a_warning_and_a_new_tuning() {
    product_in_child();
    let cache = Cache::new();
    for stale in ["no plan at all", "m64x32x1 n8x32x1 k1x1x1 v4 fma direct whole"] {
        cache.run(&format!("overwrite {stale}"), TUNED);
        let next = cache.run("", TUNED);
        assert!(next.answer.starts_with("Tuned") && next.log.contains("dropping the stored plan"), "{}", next.log);
    }
    // This is the plan text of the first release, which later ones must still read.
    let released = "m1x1x2 n1x8x1 k1x1x4 v1 fma direct workspace:2";
    cache.run(&format!("overwrite r2 {released}"), TUNED);
    assert_eq!(cache.run("", TUNED).answer, format!("Stored {released}"));
}

#[test]
fn a_damaged_store_is_set_aside_and_a_new_one_takes_its_place() {
    product_in_child();
    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes.truncate(bytes.len().min(1500) / 2),
        |bytes| bytes.fill(b'x'),
        |bytes| bytes.iter_mut().skip(200).for_each(|byte| *byte = 0xA5),
    ];
    let (cache, warnings) = (Cache::new(), [TUNED[0], TUNED[1], ("RUST_LOG", "warn")]);
    cache.run("", TUNED);
    for (nth, damage) in damages.into_iter().enumerate() {
        for file in store_entries(&cache).into_iter().filter(|it| it.is_file()) {
            let mut bytes = fs::read(&file).unwrap();
            damage(&mut bytes);
            fs::write(&file, bytes).unwrap();
        }
        let [first, second] = [(); 2].map(|()| cache.run("", &warnings));
        assert!(first.answer.starts_with("Tuned") && first.log.contains("is damaged"), "{nth}: {}", first.log);
        assert!(second.answer.starts_with("Stored") && !second.log.contains("WARN"), "{nth}: {}", second.log);
        assert_eq!(store_entries(&cache).iter().filter(|it| it.is_dir()).count(), nth + 1);
    }
}

#[test]
fn an_unwritable_store_costs_a_tuning() {
    product_in_child();
    // Permissions do not stop root, but nobody can make a folder where a file is.
    let blocked = Cache::new();
    fs::write(blocked.path().join("store"), "").unwrap();
    let outcome = blocked.run("", &[TUNED[0], TUNED[1], ("RUST_LOG", "warn")]);
    assert!(
        outcome.answer.starts_with("Tuned") && outcome.log.matches("[environment]").count() == 1,
        "{}",
        outcome.log
    );
}

/// Stands in for the C library's function, by which the store's database knows a network's file system.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
#[unsafe(no_mangle)]
unsafe extern "C" fn statfs(path: *const std::ffi::c_char, description: *mut i64) -> i32 {
    const NFS: i64 = 0x6969;
    unsafe extern "C" {
        fn statfs64(path: *const std::ffi::c_char, description: *mut i64) -> i32;
    }
    // SAFETY: the two functions take the same arguments, and the description begins with the file system's type.
    unsafe {
        let status = statfs64(path, description);
        if status == 0 && std::env::var_os("BURN_TILE_TEST_NFS").is_some() {
            *description = NFS;
        }
        status
    }
}

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
#[test]
fn a_sound_store_on_a_networks_file_system_stays_where_it_is() {
    product_in_child();
    let on_nfs = [TUNED[0], ("BURN_TILE_TEST_NFS", "1"), ("RUST_LOG", "burn_tile=warn")];
    let (cache, empty) = (Cache::new(), Cache::new());
    let stored = cache.run("", TUNED).answer.replace("Tuned", "Stored");
    let files = || crate::finetune_runs::snapshot(&cache.path().join("store"));
    let before = files();
    for Outcome { log, .. } in [cache.run("", &on_nfs), empty.run("", &on_nfs)] {
        assert!(log.matches("WARN").count() == 1 && log.contains("`[environment]` in cubecl.toml"), "{log}");
    }
    assert!(files() == before && store_entries(&cache).iter().all(|it| it.is_file()));
    assert_eq!(cache.run("", TUNED).answer, stored);
}

#[test]
fn processes_may_tune_into_one_cache_at_once() {
    product_in_child();
    let cache = Cache::new();
    let name = std::thread::current().name().unwrap().to_string();
    let answers: Vec<String> = std::thread::scope(|scope| {
        let spawn = |_| {
            std::thread::Builder::new().name(name.clone()).spawn_scoped(scope, || cache.run("", TUNED).answer).unwrap()
        };
        [(); 3].map(spawn).into_iter().map(|it| it.join().unwrap().replace("Tuned", "Stored")).collect()
    });
    assert!(answers.contains(&cache.run("", TUNED).answer));
}

#[test]
fn lazy_replaces_a_planted_slow_pick_with_one_challenger() {
    const SLOW: &str = "m1x1x1 n1x1x1 k1x1x1 v1 fma direct whole";
    installed(&[OPTIMISED], || {
        let (lhs, rhs) = (Host::integers([16, 1 << 16], 1), Host::integers([1 << 16, 16], 2));
        let (left, right) = (lhs.upload(), rhs.upload());
        // The store names its namespace only once it holds something, such as the time that another bucket has used.
        while !cubecl::environment::namespaces().iter().any(|it| it.namespace.starts_with("burn-tile/r1/")) {
            left.clone().narrow(0, 0, 8).matmul(right.clone()).into_data();
        }
        open(&our_namespace()).insert("matmul f32 16x16x65536 NN search".into(), format!("r2 0; {SLOW}")).unwrap();

        let (call, expected) = (|| left.clone().matmul(right.clone()).neg().neg(), lhs.matmul(&rhs));
        let (first, kernels) = launches(call);
        assert_eq!(kernels.iter().filter(|name| name.contains("tile_product")).count(), 1, "{kernels:?}");
        expected.assert_is(first);
        let plan_from = |source| {
            let rows = burn_tile::report().rows().to_vec();
            rows.iter().find(|it| it.source == Some(source) && it.problem.contains("16x16x"))?.plan
        };
        assert_eq!(plan_from(Source::Stored), SLOW.parse().ok());

        let before = burn_tile::tuning();
        while plan_from(Source::Tuned).is_none() {
            let _results: Vec<_> = (0..8).map(|_| call()).collect();
            Device::default().sync().unwrap();
        }
        expected.assert_is(call());
        let after = burn_tile::tuning();
        assert_ne!(plan_from(Source::Tuned), SLOW.parse().ok());
        assert_eq!((after.winners, after.fruitless_pauses), (before.winners + 1, before.fruitless_pauses), "{after}");
        // The pick compiles without its epilogue, and the winner both ways. The winner's path may need a self-check.
        assert!(after.pauses <= before.pauses + 4, "{after}");
    });
}

#[test]
fn a_timed_warm_up_searches_only_for_as_long_as_it_may_and_must() {
    installed(&[("BURN_TILE", "force")], || {
        let (weights, device) = (Host::integers([8, 8], 1), Device::default());
        let run = |length| Host::integers([length, 8], 2).upload().matmul(weights.upload());
        let mut reports = Vec::new();
        let mut warm_up = |time| burn_tile::warm_up_for(&device, 1..=1, time, run, |_, it| reports.push(it)).unwrap();
        warm_up(Duration::ZERO);
        warm_up(Duration::MAX);
        let (first, last) = (reports[0], reports[reports.len() - 1]);
        assert!((first.steps, first.waiting, last.waiting) == (0, 1, 0) && last.steps > 8, "{first:?}, {last:?}");
        assert!(open(&our_namespace()).get(&"matmul f32 1x8x8 NN".into()).is_some(), "the search is over");

        let (result, kernels) = launches(|| run(1));
        Host::integers([1, 8], 2).matmul(&weights).assert_is(result);
        assert!(kernels.len() <= 2 && burn_tile::tuning().steps == last.steps, "{kernels:?}");
    });
}

#[test]
fn lazy_spares_compiles_as_a_length_grows() {
    as_child(|_| {
        burn_tile::install().unwrap();
        let weights = Host::integers([32, 64], 1);
        let launched = LaunchedKernels::new();
        for length in [4, 8, 16, 24, 32, 64, 512, 2048] {
            let rows = Host::integers([length, 32], 2);
            rows.matmul(&weights).assert_is(rows.upload().matmul(weights.upload()));
        }
        assert_on_tiles(8);
        launched.finish().len().to_string()
    });
    let kernels = |tune| Cache::new().run("", &[TUNED[0], ("BURN_TILE_TUNE", tune)]).answer.parse::<usize>().unwrap();
    assert!(kernels("lazy") < kernels("off"));
}

#[test]
fn operands_that_cannot_verify_a_plan_postpone_tuning() {
    installed(TUNED, || {
        let (zeros, x) = (Host::from_fn([8, 8], |_| 0.0), Host::integers([8, 8], 1));
        zeros.assert_is(zeros.upload().matmul(x.upload()));
        assert_eq!(burn_tile::report().rows()[0].source, Some(Source::Model));
        x.matmul(&x).assert_is(x.upload().matmul(x.upload()));
        assert!(burn_tile::report().rows().iter().any(|row| row.source == Some(Source::Tuned)));
    });
}

#[test]
fn full_times_burns_kernel_too_and_keeps_the_faster() {
    as_child(|_| {
        burn_tile::install().unwrap();
        let x = Host::integers([2, 2], 1);
        x.matmul(&x).assert_is(x.upload().matmul(x.upload()));
        let launched = LaunchedKernels::new();
        x.matmul(&x).assert_is(x.upload().matmul(x.upload()));
        assert_eq!(launched.finish().len(), 1);
        format!("{:?}", burn_tile::report().rows()[0].reason)
    });
    let cache = Cache::new();
    let [first, second] = [(); 2].map(|()| cache.run("", &[("BURN_TILE_TUNE", "full")]));
    assert!(first.log.contains("Burn's kernel took") && !second.log.contains("Burn's kernel took"), "{}", first.log);
    assert_eq!(first.answer, second.answer);
}

#[test]
fn nothing_is_tuned_during_graph_capture() {
    installed(TUNED, || {
        let (lhs, rhs) = (Host::integers([4, 5000], 1), Host::integers([5000, 8], 2));
        let (left, right) = (lhs.upload(), rhs.upload());
        let mut graph = burn::tensor::capture(&Device::default(), || left.clone().matmul(right.clone()));
        for _ in 0..2 {
            // SAFETY: the operands outlive the graph, and nothing else uses them.
            lhs.matmul(&rhs).assert_is(unsafe { graph.replay() }.clone());
        }
        let report = burn_tile::report();
        assert!(matches!(report.rows(), [row] if row.source == Some(Source::Model)), "{report}");
    });
}
