//! What fails reaches the caller as an error, never as numbers, and leaves the next operation working.

use std::collections::HashSet;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::relu;
use burn_tile::ops;
use cubecl::MemoryScope;
use cubecl::launched::LaunchedKernels;
use cubecl::logging::{LaunchObservation, LaunchObserver};

use crate::families;
use crate::process::{Cache, FORCED, TUNED, as_child, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, client, largest_buffer_bytes};

/// A small tensor that was computed from one for which there was no memory.
pub fn spoiled(shape: [usize; 2], device: &Device) -> Tensor<2> {
    let huge = Tensor::<1>::empty([largest_buffer_bytes() / 2], device);
    let tensor = (huge.slice(s![..shape[0] * shape[1]]) + 1.0).reshape(shape);
    assert!(tensor.clone().try_into_data().is_err());
    tensor
}

#[test]
fn a_failed_allocation_reaches_the_reader_of_every_result() {
    installed(FORCED, || {
        let (x, device) = (Host::integers([7, 29], 1), Device::default());
        // It comes before a plan has ever run, and again after.
        for family in families::all().flat_map(|family| [family; 2]) {
            let error = (family.function)(spoiled(x.shape, &device)).try_into_data().expect_err(family.name);
            assert!(error.to_string().contains("can't allocate"), "{}: {error}", family.name);
            family.assert_right(&x, x.upload());
        }
    });
}

#[test]
fn a_failed_allocation_reaches_the_reader_of_every_gradient() {
    installed(FORCED, || {
        let (x, device) = (Host::integers([7, 29], 1), Device::default().autodiff());
        for family in families::all() {
            let gradient = |dtype, device: &Device, is_spoiled| {
                let leaf = x.upload_as(dtype, device).require_grad();
                let y = if dtype == DType::F64 {
                    (family.reference)(leaf.clone())
                } else {
                    (family.function)(leaf.clone())
                };
                let upstream = if is_spoiled { spoiled(y.dims(), device) } else { y.ones_like() };
                leaf.grad(&(y * upstream).backward()).unwrap()
            };
            assert!(gradient(DType::F32, &device, true).try_into_data().is_err(), "{}", family.name);
            let expected = Host::read(gradient(DType::F64, &Device::flex().autodiff(), false));
            let before = burn_tile::report().tile_launches();
            expected.assert_near(gradient(DType::F32, &device, false), 1e-2);
            assert!(burn_tile::report().tile_launches() > before, "{}", family.name);
        }
        assert_eq!(calls_on_tiles("conv-input-gradient"), 4);
    });
}

#[test]
fn a_fused_reduction_that_finds_no_memory_runs_on_tiles_the_next_time() {
    installed(FORCED, || {
        let side = (largest_buffer_bytes() / 4).isqrt() + 1;
        let terms = || {
            let wide = Host::from_fn([1, 1], |_| 3.0).upload().expand([side, side]);
            Device::default().sync().unwrap();
            wide.clamp_max(2.0)
        };
        // The terms would be written as they are read, and no buffer holds them.
        let kept = terms();
        let sums = kept.clone().sum_dim(1).try_into_data();
        assert!(kept.try_into_data().is_err());
        assert!(sums.map_or(true, |it| it.iter::<f64>().all(|sum| sum == 2.0 * side as f64)));
        assert!(burn_tile::report().to_string().contains("its memory could not be had"), "{}", burn_tile::report());

        Host::from_fn([side, 1], |_| 2.0 * side as f64).assert_is(terms().sum_dim(1));
        assert_eq!(burn_tile::report().tile_launches(), 1);
    });
}

#[test]
fn checked_mode_launches_other_kernels_with_the_same_results() {
    as_child(|_| {
        burn_tile::install().unwrap();
        let (x, launched) = (Host::integers([3, 1001], 1), LaunchedKernels::new());
        for name in ["conv", "weighted-gram", "grouped-matmul", "sum"] {
            families::named(name).assert_right(&x, x.upload());
        }
        launched.finish().iter().map(|kernel| format!("{kernel} ")).collect()
    });
    let kernels = |mode: &str| -> HashSet<String> {
        let cache = Cache::new();
        let settings = format!("[environment]\npath = \"local\"\n[compilation]\ncheck_mode = \"{mode}\"\n");
        std::fs::write(cache.path().join("cubecl.toml"), settings).unwrap();
        cache.run("", FORCED).answer.split_whitespace().map(String::from).collect()
    };
    let (usual, checked) = (kernels("auto"), kernels("enforce"));
    assert!(usual.len() >= 5 && usual == kernels("auto") && usual.is_disjoint(&checked), "{usual:?} {checked:?}");
}

/// Has the system kill this process at its nth launch.
struct Killer(AtomicUsize);

impl LaunchObserver for Killer {
    fn launched(&self, _: &'static str) {
        if self.0.fetch_sub(1, Ordering::Relaxed) == 1 {
            Command::new("sh").args(["-c", "kill -KILL $PPID"]).status().unwrap();
        }
    }
}

#[test]
fn a_process_killed_while_tuning_leaves_a_cache_that_opens() {
    as_child(|role| {
        burn_tile::install().unwrap();
        let tune = |terms| {
            let x = Host::integers([3, terms], 1);
            x.matmul(&Host::from_fn([terms, 1], |_| 1.0)).assert_is(x.upload().sum_dim(1));
        };
        tune(100);
        let killer = Killer(AtomicUsize::new(if role == "killed" { 20 } else { usize::MAX }));
        let _watching = LaunchObservation::new(Arc::new(killer));
        tune(1000);
        format!("{:?}", burn_tile::report().rows().iter().map(|row| row.source.unwrap()).collect::<Vec<_>>())
    });
    let (cache, full) = (Cache::new(), [TUNED[0], TUNED[1], ("RUST_LOG", "warn")]);
    cache.run_until_killed("killed", &full);
    let next = cache.run("next", &full);
    assert!(next.answer == "[Stored, Tuned]" && !next.log.contains("WARN"), "{}\n{}", next.answer, next.log);
}

/// What the program and the driver hold on glibc's heap. Resident memory would also count the allocator's slack.
fn heap_kib() -> usize {
    #[repr(C)]
    struct Counts([usize; 10]);
    // SAFETY: glibc's `struct mallinfo2` is ten `size_t`s, and the function takes nothing.
    unsafe extern "C" {
        safe fn mallinfo2() -> Counts;
    }
    let Counts([_, _, _, _, mapped, _, _, in_use, _, _]) = mallinfo2();
    (mapped + in_use) >> 10
}

#[test]
fn memory_stays_flat_over_ten_thousand_training_steps() {
    installed(FORCED, || {
        let device = Device::default().autodiff();
        let (mut layer, mut optimizer) = (LinearConfig::new(2, 4).init(&device), SgdConfig::new().init());
        let x = Host::integers([128, 2], 1).upload_as(DType::F32, &device);
        let targets = x.clone().argmax(1).squeeze_dim(1);
        let mut readings = Vec::new();
        for step in 1..=10_000 {
            let loss = ops::cross_entropy(relu(layer.forward(x.clone())), targets.clone());
            let gradients = GradientsParams::from_grads(loss.backward(), &layer);
            layer = optimizer.step(0.1, layer, gradients);
            assert!(loss.into_scalar::<f32>().is_finite());
            if step % 2000 == 0 {
                device.sync().unwrap();
                let usage = client().memory_report(MemoryScope::Device).usage();
                readings.push((heap_kib(), [usage.bytes_in_use, usage.bytes_reserved]));
            }
        }
        // A pool may grow once on a busy host, whereas a leak shows in every stretch. The allowance is 50 bytes a step.
        let flat = readings.windows(2).filter(|pair| pair[1].0 < pair[0].0 + 100).count();
        let (host, on_device) = readings[0];
        assert!(flat >= 2 && readings.iter().all(|it| it.0 < host + 4096 && it.1 == on_device), "{readings:?}");
        assert_eq!(["matmul", "cross-entropy"].map(calls_on_tiles), [20_000, 10_000]);
    });
}
