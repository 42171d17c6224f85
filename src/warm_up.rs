use std::ops::RangeInclusive;

use burn::tensor::{Device, ExecutionError};

use crate::signature::round_up;

/// Compiles the kernels that a model needs for any length in `lengths`, so that no later request waits for a compile.
///
/// It calls `run` with one length for each bucket of sizes and alignment, longest first: about eight for each
/// doubling of the range. `run` should do what a request does, at the batch size that requests have.
///
/// # Errors
/// The device's, if a run failed.
///
/// ```
/// use burn::prelude::*;
///
/// burn_tile::install()?;
/// let device = Device::default();
/// let layer = burn::nn::LinearConfig::new(16, 16).init(&device);
/// burn_tile::warm_up(&device, 1..=4, |length| layer.forward(Tensor::<2>::ones([length, 16], &device)))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn warm_up<T>(
    device: &Device,
    lengths: RangeInclusive<usize>,
    mut run: impl FnMut(usize) -> T,
) -> Result<(), ExecutionError> {
    representatives(lengths).into_iter().try_for_each(|length| {
        // Burn drops the work for a result that nobody holds.
        let _result = run(length);
        if cfg!(target_family = "wasm") { device.flush() } else { device.sync() }
    })
}

fn representatives(lengths: RangeInclusive<usize>) -> Vec<usize> {
    /// The elements in the widest line.
    const LINE: usize = 8;
    let (least, mut top) = ((*lengths.start()).max(1), *lengths.end());
    let mut found = Vec::new();
    while top >= least {
        let bucket = round_up(top);
        let below = if bucket.is_power_of_two() { bucket * 3 / 4 } else { bucket / 3 * 2 };
        let first = least.max(below + 1);
        // Even lengths come from the bucket's low end, since a batch times a length may span two buckets.
        let (high, low) = (|| (first..=top).rev().take(LINE), || (first..=top).take(LINE));
        let aligned_to = |width: usize| move |length: &usize| 1 << (length | LINE).trailing_zeros() == width;
        let each = [
            high().find(aligned_to(8)),
            high().find(aligned_to(1)),
            low().find(aligned_to(4)),
            low().find(aligned_to(2)),
        ];
        found.extend(each.into_iter().flatten());
        top = first - 1;
    }
    found
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_bucket_and_alignment_of_a_range_is_visited_once() {
        let kind = |length: usize| (round_up(length), length.trailing_zeros().min(3));
        for (first, last) in [(1, 1), (0, 5), (1, 512), (37, 1000), (9, 8)] {
            let mut visited: Vec<_> = representatives(first..=last)
                .into_iter()
                .inspect(|it| assert!((first..=last).contains(it)))
                .map(kind)
                .collect();
            visited.sort_unstable();
            assert_eq!(visited, Vec::from_iter((first.max(1)..=last).map(kind).collect::<BTreeSet<_>>()));
        }
    }
}
