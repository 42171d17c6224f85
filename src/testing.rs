//! What the unit tests share: the device, and products of small integers, whose sums are exact.

use burn::backend::DispatchDevice;
use burn::tensor::Device;
use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::kernels::matmul::{Product, Strided};
use crate::report::{Family, Signature};
use crate::tile::{Element, Space};

pub fn client() -> Client {
    match Device::default().as_dispatch() {
        DispatchDevice::Cube(device) => device.client(),
        other => panic!("these tests need a CubeCL device, not {other:?}"),
    }
}

pub fn read(client: &Client, buffer: &Handle) -> Vec<f32> {
    f32::from_bytes(&client.read_one(buffer.clone()).unwrap()).to_vec()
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
        Strided { buffer: &lhs, shape: &[m, k], strides: &left },
        Strided { buffer: &rhs, shape: &[k, n], strides: &[right[1], right[0]] },
        &[],
        signature.element,
    )
}

/// An f32 product of random small integers, and its result in row-major order.
pub fn integer_product(client: &Client, extents: [usize; 3], layout: &str, seed: u64) -> (Product, Vec<f32>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let product = product(&signature(extents, layout, Element::F32), |len| {
        let values: Vec<f32> = (0..len).map(|_| f32::from(random.i8(-3..=3))).collect();
        client.create_from_slice(f32::as_bytes(&values))
    });
    let [lhs, rhs] = [&product.lhs, &product.rhs].map(|operand| {
        let (values, at) = (read(client, &operand.buffer), operand.projection.clone());
        move |free: usize, k: usize| values[at.free.offset(free) + at.k.offset(k)]
    });
    let [m, n, k] = extents;
    let cells = (0..m * n).map(|cell| (0..k).map(|term| lhs(cell / n, term) * rhs(cell % n, term)).sum());
    let expected = cells.collect();
    (product, expected)
}
