use std::ops::RangeInclusive;
use std::time::Duration;

use burn::tensor::{Device, ExecutionError};

use crate::signature::round_up;
use crate::tile::IS_NATIVE;
use crate::tune::{Request, Tuning, tuning};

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
    representatives(lengths).into_iter().try_for_each(|length| finish(device, run(length)))
}

/// [`warm_up`], and then a search for faster kernels for up to `time`, so that a server tunes before it serves.
///
/// It calls `run` over the same lengths again and again, and spends the time first where the most is to be gained. After
/// each of those calls, `progress` gets the time used so far and the process's [`tuning`](crate::tuning). It ends sooner if
/// nothing is left to try. Winners are stored, and a later call goes on with a search that this one leaves unfinished.
///
/// The first and the last pass over the lengths compile the model's kernels and the winners, and are not part of `time`.
/// A compile or Burn's own tuning starts only if it is expected to fit, but cannot be cut short. Nothing is searched under
/// [`Tune::Off`](crate::Tune::Off), under a determinism mode, or in a browser.
///
/// `run` should give the model varied values, since operands that are all zero cannot verify a kernel.
///
/// # Errors
/// The device's, if a run failed.
///
/// ```
/// use std::time::Duration;
///
/// use burn::prelude::*;
///
/// burn_tile::install()?;
/// let device = Device::default();
/// let layer = burn::nn::LinearConfig::new(16, 16).init(&device);
/// let run = |length| layer.forward(Tensor::<2>::ones([length, 16], &device));
/// burn_tile::warm_up_for(&device, 1..=2, Duration::from_secs(2), run, |time, tuning| println!("{time:.1?}: {tuning}"))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn warm_up_for<T>(
    device: &Device,
    lengths: RangeInclusive<usize>,
    time: Duration,
    mut run: impl FnMut(usize) -> T,
    mut progress: impl FnMut(Duration, Tuning),
) -> Result<(), ExecutionError> {
    if !IS_NATIVE {
        return warm_up(device, lengths, run);
    }
    let mut request = Request::open();
    warm_up(device, lengths.clone(), &mut run)?;
    request.allow(time);
    let mut was_idle = false;
    'search: loop {
        let steps = tuning().steps;
        for length in representatives(lengths.clone()) {
            finish(device, run(length))?;
            progress(request.elapsed(), tuning());
            if request.elapsed() >= time {
                break 'search;
            }
        }
        match (tuning().steps == steps, was_idle) {
            (true, true) => break,
            // The others may be waiting for a bucket that only the first pass called.
            (true, false) => request.forget_bids(),
            (false, _) => {}
        }
        was_idle = tuning().steps == steps;
    }
    drop(request);
    warm_up(device, lengths, run)
}

/// Burn drops the work for a result that nobody holds.
fn finish<T>(device: &Device, _result: T) -> Result<(), ExecutionError> {
    if IS_NATIVE { device.sync() } else { device.flush() }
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
