//! What the tuner and recorded graphs tell each other. A graph keeps its plans, and its replays go around the tuner.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use cubecl_environment::stream::StreamId;

static CHANGES: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Each device runs its blocks on a thread of its own.
    static REPLAYS: RefCell<Vec<(StreamId, u64)>> = const { RefCell::new(Vec::new()) };
}

/// How often any bucket has turned to another kernel.
pub fn changes() -> u64 {
    CHANGES.load(Ordering::Relaxed)
}

pub(super) fn note_change() {
    CHANGES.fetch_add(1, Ordering::Relaxed);
}

/// From now on, each call of the current stream also counts for this many replays. It is called on the device's thread.
pub fn stand_for(replays: u64) {
    REPLAYS.with_borrow_mut(|all| {
        all.retain(|it| it.0 != StreamId::current());
        all.extend((replays > 0).then(|| (StreamId::current(), replays)));
    });
}

/// How many calls the running one counts for in its bucket's use.
pub(super) fn calls_stood_for() -> f64 {
    REPLAYS.with_borrow(|all| all.iter().find(|it| it.0 == StreamId::current()).map_or(0, |it| it.1)) as f64 + 1.0
}
