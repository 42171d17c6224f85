//! What the unit tests share: the device, and products of small integers, whose sums are exact.

use std::sync::Mutex;

use burn::backend::DispatchDevice;
use burn::tensor::Device;
use burn_std::Metadata;
use cubecl::prelude::*;
use cubecl::server::Handle;
use half::f16;

use crate::kernels::matmul::{Product, Strided};
use crate::report::{Family, Signature};
use crate::tile::{Element, Hardware, Rows, Space, allocate, fill};

/// The Vulkan loader finds no driver if two threads open it at once.
static OPENING: Mutex<()> = Mutex::new(());

pub fn client() -> Client {
    let _alone = OPENING.lock().unwrap();
    match Device::default().as_dispatch() {
        DispatchDevice::Cube(device) => device.client(),
        other => panic!("these tests need a CubeCL device, not {other:?}"),
    }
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

/// How many random plans each family's test runs.
pub fn plan_samples() -> u64 {
    std::env::var("BURN_TILE_TEST_PLANS").map_or(24, |count| count.parse().unwrap())
}

pub fn integers(len: usize, random: &mut fastrand::Rng) -> Vec<f32> {
    (0..len).map(|_| f32::from(random.i8(-3..=3))).collect()
}

/// `values` in f32 or f16, with NaN after them for a stray load to find.
pub fn upload(client: &Client, values: &[f32], element: Element) -> Handle {
    let guarded = values.iter().copied().chain([f32::NAN; 64]);
    match element {
        Element::F32 => client.create_from_slice(f32::as_bytes(&guarded.collect::<Vec<_>>())),
        _ => client.create_from_slice(f16::as_bytes(&guarded.map(f16::from_f32).collect::<Vec<_>>())),
    }
}

/// The first `len` cells of an f32 or f16 result.
pub fn read_rows(client: &Client, rows: &Rows, len: usize) -> Vec<f32> {
    let bytes = client.read_one(rows.buffer.clone()).unwrap();
    match rows.element {
        Element::F32 => f32::from_bytes(&bytes)[..len].to_vec(),
        _ => f16::from_bytes(&bytes)[..len].iter().map(|it| it.to_f32()).collect(),
    }
}

/// A result full of NaN. It also leaves NaN in the memory that the next allocations will recycle.
pub fn poisoned(client: &Client, [rows, columns]: [usize; 2], element: Element) -> Rows {
    let result = Rows::dense(client, rows, columns, element);
    let pool: Vec<_> = (4..18).flat_map(|power| [0; 3].map(|_| allocate(client, 1 << power, Element::F32))).collect();
    let hardware = Hardware::of(client.properties());
    pool.iter().chain([&result.buffer]).for_each(|buffer| fill(client, &hardware, buffer, 0x7fc0_7fc0).unwrap());
    result
}

/// `layout` is written as in the report, such as `TN`.
pub fn signature([m, n, k]: [usize; 3], layout: &str, element: Element) -> Signature {
    let along_k = [layout.starts_with('N'), layout.ends_with('T')];
    Signature { operation: "matmul", family: Family::Product, element, space: Space { batch: 1, m, n, k }, along_k }
}

/// The benchmark's rows for a GPU, in each type.
pub fn gpu_problems() -> Vec<Signature> {
    type Row = (String, String, usize, usize, usize, String, String);
    let list = csv::Reader::from_reader(&include_bytes!("../benches/shapes.csv")[..]);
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
        signature.element,
    )
}

/// An f32 product of random small integers, and its result in row-major order.
pub fn integer_product(client: &Client, extents: [usize; 3], layout: &str, seed: u64) -> (Product, Vec<f32>) {
    let mut random = fastrand::Rng::with_seed(seed);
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
