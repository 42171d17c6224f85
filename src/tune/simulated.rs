//! One bucket on a simulated device, whose true times are the cost model's with an error for each kernel.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use fastrand::Rng;

use super::bench::{Bench, Contender, Setback};
use super::pick::share_kernels;
use super::rank::{Candidate, rank};
use crate::Determinism;
use crate::kernels::matmul::ProductFamily;
use crate::lock::locked;
use crate::signature::Signature;
use crate::testing::{CudaCompiler, signature};
use crate::tile::{Class, Element, Hardware, Merge, Plan, Space};

/// Times are in seconds.
#[derive(Clone)]
pub struct Machine {
    pub hardware: Hardware,
    pub element: Element,
    /// The shortest and the longest.
    pub compile: [f64; 2],
    /// The host's time for a call, of which a third is our own launch.
    pub host: f64,
    /// The share of that which a timing takes in.
    pub host_in_timings: f64,
    /// A timing is off by up to this share, unless it meets another program's work.
    pub noise: f64,
}

impl Machine {
    pub fn h100() -> Self {
        let hardware = Hardware::h100(CudaCompiler::Cpp);
        Self { hardware, element: Element::F16, compile: [1.0, 5.0], host: 20e-6, host_in_timings: 0.5, noise: 0.03 }
    }

    pub fn software() -> Self {
        let hardware = Hardware { class: Class::Cpu, processors: 2, plane: 8, ..Hardware::webgpu() };
        Self { hardware, element: Element::F32, compile: [0.7, 2.0], host: 150e-6, host_in_timings: 0.0, noise: 0.15 }
    }
}

#[derive(Clone)]
pub struct Simulated {
    pub machine: Machine,
    pub bucket: Signature,
    pub ranked: Arc<[Candidate]>,
    /// The true time of every kernel over the model's.
    pub scale: f64,
    /// Further factors on the pick's kernel under any merge, and on the pick alone.
    pub slow_kernel: f64,
    pub slow_split: f64,
    /// Burn's time over that of a good pick. With NaN its kernel fails.
    pub burn: f64,
    pub wrong: Vec<Plan>,
    /// Each plan's result is its own rounding error.
    pub is_noise: bool,
    /// The share of timings that come back empty.
    pub empty: f64,
    pub random: Rng,
    pub clock: Rc<Cell<f64>>,
    /// With no epilogue, in order.
    pub compiled: Vec<Plan>,
    pub has_burn_tuned: bool,
    pub runs: usize,
}

impl Simulated {
    pub fn new(machine: &Machine, extents: [usize; 3]) -> Self {
        let bucket = signature(extents, "NN", machine.element).bucket();
        Self {
            machine: machine.clone(),
            bucket,
            ranked: ranking(bucket, &machine.hardware),
            scale: 1.0,
            slow_kernel: 1.0,
            slow_split: 1.0,
            burn: 2.0,
            wrong: Vec::new(),
            is_noise: false,
            empty: 0.0,
            random: Rng::with_seed(1),
            clock: Rc::default(),
            compiled: Vec::new(),
            has_burn_tuned: false,
            runs: 0,
        }
    }

    pub fn pick(&self) -> Plan {
        self.ranked[0].plan
    }

    pub fn estimate(&self) -> f64 {
        self.ranked[0].estimate.as_secs_f64()
    }

    pub fn seconds(&self, contender: Contender) -> f64 {
        let Contender::Plan(plan) = contender else { return self.scale * self.burn * self.estimate() };
        let kernel = plan.with_merge(Merge::Whole);
        let error = match kernel == self.pick().with_merge(Merge::Whole) {
            true => self.slow_kernel * if plan == self.pick() { self.slow_split } else { 1.0 },
            false => {
                0.85 + 0.4 * BuildHasherDefault::<DefaultHasher>::default().hash_one(kernel) as f64 / 2f64.powi(64)
            }
        };
        self.scale * error * self.ranked.iter().find(|it| it.plan == plan).unwrap().estimate.as_secs_f64()
    }

    /// What a timing shows of a run of these seconds. One in twenty meets another program's work.
    pub fn timing(&mut self, seconds: f64) -> f64 {
        let Machine { host, host_in_timings, noise, .. } = self.machine;
        let error = if self.random.f64() < 0.05 { 3.0 } else { 1.0 + noise * (2.0 * self.random.f64() - 1.0) };
        (seconds + host * host_in_timings) * error
    }

    /// Gives the seconds that it took.
    pub fn compile(&mut self) -> f64 {
        let [shortest, longest] = self.machine.compile;
        let seconds = shortest + (longest - shortest) * self.random.f64();
        self.pass(seconds);
        seconds
    }

    fn pass(&self, seconds: f64) {
        self.clock.set(self.clock.get() + seconds);
    }

    fn run(&mut self, contender: Contender) -> f64 {
        if let Contender::Plan(plan) = contender
            && !self.compiled.iter().any(|it| share_kernels(it, &plan))
        {
            self.compiled.push(plan);
            self.compile();
        }
        let seconds = self.seconds(contender);
        self.runs += 1;
        self.pass(seconds + self.machine.host);
        seconds
    }
}

/// The tests share these, since ranking takes longer than simulating. A search copies one at each turn, so it is thinned.
fn ranking(bucket: Signature, hardware: &Hardware) -> Arc<[Candidate]> {
    type Ranking = ((Signature, String), Arc<[Candidate]>);
    static KNOWN: Mutex<Vec<Ranking>> = Mutex::new(Vec::new());
    let (mut known, key) = (locked(&KNOWN), (bucket, hardware.name.clone()));
    if let Some((_, ranked)) = known.iter().find(|it| it.0 == key) {
        return ranked.clone();
    }
    let ranked = rank(&ProductFamily::AnyLoad, &bucket, hardware, Determinism::Off);
    let is_kept = |(nth, it): &(usize, &Candidate)| {
        *nth < 300 || nth.is_multiple_of(50) || share_kernels(&it.plan, &ranked[0].plan)
    };
    let kept: Arc<[Candidate]> = ranked.iter().enumerate().filter(is_kept).map(|(_, it)| *it).collect();
    known.push((key, kept.clone()));
    kept
}

impl Bench for Simulated {
    fn space(&self) -> Space {
        self.bucket.space
    }

    fn ranking(&mut self) -> Vec<Candidate> {
        self.pass(0.02);
        self.ranked.to_vec()
    }

    fn admits(&mut self, _: &Plan) -> Result<bool, Setback> {
        Ok(true)
    }

    fn prepare(&mut self, contender: Contender) -> Result<(), Setback> {
        if contender == Contender::Burn {
            if self.burn.is_nan() {
                return Err(Setback::Broken("no kernel".into()));
            }
            self.has_burn_tuned = true;
            for _ in 0..30 {
                self.compile();
                self.pass(15.0 * self.seconds(contender));
            }
        }
        self.run(contender);
        Ok(())
    }

    fn compare(&mut self, plan: Plan, others: &[Plan]) -> Result<Vec<bool>, Setback> {
        for plan in others.iter().chain([&plan]) {
            self.run(Contender::Plan(*plan));
        }
        let is_right = |plan: &Plan| !self.is_noise && !self.wrong.contains(plan);
        Ok(others.iter().map(|other| is_right(other) && is_right(&plan)).collect())
    }

    fn time(&mut self, contender: Contender) -> Result<f64, Setback> {
        let seconds = self.run(contender);
        if self.random.f64() < self.empty { Err(Setback::Inconclusive) } else { Ok(self.timing(seconds)) }
    }

    fn answers_later(&self) -> bool {
        false
    }

    fn race(&mut self, champion: Plan, challenger: Contender) -> Result<f64, Setback> {
        Ok(self.time(challenger)? / self.time(Contender::Plan(champion))?)
    }

    fn drain(&mut self) {}
}
