//! What each bucket stands to gain, judged from its share of the time and from what the device does for the others.

use crate::signature::Signature;
use crate::tile::Space;

/// Use fades with this time constant, in seconds.
pub const MEMORY: f64 = 20.0;
/// Past this many buckets, the least used one is forgotten.
const MAX_BUCKETS: usize = 256;
/// A call also passes through Burn's queue and CubeCL's thread, so the host takes about this multiple of our own launch.
const HOST_FACTOR: f64 = 2.0;
/// Another bucket's speed is within reach if its terms for each byte are within this factor, and if it is not smaller
/// by more than the second.
const ALIKE_INTENSITY: f64 = 4.0;
const ALIKE_SIZE: f64 = 8.0;
/// Assumed where no cost model describes the device.
const UNKNOWN_SLACK: f64 = 2.0;
/// A first call that took less than this many seconds found its kernel compiled.
pub const SHORTEST_COMPILE: f64 = 0.05;
/// Assumed until one has been seen.
const USUAL_COMPILE: f64 = 1.0;

/// A device's number, and one of its buckets.
pub type Key = (usize, Signature);

/// What a bucket knows of itself. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub problem: Signature,
    /// The device's time for that problem, as sampled and as the cost model has it.
    pub run: f64,
    pub estimate: Option<f64>,
    /// The host's time to launch it, and to compile it.
    pub launch: f64,
    pub compile: f64,
    /// The device's time for all of its calls: since the last reading, and in all runs of the program.
    pub recent: f64,
    pub used: f64,
}

impl Reading {
    /// This much of a run passes while the host is busy anyway, or is the host's own time that a sample took in.
    fn hidden(&self) -> f64 {
        HOST_FACTOR * self.launch
    }

    fn bytes(&self) -> f64 {
        let Space { batch, k, .. } = self.problem.space;
        let operands = self.problem.footprint().iter().sum::<f64>() * batch as f64 * k as f64;
        (operands + self.problem.space.cells() as f64) * self.problem.element.bytes() as f64
    }

    /// The time that this problem would take under the roofline that `other` has reached, if the two are alike.
    fn run_at_speed_of(&self, other: &Self) -> Option<f64> {
        let kind = |it: &Signature| (it.operation, it.notation, it.element);
        let (work, bytes) = (self.problem.work() / other.problem.work(), self.bytes() / other.bytes());
        let (most, least) = (work.max(bytes), work.min(bytes));
        let is_alike = kind(&self.problem) == kind(&other.problem) && most <= ALIKE_SIZE.min(ALIKE_INTENSITY * least);
        is_alike.then_some(other.run * most)
    }
}

/// What the survey makes of a bucket. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Prospect {
    pub key: Key,
    pub run: f64,
    pub used: f64,
    /// Of the program's recent time.
    pub share: f64,
    /// Its time over the time that seems within reach.
    pub slack: f64,
    /// The share of a saving on the device that the program would feel. It is low where the host is the bottleneck.
    pub exposure: f64,
    /// What one of its plans is expected to take to compile, and the most that any has taken.
    pub compile: f64,
    pub longest_compile: f64,
}

struct Standing {
    key: Key,
    reading: Reading,
    /// Its use, faded up to the time `at`.
    lately: f64,
    at: f64,
}

#[derive(Default)]
pub struct Survey {
    standings: Vec<Standing>,
    began: Option<f64>,
}

impl Survey {
    /// `now` leaves out the time that tuning has taken.
    pub fn note(&mut self, now: f64, device: usize, mut reading: Reading) -> Prospect {
        let key = (device, reading.problem.bucket());
        let lately = |it: &Standing| it.lately * fading(now - it.at);
        let earlier = self.standings.iter().position(|it| it.key == key).map(|nth| self.standings.swap_remove(nth));
        reading.compile = earlier.as_ref().map_or(0.0, |it| it.reading.compile).max(reading.compile);
        let own = Standing { key, reading, lately: earlier.as_ref().map_or(0.0, lately) + reading.recent, at: now };
        if self.standings.len() >= MAX_BUCKETS {
            self.standings.sort_by(|a, b| lately(b).total_cmp(&lately(a)));
            self.standings.pop();
        }

        let others = || self.standings.iter().filter(|it| it.key.0 == device);
        let all = || others().chain([&own]);
        let age = now - *self.began.get_or_insert(now - reading.recent);
        let period = (MEMORY * (1.0 - fading(age))).max(own.lately).max(f64::MIN_POSITIVE);
        let felt = |it: &Standing| lately(it) * (1.0 - it.reading.hidden() / it.reading.run).max(0.0);
        let busy = (all().map(felt).sum::<f64>() / period).min(1.0);
        let compiles = || all().map(|it| it.reading.compile).filter(|it| *it > SHORTEST_COMPILE);
        let compile = median(compiles().collect()).unwrap_or(USUAL_COMPILE).max(reading.compile);
        let prospect = Prospect {
            key,
            run: reading.run,
            used: reading.used,
            share: own.lately / period,
            slack: slack(&reading, others().map(|it| &it.reading)),
            // Burn's own kernels are out of sight, so a device that looks half idle may yet be the bottleneck.
            exposure: busy * busy,
            compile,
            longest_compile: compiles().fold(compile, f64::max),
        };
        self.standings.push(own);
        prospect
    }

    /// A driver may put off part of a compile until the kernel runs, so a pause can show more than a first call did.
    pub fn note_compile(&mut self, key: &Key, seconds: f64) {
        if let Some(standing) = self.standings.iter_mut().find(|it| it.key == *key) {
            standing.reading.compile = standing.reading.compile.max(seconds);
        }
    }
}

/// Two things tell what is within reach: the cost model, scaled by how the device's other buckets compare with it, and
/// the best roofline that a like bucket has reached. Each errs, so the model's time counts unless a like bucket shows that
/// it is too hopeful, and then their geometric mean.
fn slack<'a>(own: &Reading, others: impl Iterator<Item = &'a Reading>) -> f64 {
    let Some(estimate) = own.estimate else { return UNKNOWN_SLACK };
    let peers: Vec<&Reading> = others.filter(|it| it.run > 2.0 * it.hidden()).collect();
    // The model's own rates have one vote, which decides for a bucket that is alone.
    let scales = peers.iter().filter_map(|it| Some(it.run / it.estimate?)).chain([1.0]);
    let modelled = estimate * median(scales.collect()).unwrap_or(1.0);
    let shown = peers.iter().filter_map(|it| own.run_at_speed_of(it)).reduce(f64::min);
    own.run / (shown.map_or(modelled, |it| (it.max(modelled) * modelled).sqrt()) + own.hidden())
}

pub fn fading(seconds: f64) -> f64 {
    (-seconds.max(0.0) / MEMORY).exp()
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
