//! Which graphs are kept, and when one is recorded or checked against its closure.

use std::collections::VecDeque;

/// This many sets of shapes are remembered for each graph that may be kept.
const COUNTED_PER_GRAPH: usize = 8;
/// A recording takes four runs or more, which this many replays are taken to repay.
const REPAYING_REPLAYS: u64 = 8;
/// The replays before a graph's first audit. Each further stretch is as long as all before it, up to the longest.
const FIRST_STRETCH: u64 = 16;
const LONGEST_STRETCH: u64 = 1024;

/// Both lists have the most recently used at the front.
pub struct Cache<K, G> {
    capacity: usize,
    graphs: VecDeque<(K, Kept<G>)>,
    /// The runs of each key that has no graph.
    runs: VecDeque<(K, u64)>,
    /// The runs before a recording. It doubles for each graph that did not repay, so recording cannot take over the time.
    /// It falls back to 1 only once a graph has far outlasted it, since graphs that evict each other last about as long.
    patience: u64,
}

pub struct Kept<G> {
    pub graph: G,
    replays: u64,
    audited_at: u64,
    /// The program has had the state since the closure last ran, so the closure may rightly do something else now.
    pub is_in_doubt: bool,
}

impl<G> Kept<G> {
    /// If the closure is to run in place of the next replay, it gives the replays since it last did.
    pub fn take_audit(&mut self) -> Option<u64> {
        let stretch = self.replays - self.audited_at;
        (self.is_in_doubt || stretch >= self.audited_at.clamp(FIRST_STRETCH, LONGEST_STRETCH)).then(|| {
            self.audited_at = self.replays;
            stretch
        })
    }
}

impl<K: PartialEq, G> Cache<K, G> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, graphs: VecDeque::new(), runs: VecDeque::new(), patience: 1 }
    }

    pub fn len(&self) -> usize {
        self.graphs.len()
    }

    /// Makes the key's graph the latest, if it has one.
    pub fn find(&mut self, key: &K) -> Option<&mut Kept<G>> {
        let found = self.graphs.remove(self.graphs.iter().position(|it| it.0 == *key)?)?;
        self.graphs.push_front(found);
        self.graphs.front_mut().map(|it| &mut it.1)
    }

    /// Counts a replay of the latest graph, and gives that graph.
    pub fn count_replay(&mut self) -> &G {
        let kept = &mut self.graphs.front_mut().expect("a graph was found or inserted").1;
        kept.replays += 1;
        if kept.replays / REPAYING_REPLAYS >= self.patience {
            self.patience = 1;
        }
        &kept.graph
    }

    pub fn count_run(&mut self, key: K) {
        let earlier = self.runs.iter().position(|it| it.0 == key).and_then(|nth| self.runs.remove(nth));
        self.runs.push_front((key, earlier.map_or(0, |it| it.1) + 1));
        self.runs.truncate(self.capacity.saturating_mul(COUNTED_PER_GRAPH));
    }

    pub fn is_due(&self, key: &K) -> bool {
        self.runs.iter().any(|it| it.0 == *key && it.1 >= self.patience)
    }

    pub fn insert(&mut self, key: K, graph: G) {
        self.runs.retain(|it| it.0 != key);
        if self.graphs.len() == self.capacity {
            self.discard(self.capacity - 1);
        }
        self.graphs.push_front((key, Kept { graph, replays: 0, audited_at: 0, is_in_doubt: false }));
    }

    pub fn discard_latest(&mut self) {
        self.discard(0);
    }

    pub fn clear(&mut self) {
        while !self.graphs.is_empty() {
            self.discard_latest();
        }
    }

    pub fn doubt_all(&mut self) {
        self.graphs.iter_mut().for_each(|it| it.1.is_in_doubt = true);
    }

    /// Follows a recording that gave no graph.
    pub fn back_off(&mut self) {
        self.runs.clear();
        self.patience = self.patience.saturating_mul(2);
    }

    fn discard(&mut self, nth: usize) {
        if self.graphs.remove(nth).is_some_and(|it| it.1.replays < REPAYING_REPLAYS) {
            self.patience = self.patience.saturating_mul(2);
        }
    }
}
