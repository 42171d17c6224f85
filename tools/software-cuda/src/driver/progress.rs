//! Runs as much of the streams' work as a waiting thread needs, and no more. So a consumer that does not wait for its
//! producer always sees stale data.

use std::sync::Condvar;
use std::time::{Duration, Instant};

use super::stream::{Mark, Work};
use super::{Driver, Handle, Locked, lock};
use crate::finding::{Finding, Kind};
use crate::settings::SETTINGS;
use crate::status::Error;

/// How long a thread waits for another's call to NCCL. That thread may be compiling kernels meanwhile.
const PATIENCE: Duration = Duration::from_secs(600);
const TICKS_PER_LAUNCH: u64 = 500;
const BYTES_PER_TICK: usize = 64;

static CALLED: Condvar = Condvar::new();

/// A collective cannot run, since a rank has yet to call it.
pub struct Stalled;

/// Wakes the threads that wait for a call to NCCL.
pub fn announce() {
    CALLED.notify_all();
}

/// Lets other threads in until `is_ready`.
pub fn wait_until(driver: Locked, mut is_ready: impl FnMut(&mut Driver) -> bool) -> Result<Locked, Error> {
    let (driver, wait) = CALLED.wait_timeout_while(driver, PATIENCE, |driver| !is_ready(driver)).expect("no poison");
    if wait.timed_out() {
        (driver.report)(&Finding::new(Kind::Deadlock, "a rank never makes the call to NCCL that another waits for"));
        return Err(Kind::Deadlock.error());
    }
    Ok(driver)
}

pub fn wait_for(driver: Locked, marks: &[Mark]) -> Result<Locked, Error> {
    let driver = wait_until(driver, |driver| marks.iter().all(|&mark| driver.advance(mark).is_ok()))?;
    marks.iter().try_for_each(|mark| driver.health(driver.streams[mark.stream].card))?;
    Ok(driver)
}

/// A card would have run the work that nobody waited for, so its faults count too.
pub extern "C" fn finish_at_exit() {
    let mut driver = lock();
    for card in 0..driver.contexts.len() {
        driver.card_marks(card).into_iter().for_each(|mark| _ = driver.advance(mark));
    }
}

impl Driver {
    pub(super) fn advance(&mut self, Mark { stream: handle, count }: Mark) -> Result<(), Stalled> {
        while self.streams[handle].finished < count {
            let stream = &mut self.streams[handle];
            let (card, work) = (stream.card, stream.queue[0].clone());
            if std::mem::replace(&mut stream.is_advancing, true) {
                self.fail(card, &Finding::new(Kind::Deadlock, "streams wait for each other through their collectives"));
                return Ok(());
            }
            let outcome = if self.health(card).is_ok() { self.perform(handle, card, &work) } else { Ok(0) };
            let stream = &mut self.streams[handle];
            stream.is_advancing = false;
            stream.ticks += outcome?;
            stream.finished += 1;
            stream.queue.pop_front();
        }
        Ok(())
    }

    /// Gives the ticks that the work took.
    fn perform(&mut self, stream: Handle, card: usize, work: &Work) -> Result<u64, Stalled> {
        let outcome = match work {
            Work::Launch(launch) => {
                let start = Instant::now();
                let run = launch.run(card, &mut self.global, SETTINGS.keeps_going);
                if SETTINGS.traces {
                    eprintln!("software CUDA ran {launch} in {:.3} s", start.elapsed().as_secs_f64());
                }
                run.hazards.iter().for_each(&self.report);
                run.failure.map_or(Ok(TICKS_PER_LAUNCH + run.ticks), Err)
            }
            Work::Copy(copy) => self.copy_now(copy).map(|bytes| (bytes / BYTES_PER_TICK) as u64),
            Work::Allocate => Ok(0),
            Work::Free(address) => {
                let twice = |_| Finding::new(Kind::OutOfBounds, format!("the memory at {address:#x} is freed twice"));
                self.free(*address).map(|()| 0).map_err(twice)
            }
            Work::Stamp(time) => {
                time.get_or_init(|| self.streams[stream].ticks);
                Ok(0)
            }
            Work::Wait(mark) => {
                self.advance(*mark)?;
                Ok(self.streams[mark.stream].ticks.saturating_sub(self.streams[stream].ticks))
            }
            Work::Collective(key) => self.meet(*key)?.map(|()| TICKS_PER_LAUNCH),
        };
        Ok(outcome.unwrap_or_else(|finding| {
            self.fail(card, &finding);
            0
        }))
    }
}
