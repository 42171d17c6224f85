//! Whether a path gives the right sums on this device.

use cubecl::zspace::metadata::Metadata;

use super::{Product, ProductLaunch, Strided};
use crate::tile::{
    Cut, Destination, Element, Executor, Instruction, LINE_BYTES, Merge, Partitioning, Path, Plan, Producer, Readback,
    Refusal,
};

/// Ragged on every axis, with more than one tile down, and with enough steps to go round a ring twice in each split.
pub(super) const EXTENTS: [usize; 3] = [139, 76, 451];
/// Sums are integers, so a wrong, missing or shortened term moves one by 1 or more. The matrix instructions of RDNA3 are
/// off by a few last places even on integers.
const TOLERANCE: f32 = 0.49;

/// Runs two small products, one with both operands along K and one with neither. Between them they take a store, an atomic
/// add, and under `mma` each of TMA's three swizzles. A third merges by TMA where a plan can.
pub fn self_check(executor: &Executor, path: Path) -> Result<Readback<()>, Refusal> {
    let ([m, n, k], Path { instruction, element, .. }) = (EXTENTS, path);
    // The widest integers that the type's matrix instruction takes exactly, times small ones.
    let widest = if element == Element::Bf16 { 255 } else { 2047 };
    let (lhs, rhs) = (|row, term| scrambled(row, term, widest), |column, term| scrambled(m + column, term, 3));
    let product = |is_first: bool| {
        let along_k = is_first || !instruction.reads(element, false);
        let [(left, rows), (right, columns)] =
            [upload(executor, m, along_k, element, lhs), upload(executor, n, along_k, element, rhs)];
        let layouts = [Metadata::new([m, k], rows), Metadata::new([k, n], [columns[1], columns[0]])];
        Product::new(&Strided::new(&left, &layouts[0]), &Strided::new(&right, &layouts[1]), &[], [element; 2])
    };
    check_sums(executor, path, product, |row, column, term| lhs(row, term) * rhs(column, term))
}

/// An integer of at most this size, for a coordinate of an operand.
pub(super) fn scrambled(free: usize, term: usize, widest: u32) -> f32 {
    let hash = ((free * EXTENTS[2] + term) as u32).wrapping_mul(0x9E37_79B1) >> 16;
    (hash % (2 * widest + 1)) as f32 - widest as f32
}

/// Runs a product of [`EXTENTS`] under each merge, and compares it with the sums of `term`. `product` is told whether it
/// makes the first one.
pub(super) fn check_sums(
    executor: &Executor,
    path: Path,
    product: impl Fn(bool) -> Product,
    term: impl Fn(usize, usize, usize) -> f32,
) -> Result<Readback<()>, Refusal> {
    let ([m, n, k], Path { instruction, load, .. }) = (EXTENTS, path);
    let expected = Vec::from_iter((0..m * n).map(|cell| (0..k).map(|nth| term(cell / n, cell % n, nth)).sum::<f32>()));
    let kernel = Plan { partitioning: tiles(executor, path), instruction, load, merge: Merge::Whole };
    let split = if executor.hardware.atomic_lanes > 0 { Merge::Atomic(2) } else { Merge::Workspace(2) };
    let mut results = Vec::new();
    for merge in [Merge::Whole, split].into_iter().chain(kernel.has_producer().then_some(Merge::TmaAtomic(2))) {
        let (plan, result) = (kernel.with_merge(merge), executor.rows(m, n, Element::F32));
        executor.fill(&result.buffer, f32::NAN.to_bits())?;
        ProductLaunch::new(executor, &product(merge == Merge::Whole), plan)?
            .store_rows(&result, Destination::Replace)?;
        results.push((plan, executor.read(result.buffer)));
    }
    Ok(Box::pin(async move {
        for (plan, result) in results {
            let is_right = |(actual, sum): &(&f32, &f32)| (*actual - *sum).abs() <= TOLERANCE;
            let wrong = m * n - result.await?.iter().zip(&expected).filter(is_right).count();
            if wrong > 0 {
                let cause = format!("`{plan}` got {wrong} of {} sums wrong", m * n);
                return Err(Refusal::FailedCheck { path: path.to_string(), cause });
            }
        }
        Ok(())
    }))
}

fn tiles(executor: &Executor, Path { instruction, element, .. }: Path) -> Partitioning {
    let width = executor.hardware.line(element);
    let [m, n, k] = match executor.hardware.fragment(instruction, element) {
        // As in large products, a row of a panel has 128 bytes, and one instruction reads across two panels.
        Some([m, n, k]) if instruction == Instruction::Wgmma => [(8, m, 1), (1, n, 16), (1, k, 4)],
        Some([m, n, k]) if instruction.is_ptx() => [(4, m, 2), (1, n, 2), (1, k, 2)],
        Some([m, n, k]) => [(2, m, 1), (1, n, 2), (1, k, 2)],
        None => [(2, 4, 2), (1, 2, 4), (1, 1, 8)],
    }
    .map(|(planes, units, registers)| Cut::new(planes, units, registers));
    Partitioning { m, n, k, width }
}

/// An operand whose rows are padded to whole lines with NaN, and its strides on the free axis and on K.
fn upload(
    executor: &Executor,
    free: usize,
    along_k: bool,
    element: Element,
    value: impl Fn(usize, usize) -> f32,
) -> (cubecl::server::Handle, [usize; 2]) {
    let (rows, columns) = if along_k { (free, EXTENTS[2]) } else { (EXTENTS[2], free) };
    let pitch = columns.next_multiple_of(LINE_BYTES);
    let values = (0..rows * pitch).map(|at| match (at / pitch, at % pitch) {
        (_, column) if column >= columns => f32::NAN,
        (row, column) if along_k => value(row, column),
        (row, column) => value(column, row),
    });
    (executor.client.create_from_slice(&element.encode(values)), if along_k { [pitch, 1] } else { [1, pitch] })
}
