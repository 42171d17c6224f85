//! What the unit tests share: the device, and products of small integers, whose sums are exact.

mod devices;
pub mod guards;
mod h100;

use std::sync::Mutex;

use burn::backend::DispatchDevice;
use burn::tensor::Device;
use burn_cubecl::CubeDevice;
use burn_std::Metadata;
use cubecl::prelude::*;
use cubecl::server::Handle;
use fastrand::Rng;
use half::f16;

pub use self::h100::CudaCompiler;
use crate::Determinism;
use crate::kernels::matmul::{Product, Strided};
use crate::ops::table::device_has;
use crate::signature::{Notation, Signature};
use crate::tile::{Class, Element, Executor, Hardware, Merge, Plan, Refusal, Rows, Space};
use crate::tune::{Family, check_merge, rank};

/// The Vulkan loader finds no driver if two threads open it at once.
static OPENING: Mutex<()> = Mutex::new(());

pub fn device() -> CubeDevice {
    let _alone = OPENING.lock().unwrap();
    match Device::default().as_dispatch() {
        DispatchDevice::Cube(device) => device.clone(),
        other => panic!("these tests need a CubeCL device, not {other:?}"),
    }
}

pub fn client() -> Client {
    let (device, _alone) = (device(), OPENING.lock().unwrap());
    device.client()
}

pub fn read(client: &Client, buffer: &Handle) -> Vec<f32> {
    f32::from_bytes(&client.read_one(buffer.clone()).unwrap()).to_vec()
}

#[cfg(feature = "wgpu")]
pub fn wgsl_client() -> Client {
    use cubecl::wgpu::{WgpuRuntime, WgslCompiler};
    let _alone = OPENING.lock().unwrap();
    <WgpuRuntime<WgslCompiler> as cubecl_runtime::runtime::Runtime>::client(&Default::default())
}

/// An executor whose results and scratch start as NaN, between guard cells.
pub fn guarded(client: &Client, hardware: Hardware) -> Executor {
    Executor { hardware, allocator: guards::poisoned, ..Executor::of(client) }
}

/// CUDA's first device, whatever the default one is.
#[cfg(feature = "cuda")]
pub fn cuda() -> Executor {
    let client = <cubecl::cuda::CudaRuntime as cubecl_runtime::runtime::Runtime>::client(&Default::default());
    guarded(&client, Hardware::of(client.properties()))
}

/// The device, with planes taken for half their width. A cube then lacks planes, and so its matrix instructions really
/// leave sums out.
pub fn with_half_planes() -> Hardware {
    let own = Hardware::of(client().properties());
    Hardware { plane: own.shuffle_width / 2, ..own }
}

/// Runs `test` on each sample's number, with all buffers poisoned and guarded. The device is taken as it is, or
/// is planned like a GPU or like CubeCL's CPU runtime, or has a grid so small that cubes fill all three dimensions, or
/// indexes in 64 bits, or has WebGPU's few bindings.
pub fn for_each_sample(usual: usize, test: impl Fn(&Executor, usize, &mut Rng)) {
    let client = client();
    let own = Hardware::of(client.properties());
    // Samples are drawn from the plans that the device can run, so each feature that it lacks leaves some out.
    device_has(Element::F16, own.elements.contains(&Element::F16));
    device_has("f16 matrix instructions", own.matrix_instruction(Element::F16).is_some());
    device_has("f32 atomic add", own.atomic_lanes > 0);
    device_has("memory order between cubes", own.device_scope);
    device_has("plane shuffles", own.shuffle_width > 1);
    let narrow_range = if device_has("64-bit indices", own.wide_addresses) { 0 } else { own.narrow_range };
    let devices = [
        own.clone(),
        Hardware { class: Class::Gpu, ..own.clone() },
        Hardware { class: Class::Threads, processors: 1, plane: 1, max_units: 6, ..own.clone().without_fragments() },
        Hardware { max_grid: [3, 2, 65_535], ..own.clone() },
        Hardware { narrow_range, ..own.clone() },
        Hardware { max_bindings: 7, stores_bytes: false, ..own.clone() },
    ];
    for sample in 0..std::env::var("BURN_TILE_TEST_PLANS").map_or(usual, |count| count.parse().unwrap()) {
        let mut random = Rng::with_seed(sample as u64);
        let hardware = random.choice(&devices).unwrap();
        guards::watching(&client, || test(&guarded(&client, hardware.clone()), sample, &mut random));
    }
}

/// Any of the tuner's kernels, with any merge and any count of splits. Each load path and each merge is as
/// likely as another, however few plans it has.
pub fn random_plan(family: &dyn Family, signature: &Signature, hardware: &Hardware, random: &mut Rng) -> Plan {
    let mut kernels: Vec<Plan> = rank(family, signature, hardware, Determinism::Off).iter().map(|it| it.plan).collect();
    let mut paths = Vec::new();
    for path in kernels.iter().map(|it| (it.instruction, it.load.name())) {
        if !paths.contains(&path) {
            paths.push(path);
        }
    }
    let path = random.choice(paths).unwrap();
    kernels.retain(|it| (it.instruction, it.load.name()) == path);
    let (kernel, splits) = (random.choice(kernels).unwrap(), random.choice([2, 3, 7, 16, 200]).unwrap());
    let merges = [
        Merge::Whole,
        Merge::Atomic(splits),
        Merge::TmaAtomic(splits),
        Merge::Workspace(splits),
        Merge::StreamK(splits),
    ];
    let mut plans = merges.map(|merge| Plan { merge, ..kernel }).to_vec();
    plans.retain(|plan| check_merge(family, plan, signature, hardware).is_ok());
    let plan = random.choice(plans).unwrap();
    println!("{signature}: {plan}");
    plan
}

/// Whether a plan passed its check. A refusal for want of a feature is recorded as a skip.
pub fn is_accepted(check: Result<(), Refusal>) -> bool {
    match check {
        Err(Refusal::Missing(feature)) => device_has(feature, false),
        other => other.is_ok(),
    }
}

/// f32, or every third time f16.
pub fn random_element(random: &mut Rng) -> Element {
    if random.usize(..3) == 0 { Element::F16 } else { Element::F32 }
}

/// What a result of this type holds of an exact sum.
pub fn rounded(sum: f32, element: Element) -> f32 {
    if element == Element::F32 { sum } else { f16::from_f32(sum).to_f32() }
}

pub fn integers(len: usize, random: &mut Rng) -> Vec<f32> {
    (0..len).map(|_| f32::from(random.i8(-3..=3))).collect()
}

/// `values` between guards.
pub fn upload(client: &Client, values: &[f32], element: Element) -> Handle {
    guards::guarded(client, &element.encode(values.iter().copied()))
}

/// Random matrices of small integers in either order, whose rows may be pitched with NaN.
pub fn random_matrices(client: &Client, shape: [usize; 3], element: Element, random: &mut Rng) -> Matrices {
    let ([batch, rows, columns], transposed) = (shape, random.bool());
    let (outer, inner) = if transposed { (columns, rows) } else { (rows, columns) };
    let pitch = inner.next_multiple_of(random.choice([1, 8]).unwrap());
    let strides = if transposed { [outer * pitch, 1, pitch] } else { [outer * pitch, pitch, 1] };
    let (values, mut stored) = (integers(batch * rows * columns, random), vec![f32::NAN; batch * outer * pitch]);
    for (at, value) in values.iter().enumerate() {
        stored[at / columns / rows * strides[0] + at / columns % rows * strides[1] + at % columns * strides[2]] =
            *value;
    }
    Matrices { buffer: upload(client, &stored, element), metadata: Metadata::new(shape, strides), values }
}

pub struct Matrices {
    pub buffer: Handle,
    pub metadata: Metadata,
    /// In row-major order.
    pub values: Vec<f32>,
}

/// The first `len` cells of an f32 or f16 result.
pub fn read_rows(client: &Client, rows: &Rows, len: usize) -> Vec<f32> {
    let bytes = client.read_one(rows.buffer.clone()).unwrap();
    match rows.element {
        Element::F32 => f32::from_bytes(&bytes)[..len].to_vec(),
        _ => f16::from_bytes(&bytes)[..len].iter().map(|it| it.to_f32()).collect(),
    }
}

/// `layout` is written as in the report, such as `TN`.
pub fn signature([m, n, k]: [usize; 3], layout: &str, element: Element) -> Signature {
    let along_k = [layout.starts_with('N'), layout.ends_with('T')];
    Signature {
        operation: "matmul",
        notation: Notation::Matrices,
        element,
        space: Space { batch: 1, m, n, k },
        along_k,
        overlap: [1; 2],
    }
}

/// The benchmark's rows for a GPU, in each type.
pub fn gpu_problems() -> Vec<Signature> {
    type Row = (String, String, usize, usize, usize, String, String);
    let list = csv::Reader::from_reader(&include_bytes!("../../benches/shapes.csv")[..]);
    let rows = list.into_deserialize::<Row>().map(Result::unwrap).filter(|row| row.1 == "gpu");
    rows.flat_map(|(_, _, m, n, k, layout, _)| Element::ALL.map(|it| signature([m, n, k], &layout, it))).collect()
}

/// A product whose rows are pitched to 16 bytes, over the buffers that `buffer` makes from their lengths.
pub fn product(signature: &Signature, mut buffer: impl FnMut(usize) -> Handle) -> Product {
    let Space { m, n, k, .. } = signature.space;
    let mut matrix = |free: usize, along_k: bool| {
        let (outer, inner) = if along_k { (free, k) } else { (k, free) };
        let pitch = if inner == 1 { 1 } else { inner.next_multiple_of(16 / signature.element.bytes()) };
        (buffer(outer * pitch), if along_k { [pitch, 1] } else { [1, pitch] })
    };
    let ((lhs, left), (rhs, right)) = (matrix(m, signature.along_k[0]), matrix(n, signature.along_k[1]));
    Product::new(
        &Strided::new(&lhs, &Metadata::new([m, k], left)),
        &Strided::new(&rhs, &Metadata::new([k, n], [right[1], right[0]])),
        &[],
        [signature.element; 2],
    )
}

/// An f32 product of random small integers, and its result in row-major order.
pub fn integer_product(client: &Client, extents: [usize; 3], layout: &str, seed: u64) -> (Product, Vec<f32>) {
    let mut random = Rng::with_seed(seed);
    let product = product(&signature(extents, layout, Element::F32), |len| {
        client.create_from_slice(f32::as_bytes(&integers(len, &mut random)))
    });
    let [lhs, rhs] = [&product.lhs, &product.rhs].map(|operand| {
        let (values, at) = (read(client, &operand.buffer), operand.projection.clone());
        move |free: usize, k: usize| values[free * at.free.stride().unwrap() + k * at.k.stride().unwrap()]
    });
    let [m, n, k] = extents;
    let cells = (0..m * n).map(|cell| (0..k).map(|term| lhs(cell / n, term) * rhs(cell % n, term)).sum());
    let expected = cells.collect();
    (product, expected)
}
