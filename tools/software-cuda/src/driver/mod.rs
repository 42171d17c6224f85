//! The state of all cards, behind one lock. No thread works in the background: a stream's work runs on the thread that
//! waits for it, and no earlier.

mod collective;
mod copy;
mod event;
mod graph;
mod handles;
mod memory;
mod module;
mod progress;
mod stream;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::sync::{LazyLock, Mutex, MutexGuard};

pub use collective::{Call, Exchange};
pub use copy::{Copy, Place, Side};
pub use handles::Handle;
pub use progress::{announce, finish_at_exit, wait_for, wait_until};

use crate::card::Card;
use crate::finding::{Finding, Kind};
use crate::machine::GlobalMemory;
use crate::settings::SETTINGS;
use crate::status::{Error, Status};
use handles::Handles;

pub type Locked = MutexGuard<'static, Driver>;

static DRIVER: LazyLock<Mutex<Driver>> =
    LazyLock::new(|| Mutex::new(Driver::new(SETTINGS.card, SETTINGS.cards, Finding::report)));

thread_local! {
    /// The card whose context is current.
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

pub fn lock() -> Locked {
    DRIVER.lock().expect("a panic aborts, so it poisons no lock")
}

/// A card's primary context, which is its only one.
struct Context {
    default_stream: Handle,
    allocated_bytes: usize,
    /// Once a kernel has failed, every call in the context returns its error.
    failure: Option<Error>,
}

pub struct Driver {
    model: &'static Card,
    report: Box<dyn Fn(&Finding) + Send>,
    contexts: Vec<Context>,
    global: GlobalMemory,
    pinned: memory::PinnedMemory,
    streams: Handles<stream::Stream>,
    events: Handles<event::Event>,
    modules: Handles<Vec<Handle>>,
    functions: Handles<module::Function>,
    graphs: Handles<graph::Graph>,
    executables: Handles<graph::Executable>,
    collectives: collective::Collectives,
}

impl Driver {
    fn new(model: &'static Card, cards: usize, report: impl Fn(&Finding) + Send + 'static) -> Self {
        let mut streams = Handles::default();
        let context = |card| Context {
            default_stream: streams.add(stream::Stream::new(card)),
            allocated_bytes: 0,
            failure: None,
        };
        Self {
            model,
            report: Box::new(report),
            contexts: (0..cards).map(context).collect(),
            global: GlobalMemory::default(),
            pinned: memory::PinnedMemory::default(),
            streams,
            events: Handles::default(),
            modules: Handles::default(),
            functions: Handles::default(),
            graphs: Handles::default(),
            executables: Handles::default(),
            collectives: collective::Collectives::default(),
        }
    }

    pub fn current_card(&self) -> Result<usize, Error> {
        let card = CURRENT.get().ok_or(Error::INVALID_CONTEXT)?;
        self.health(card).map(|()| card)
    }

    fn health(&self, card: usize) -> Status {
        self.contexts[card].failure.map_or(Ok(()), Err)
    }

    /// Ends a context. A kernel that traps does so on purpose, which is the program's business and no finding.
    fn fail(&mut self, card: usize, finding: &Finding) {
        if finding.kind == Kind::Trap {
            eprintln!("software CUDA: {}", finding.text);
        } else {
            (self.report)(finding);
        }
        self.contexts[card].failure.get_or_insert(finding.kind.error());
    }
}
