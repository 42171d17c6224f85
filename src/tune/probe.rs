//! Counts the processors of a GPU whose API does not.
//!
//! A cube of this kernel keeps one processor's arithmetic busy. So many cubes take as many times the time of one as
//! each processor has to run.

use cubecl::prelude::*;

use crate::tile::{Element, Executor, launch};
use crate::timing;

/// One cube runs for about this long, which dwarfs a launch.
const SECONDS: f64 = 5e-4;
const MOST_ROUNDS: usize = 1 << 15;
const MOST_CUBES: usize = 1 << 14;
/// With this many cubes to a processor, a last wave that is not full hardly shows.
const WAVES: f64 = 8.0;
/// Independent sums in a unit, which hide each other's latency.
const CHAINS: usize = 8;

pub async fn count_processors(executor: Executor) -> Option<usize> {
    let (units, sink) = (executor.hardware.flat_units(), executor.rows(1, 1, Element::F32));
    let time = |cubes: usize, rounds: usize| {
        // SAFETY: the kernel writes the one cell, at most.
        let run = || unsafe { launch!((&executor, cubes, units), spin(sink.argument(), rounds)) };
        let readings = [(); 3].map(|()| executor.client.profile(run, "burn-tile probe").ok());
        async move {
            let mut times = Vec::new();
            for ((), reading) in readings.into_iter().flatten() {
                times.extend(timing::seconds(reading).await);
            }
            times.into_iter().min_by(f64::total_cmp)
        }
    };
    infer(time).await.filter(|_| super::confirm(&executor.client, [&sink.buffer]).is_ok())
}

async fn infer<T: Future<Output = Option<f64>>>(mut time: impl FnMut(usize, usize) -> T) -> Option<usize> {
    let mut rounds = 16;
    // A browser's timer is so coarse that it reads a short run as nothing.
    while time(1, rounds).await.is_none_or(|alone| alone < SECONDS) && rounds < MOST_ROUNDS {
        rounds *= 2;
    }
    let (mut alone, mut cubes) = (time(1, rounds).await?, 8);
    while cubes <= MOST_CUBES {
        let together = time(cubes, rounds).await?;
        // The clock may have risen under the load.
        alone = alone.min(time(1, rounds).await?);
        if together >= WAVES * alone {
            return Some(((cubes as f64 * alone / together).round() as usize).max(1));
        }
        cubes *= 2;
    }
    None
}

#[cube(launch, launch_unchecked)]
fn spin(sink: &mut [f32], rounds: usize) {
    let mut sums = Array::<f32>::new(CHAINS);
    #[unroll]
    for chain in 0..CHAINS {
        sums[chain] = f32::cast_from(UNIT_POS as usize + chain) / 1024.0f32;
    }
    for _ in 0..rounds {
        #[unroll]
        for step in 0..8 * CHAINS {
            sums[step % CHAINS] = fma(sums[step % CHAINS], sums[step % CHAINS], -0.75f32);
        }
    }
    let mut total = 0.0f32;
    #[unroll]
    for chain in 0..CHAINS {
        total += sums[chain];
    }
    // A compiler cannot tell that this never holds.
    if total == -1e9f32 {
        sink[0] = total;
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use cubecl::future::block_on;

    fn infer(mut time: impl FnMut(usize, usize) -> Option<f64>) -> Option<usize> {
        block_on(super::infer(|cubes, rounds| ready(time(cubes, rounds))))
    }

    #[test]
    fn the_count_follows_from_waves_of_cubes() {
        for processors in [1, 7, 8, 10, 40, 48, 132, 170] {
            let mut clock = 0.5;
            let found = infer(|cubes, rounds| {
                clock = f64::min(1.0, clock * 1.1);
                Some(2e-5 + cubes.div_ceil(processors) as f64 * rounds as f64 * 1e-7 / clock)
            });
            assert!(found.unwrap().abs_diff(processors) * 8 <= processors, "{found:?} of {processors}");
        }
        let coarse = |cubes: usize, rounds| (cubes.div_ceil(10) as f64 * rounds as f64 * 1e-3).floor() * 1e-4;
        assert_eq!(infer(|cubes, rounds| Some(coarse(cubes, rounds)).filter(|it| *it > 0.0)), Some(10));
        assert_eq!(infer(|_, _| None), None);
        assert_eq!(infer(|_, _| Some(1e-3)), None, "a timer that is stuck counts nothing");
    }
}
