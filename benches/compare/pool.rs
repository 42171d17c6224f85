//! Several workers of one kind, so that a machine with many cores compiles and tunes many rows at once.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;

use crate::measure::Request;
use crate::worker::Worker;

#[derive(clap::Args)]
pub struct Pace {
    /// Processes on each side, which compile and tune their rows at the same time. Rows are timed one by one afterwards
    #[arg(long, default_value = "1")]
    pub jobs: NonZeroUsize,
    /// Timed batches of each side
    #[arg(long, default_value = "15")]
    pub rounds: NonZeroUsize,
}

pub struct Pool {
    workers: Vec<Worker>,
    /// The worker that has run each row.
    owners: Vec<usize>,
}

impl Pool {
    /// Each of `first_calls` makes one row's first call, where a row has one on this side.
    pub fn warmed(pace: &Pace, spawn: impl Fn() -> Result<Worker>, first_calls: &[Option<Request>]) -> Result<Self> {
        let count = pace.jobs.get().min(first_calls.iter().flatten().count());
        let mut workers = (0..count).map(|_| spawn()).collect::<Result<Vec<_>>>()?;
        if count < 2 {
            return Ok(Self { workers, owners: vec![0; first_calls.len()] });
        }
        let owners = share_out(&mut workers, first_calls, |worker, request| match request {
            Some(request) => worker.ask::<serde_json::Value>(request).and_then(|_| worker.ask(&Request::Release)),
            None => Ok(()),
        })?;
        Ok(Self { workers, owners })
    }

    pub fn of_row(&mut self, row: usize) -> &mut Worker {
        &mut self.workers[self.owners[row]]
    }
}

/// Each worker takes the next of the `tasks` whenever it is free. Gives the worker that took each.
pub fn share_out<T: Sync>(
    workers: &mut [Worker],
    tasks: &[T],
    work: impl Fn(&mut Worker, &T) -> Result<()> + Sync,
) -> Result<Vec<usize>> {
    let (next, owners) = (AtomicUsize::new(0), Vec::from_iter(tasks.iter().map(|_| AtomicUsize::new(0))));
    let take_tasks = |(owner, worker): (usize, &mut Worker)| loop {
        let nth = next.fetch_add(1, Ordering::Relaxed);
        let Some(task) = tasks.get(nth) else { return anyhow::Ok(()) };
        owners[nth].store(owner, Ordering::Relaxed);
        work(worker, task)?;
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(workers.iter_mut().enumerate().map(|it| scope.spawn(|| take_tasks(it))));
        threads.into_iter().try_for_each(|it| it.join().expect("a task panicked"))
    })?;
    Ok(owners.into_iter().map(AtomicUsize::into_inner).collect())
}
