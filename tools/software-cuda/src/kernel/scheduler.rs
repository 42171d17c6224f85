//! Runs one block to its end. Each warp runs as far ahead of the others as its barriers let it.

use super::paths::{Path, Paths};
use super::{Action, Kernel};
use crate::finding::Kind;
use crate::machine::{Block, Fault, Mask, Stop, Wait, Warp, lanes_of};

/// A warp gives way after this many ticks, in case it is polling for another.
const TIME_SLICE: u64 = 1 << 20;
/// A block that has run for this many ticks, which is minutes of the host's time, is taken to be endless.
const MOST_TICKS: u64 = 1 << 34;

/// A fault, and where it happened.
pub struct Incident {
    pub fault: Box<Fault>,
    pub warp: usize,
    pub line: u32,
}

impl Incident {
    fn new(mut fault: Box<Fault>, warp: &Warp, lanes: Mask) -> Self {
        fault.lane = fault.lane.or(lanes_of(lanes).next());
        Self { fault, warp: warp.index, line: warp.line }
    }
}

pub struct Scheduler<'k, 'b> {
    kernel: &'k Kernel,
    pub block: Block<'b>,
    /// The cost of all instructions so far. It stands still exactly when every warp is blocked.
    pub ticks: u64,
    /// Where hazards are gathered if the kernel goes on after them. Only the first of each line is kept.
    pub hazards: Option<Vec<Incident>>,
}

/// A warp, with where its lanes are and what the first of them last waited for.
pub struct Strand {
    pub warp: Warp,
    paths: Paths,
    wait: Option<Wait>,
}

impl Strand {
    pub fn new(warp: Warp) -> Self {
        Self { warp, paths: Paths::default(), wait: None }
    }
}

impl<'k, 'b> Scheduler<'k, 'b> {
    pub fn new(kernel: &'k Kernel, block: Block<'b>, keeps_going: bool) -> Self {
        Self { kernel, block, ticks: 0, hazards: keeps_going.then(Vec::new) }
    }

    pub fn run_block(&mut self, strands: &mut [Strand]) -> Result<(), Incident> {
        strands.iter_mut().for_each(|strand| strand.paths.add(Path { step: 0, lanes: strand.warp.live, rank: 0 }));
        let (deadline, mut was_stuck) = (self.ticks + MOST_TICKS, false);
        while self.block.live_warps > 0 {
            let before = self.ticks;
            strands.iter_mut().try_for_each(|strand| self.run_warp(strand, was_stuck))?;
            let is_stuck = self.ticks == before;
            if (is_stuck && was_stuck) || self.ticks > deadline {
                return Err(self.explain_deadlock(strands));
            }
            was_stuck = is_stuck;
        }
        strands
            .iter_mut()
            .try_for_each(|Strand { warp, .. }| self.block.finish(warp).map_err(|fault| Incident::new(fault, warp, 1)))
    }

    /// Lanes pass others of their warp that wait at a barrier only if `may_overtake`, since they then stay diverged.
    fn run_warp(&mut self, strand: &mut Strand, may_overtake: bool) -> Result<(), Incident> {
        let (end, mut nth) = (self.ticks + TIME_SLICE, 0);
        while let Some(path) = strand.paths.get(nth).filter(|_| self.ticks < end) {
            let Some(wait) = self.run_path(strand, nth, path)? else {
                (nth, strand.wait) = (0, None);
                continue;
            };
            if nth == 0 {
                strand.wait = Some(wait);
            }
            if !may_overtake && !matches!(wait, Wait::Lanes(_)) {
                break;
            }
            nth += 1;
        }
        Ok(())
    }

    /// Runs to the end of a basic block. Gives a wait only if not even one instruction could run.
    fn run_path(&mut self, strand: &mut Strand, nth: usize, path: Path) -> Result<Option<Wait>, Incident> {
        let (Strand { warp, paths, .. }, steps) = (strand, &self.kernel.steps);
        let mut index = path.step;
        let leaving = loop {
            let step = &steps[index];
            let active = path.lanes & warp.registers.test(step.guard);
            warp.line = step.line;
            let Action::Run(operation) = &step.action else { break active };
            if active != 0 {
                let outcome = operation(warp, &mut self.block, active);
                self.take_hazard(warp)?;
                match outcome {
                    Ok(()) => {}
                    Err(Stop::Fault(fault)) => return Err(Incident::new(fault, warp, active)),
                    Err(Stop::Wait(wait)) if index == path.step => return Ok(Some(wait)),
                    Err(Stop::Wait(_)) => {
                        paths.remove(nth);
                        paths.add(Path { step: index, rank: step.position.rank, ..path });
                        return Ok(None);
                    }
                }
            }
            if steps[index + 1].position.starts_block {
                break 0;
            }
            self.ticks += u64::from(step.cost);
            index += 1;
        };
        paths.remove(nth);
        self.leave_block(warp, paths, index, leaving, path.lanes & !leaving).map(|()| None)
    }

    /// After the last step of a basic block, the `leaving` lanes take its branch and the `staying` ones fall through.
    fn leave_block(
        &mut self,
        warp: &mut Warp,
        paths: &mut Paths,
        index: usize,
        leaving: Mask,
        staying: Mask,
    ) -> Result<(), Incident> {
        let steps = &self.kernel.steps;
        let mut send = |lanes, step: usize| {
            if lanes != 0 {
                paths.add(Path { step, lanes, rank: steps[step].position.rank_from(&steps[index].position) });
            }
        };
        self.ticks += u64::from(steps[index].cost);
        send(staying, index + 1);
        match &steps[index].action {
            Action::Run(_) => {}
            Action::Branch(destination) => send(leaving, *destination),
            Action::Switch(selector, destinations) => {
                for lane in lanes_of(leaving) {
                    let Some(&destination) = destinations.get(warp.registers.row(*selector)[lane] as usize) else {
                        let fault = Fault::new(Kind::IllegalInstruction, "the index is past the branch's targets");
                        return Err(Incident::new(fault, warp, 1 << lane));
                    };
                    send(1 << lane, destination);
                }
            }
            Action::Exit => {
                warp.live &= !leaving;
                self.block.live_warps -= usize::from(warp.live == 0);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn take_hazard(&mut self, warp: &Warp) -> Result<(), Incident> {
        if self.block.shared.shadow.hazard.is_none() {
            return Ok(());
        }
        let incident = self.block.shared.shadow.hazard.take().map(|fault| Incident::new(fault, warp, warp.live));
        match &mut self.hazards {
            Some(hazards) if hazards.iter().any(|known| known.line == warp.line) => {}
            Some(hazards) => hazards.extend(incident),
            None => return incident.map_or(Ok(()), Err),
        }
        Ok(())
    }

    /// Blames the wait that is most likely the cause of the others: for lanes, then for an mbarrier, then any.
    fn explain_deadlock(&mut self, strands: &[Strand]) -> Incident {
        let unfinished = strands.iter().filter_map(|strand| Some((strand, strand.paths.get(0)?)));
        let suspect = unfinished.min_by_key(|(strand, _)| match strand.wait {
            None => 0,
            Some(Wait::Lanes(_)) => 1,
            Some(Wait::Mbarrier(_)) => 2,
            Some(Wait::Warpgroup | Wait::Barrier(_)) => 3,
        });
        let (strand, path) = suspect.expect("a block that has not ended has a path");
        let (kind, detail) = match strand.wait {
            None => (Kind::Deadlock, "the block has run for so long that it is taken to be endless".into()),
            Some(Wait::Lanes(lanes)) => (Kind::PartialWarp, format!("the lanes {lanes:#010x} never join the others")),
            Some(Wait::Warpgroup) => (Kind::Deadlock, "another warp of the warpgroup never commits its wgmma".into()),
            Some(Wait::Barrier(number)) => (Kind::Deadlock, format!("not all threads reach barrier {number}")),
            Some(Wait::Mbarrier(address)) => match self.block.mbarriers.at(address) {
                Ok(mbarrier) => (Kind::Deadlock, format!("the thread waits for ever at {mbarrier}")),
                Err(fault) => (fault.kind, fault.detail),
            },
        };
        let line = self.kernel.steps[path.step].line;
        Incident { line, ..Incident::new(Fault::new(kind, detail), &strand.warp, path.lanes) }
    }
}
