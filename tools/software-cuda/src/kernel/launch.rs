//! A launch: its limits, and its blocks one after another.

use std::fmt::{self, Display};
use std::sync::Arc;

use super::scheduler::{Incident, Scheduler, Strand};
use super::{Kernel, quote};
use crate::card::{LARGEST_BLOCK, LARGEST_GRID, MOST_THREADS};
use crate::finding::Finding;
use crate::machine::{ALL_LANES, Block, GlobalMemory, LANES, Warp, mask_of, per_lane};
use crate::ptx::Special;

#[derive(Clone, Copy)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
}

impl Geometry {
    fn threads(&self) -> usize {
        self.block.iter().map(|&extent| extent as usize).product()
    }
}

/// The coordinates of the `nth` item of a box, in which x runs fastest.
fn coordinates(nth: u64, extents: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = extents.map(u64::from);
    [nth % x, nth / x % y, nth / x / y]
}

pub struct Launch {
    kernel: Arc<Kernel>,
    geometry: Geometry,
    parameters: Vec<u8>,
}

impl Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {:?} blocks of {:?}", self.kernel.name, self.geometry.grid, self.geometry.block)
    }
}

/// What came of a launch.
#[derive(Default)]
pub struct Run {
    pub ticks: u64,
    /// The findings that the kernel was allowed to outlive.
    pub hazards: Vec<Finding>,
    pub failure: Option<Finding>,
}

impl Launch {
    /// The error says which limit the launch would break. `most_dynamic_bytes` is what the kernel has opted in to.
    pub fn new(
        kernel: Arc<Kernel>,
        geometry: Geometry,
        most_dynamic_bytes: usize,
        parameters: Vec<u8>,
    ) -> Result<Self, String> {
        let Geometry { grid, block, dynamic_shared_bytes } = geometry;
        let fits = |extents: [u32; 3], most: [u32; 3]| (0..3).all(|axis| (1..=most[axis]).contains(&extents[axis]));
        let most_threads = kernel.most_threads.unwrap_or(MOST_THREADS).min(MOST_THREADS) as usize;
        let broken = if !fits(grid, LARGEST_GRID) {
            format!("a grid of {grid:?}")
        } else if !fits(block, LARGEST_BLOCK) || geometry.threads() > most_threads {
            format!("blocks of {block:?}, since it takes at most {most_threads} threads")
        } else if let Some(required) = kernel.required_block.filter(|&required| required != block) {
            format!("blocks of {block:?}, since it requires {required:?}")
        } else if dynamic_shared_bytes > most_dynamic_bytes {
            format!("{dynamic_shared_bytes} bytes of dynamic shared memory, having opted in to {most_dynamic_bytes}")
        } else {
            return Ok(Self { kernel, geometry, parameters });
        };
        Err(format!("{} cannot be launched with {broken}", kernel.name))
    }

    pub fn run(&self, card: usize, global: &mut GlobalMemory, keeps_going: bool) -> Run {
        let Self { kernel, geometry, parameters } = self;
        let warps = geometry.threads().div_ceil(LANES);
        let mut scheduler = Scheduler::new(kernel, Block::new(card, global, parameters, warps), keeps_going);
        let new_warp = |index| Warp::new(index, kernel.layout.registers(), kernel.local_bytes);
        let mut strands: Vec<_> = (0..warps).map(new_warp).map(Strand::new).collect();
        let (specials, mut run) = (kernel.layout.specials(), Run::default());

        for nth in 0..geometry.grid.iter().map(|&extent| u64::from(extent)).product() {
            let block = coordinates(nth, geometry.grid);
            scheduler.block.restart(kernel.static_shared_bytes + geometry.dynamic_shared_bytes);
            for Strand { warp, .. } in &mut strands {
                let first = warp.index * LANES;
                warp.restart(mask_of(|lane| first + lane < geometry.threads()));
                for &(special, register) in specials.iter().filter(|(special, _)| nth == 0 || varies_by_block(*special))
                {
                    let values = per_lane(|lane| self.special(special, block, first + lane, scheduler.ticks));
                    warp.registers.write(register, ALL_LANES, values);
                }
            }
            let outcome = scheduler.run_block(&mut strands);
            let new_hazards = scheduler.hazards.iter().flatten().skip(run.hazards.len());
            run.hazards.extend(new_hazards.map(|incident| self.finding(incident, block)));
            if let Err(incident) = outcome {
                run.failure = Some(self.finding(&incident, block));
                break;
            }
        }
        Run { ticks: scheduler.ticks, ..run }
    }

    #[inline(always)]
    fn special(&self, special: Special, block: [u64; 3], thread: usize, ticks: u64) -> u64 {
        match special {
            Special::Thread(axis) => coordinates(thread as u64, self.geometry.block)[axis],
            Special::BlockSize(axis) => self.geometry.block[axis].into(),
            Special::Block(axis) => block[axis],
            Special::GridSize(axis) => self.geometry.grid[axis].into(),
            Special::Lane => (thread % LANES) as u64,
            Special::Warp => (thread / LANES) as u64,
            Special::LanesBelow => (1 << (thread % LANES)) - 1,
            Special::DynamicSharedBytes => self.geometry.dynamic_shared_bytes as u64,
            Special::Clock => ticks,
            Special::Constant(value) => value.into(),
        }
    }

    fn finding(&self, Incident { fault, warp, line }: &Incident, block: [u64; 3]) -> Finding {
        let thread = coordinates((warp * LANES + fault.lane.unwrap_or(0)) as u64, self.geometry.block);
        let (name, line) = (&self.kernel.name, quote(&self.kernel.text, *line));
        let text = format!(
            "{}\n    in {name}, block {block:?}, thread {thread:?} of warp {warp}\n    at {line}",
            fault.detail
        );
        Finding::new(fault.kind, text)
    }
}

fn varies_by_block(special: Special) -> bool {
    matches!(special, Special::Block(_) | Special::Clock)
}
