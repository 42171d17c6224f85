//! Plans to pin, and ways to see what ran.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use burn::backend::{DispatchDevice, DispatchTensorKind};
use burn::prelude::*;
use burn::tensor::DType;
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::Fusion;
use burn_ir::{BackendIr, InitOperationIr, OperationIr, OperationOutput, TensorIr};
use burn_tile::{Error, Plan, Refusal, ops};
use cubecl::client::Client;
use cubecl::logging::{LaunchObservation, LaunchObserver};

use burn_tile::ops::table::device_has;

pub const DIRECT: &str = "m1x1x4 n1x8x4 k1x1x4 v4 fma direct";
pub const STAGED: &str = "m2x4x2 n1x2x4 k1x1x8 v4 fma staged:2";

/// Kernels for f32: two that any device runs, or where there is `mma.sync` its largest tile with each loader.
pub fn kernels() -> Vec<String> {
    let features = client().features().clone();
    if !multiplies_in_tf32() || features.matmul.ldmatrix.is_empty() {
        return vec![DIRECT.into(), STAGED.into()];
    }
    let (asynchronous, tma) = (device_has("asynchronous copy", features.copy_async), !features.tma.is_empty());
    let loads = [("staged:2", true), ("async:3", asynchronous), ("tma:3", device_has("TMA", tma))];
    let on_mma = loads.into_iter().filter(|it| it.1).map(|(load, _)| format!("m2x16x4 n4x8x8 k1x8x2 v4 mma {load}"));
    [DIRECT.into()].into_iter().chain(on_mma).collect()
}

/// A number that a variable may raise, for a longer run.
pub fn setting(variable: &str, default: usize) -> usize {
    std::env::var(variable).map_or(default, |number| number.parse().unwrap())
}

pub fn plan(kernel: &str, merge: &str) -> Plan {
    format!("{kernel} {merge}").parse().unwrap()
}

/// The kernel with each merge that the device has. Every device has the first two.
pub fn with_every_merge(kernel: &str, splits: usize) -> Vec<Plan> {
    let merges =
        ["whole".into(), format!("workspace:{splits}"), format!("atomic:{splits}"), format!("stream-k:{splits}")];
    let features = client().features().clone();
    let float_atomics = features.types.atomic.keys().any(|atomic| atomic.elem_type().is_float());
    let streams = !kernel.contains("tma") && device_has("memory order between cubes", features.device_memory_scope);
    let present = [true, true, device_has("f32 atomic add", float_atomics), streams];
    merges.iter().zip(present).filter(|(_, present)| *present).map(|(merge, _)| plan(kernel, merge)).collect()
}

/// A small kernel on the device's matrix instruction for `dtype`, if it has one.
pub fn fragment_kernel(dtype: DType, load: &str) -> Option<String> {
    let operand = Tensor::<2>::from_data([[1.0]], (&Device::default(), dtype));
    let plans = ops::matmul_plans(&operand, &operand).unwrap();
    let text = plans.iter().map(|it| it.plan.to_string()).find(|text| !text.contains("fma") && !text.contains("wgmma"));
    device_has(format_args!("{} matrix instructions", dtype.name()), text.is_some());
    let text = text?;
    let instruction = text.split(' ').nth(4).unwrap();
    let [m, n, k] = [0, 1, 2].map(|axis| text.split(' ').nth(axis).unwrap().split('x').nth(1).unwrap());
    Some(format!("m2x{m}x1 n1x{n}x2 k1x{k}x2 v4 {instruction} {load}"))
}

pub fn refusal<const D: usize>(result: Result<Tensor<D>, Error>) -> Refusal {
    match result {
        Err(Error::Plan { refusal, .. }) => refusal,
        other => panic!("expected a refused plan, and got {:?}", other.map(|it| it.dims())),
    }
}

/// Asserts that exactly `count` products have run, all of them on tile kernels.
#[track_caller]
pub fn assert_on_tiles(count: usize) {
    let report = burn_tile::report();
    assert_eq!(calls_on_tiles("matmul"), count, "{report}");
}

/// How many products of a transformer have run on tile kernels. An attention's three projections may be one launch.
#[track_caller]
pub fn products_on_tiles() -> usize {
    calls_on_tiles("matmul") + 3 * calls_on_tiles("matmul-group")
}

/// How often `operation` has run on the device, which must have been on tile kernels every time.
#[track_caller]
pub fn calls_on_tiles(operation: &str) -> usize {
    let report = burn_tile::report();
    let rows = report.rows().iter().filter(|row| row.problem.split(' ').next() == Some(operation));
    let rows = rows.filter(|row| !row.device.contains("Flex"));
    assert!(rows.clone().all(|row| row.reason.is_none()), "{report}");
    rows.map(|row| row.calls as usize).sum()
}

/// The plans that `operation` has run with.
pub fn plans_of(operation: &str) -> Vec<String> {
    let report = burn_tile::report();
    let rows = report.rows().iter().filter(|row| row.problem.split(' ').next() == Some(operation));
    rows.filter_map(|row| Some(row.plan?.to_string())).collect()
}

pub fn client() -> Client {
    match Device::default().as_dispatch() {
        DispatchDevice::Cube(device) => device.client(),
        other => panic!("these tests need a CubeCL device, not {other:?}"),
    }
}

struct Names(Mutex<Vec<&'static str>>);

impl LaunchObserver for Names {
    fn launched(&self, kernel: &'static str) {
        self.0.lock().unwrap().push(kernel);
    }
}

/// The result of `work`, and the name of each kernel that CubeCL launched for it.
pub fn launches<T>(work: impl FnOnce() -> T) -> (T, Vec<&'static str>) {
    let device = Device::default();
    device.sync().unwrap();
    let names = Arc::new(Names(Mutex::default()));
    let _watching = LaunchObservation::new(names.clone());
    let result = work();
    device.sync().unwrap();
    (result, names.0.lock().unwrap().clone())
}

/// The same memory under other metadata, which makes layouts that Burn's API does not.
pub fn reinterpret<const D: usize>(tensor: Tensor<1>, change: impl FnOnce(&mut CubeTensor)) -> Tensor<D> {
    let DispatchTensorKind::Cube(lazy) = tensor.into_dispatch().kind else { panic!("not a CubeCL tensor") };
    let lazy = lazy.float();
    let client = lazy.client.clone();
    let mut tensor = client.resolve_tensor_float::<CubeBackend>(lazy);
    change(&mut tensor);
    let (shape, dtype) = (burn::backend::TensorMetadata::shape(&tensor), tensor.dtype);
    let out = TensorIr::uninit(client.register_tensor_handle(CubeBackend::float_tensor_handle(tensor)), shape, dtype);
    let nothing = burn_fusion::custom::OperationFn(|_: &mut burn_ir::HandleContainer<_>| Ok(()));
    let lazy = client
        .register(burn_fusion::stream::StreamId::current(), OperationIr::Init(InitOperationIr { out }), nothing)
        .output();
    Tensor::from_primitive::<Fusion<CubeBackend>>(lazy)
}

/// Whether the device stores `dtype`. If not, the calling test is recorded as leaving that type out.
pub fn stores(dtype: DType) -> bool {
    let stored = burn::backend::cubecl::dtype_to_elem_type(dtype);
    device_has(dtype.name(), client().features().type_usage(stored).contains(cubecl::ir::features::TypeUsage::Buffer))
}

/// The half types that the device stores. With none it fails, so that a loop over them cannot pass by doing nothing.
pub fn half_types() -> Vec<DType> {
    let types: Vec<DType> = [DType::F16, DType::BF16].into_iter().filter(|it| stores(*it)).collect();
    assert!(!types.is_empty(), "this test needs a device with a half type");
    types
}

pub fn largest_buffer_bytes() -> usize {
    client().properties().memory.max_page_size as usize
}

pub fn multiplies_in_tf32() -> bool {
    let tf32 = cubecl::ir::ElemType::Float(cubecl::ir::FloatKind::TF32);
    client().features().matmul.cmma.iter().any(|it| it.a_type == tf32)
}

/// For a test that counts the launches or the memory of a first call in f32, which would include a matrix instruction's check.
pub fn pass_self_checks() {
    if multiplies_in_tf32() {
        assert!(burn_tile::diagnose(&Device::default()).unwrap().checks().iter().all(|it| it.1.is_ok()));
    }
}

pub fn multiplies_fp8() -> bool {
    let e4m3 = cubecl::ir::ElemType::Float(cubecl::ir::FloatKind::E4M3);
    let has_instruction = client().features().matmul.mma.iter().any(|it| it.a_type == e4m3);
    device_has("FP8 matrix instruction", has_instruction && client().name() == "cuda" && cfg!(feature = "cuda-cpp"))
}

struct Peak(Client, AtomicU64);

impl LaunchObserver for Peak {
    fn launched(&self, _: &'static str) {
        self.1.fetch_max(bytes_in_use(&self.0), Ordering::Relaxed);
    }
}

pub fn bytes_in_use(client: &Client) -> u64 {
    client.memory_report(cubecl::MemoryScope::Device).usage().bytes_in_use
}

/// The result of `work`, and the most device memory that it had added at any of its launches.
pub fn peak_bytes<T>(work: impl FnOnce() -> T) -> (T, usize) {
    Device::default().sync().unwrap();
    let (before, peak) = (bytes_in_use(&client()), Arc::new(Peak(client(), AtomicU64::new(0))));
    let _watching = LaunchObservation::new(peak.clone());
    let result = work();
    Device::default().sync().unwrap();
    (result, peak.1.load(Ordering::Relaxed).saturating_sub(before) as usize)
}
