//! A stable merge sort with no atomics, whose launches depend only on the number of entries.
//!
//! Each launch merges many sorted runs. An entry's new place is its own in its run, plus what a search of each other run
//! finds before it.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::Indices;
use super::keys::Keys;
use crate::tile::{Element, Executor, Optional, Refusal, flat_index, launch, words};

/// The runs that one launch merges.
const WAYS: usize = 32;

/// Entries in the order of their keys, and among equal keys in their own. Each buffer has a word for each.
#[derive(Clone)]
pub struct Sorted {
    pub count: usize,
    pub keys: Handle,
    /// The entry at each place, and the place of each entry.
    pub order: Handle,
    pub places: Handle,
}

impl Sorted {
    /// There is an entry.
    pub fn new(executor: &Executor, indices: &Indices) -> Result<Self, Refusal> {
        let (count, address) = (indices.count(), executor.hardware.address_type(indices.index_range())?);
        let most = (executor.hardware.max_buffer_bytes / 4).min(i32::MAX as usize / WAYS);
        Refusal::unless_within("indices to sort", count, most)?;
        let allocate = || executor.rows(1, count, Element::F32).buffer;
        let (mut sorted, mut run, places) = (None::<Self>, 1, allocate());
        loop {
            let merged = Self { count, keys: allocate(), order: allocate(), places: places.clone() };
            let from = sorted.as_ref().map(|it| RunsLaunch::new(words(&it.keys), words(&it.order)));
            let source = SortInputLaunch::new(sorted.is_none().then(|| indices.argument()).into(), from.into());
            let (keys, order, places) = (words(&merged.keys), words(&merged.order), words(&places));
            // SAFETY: each buffer has a word for each entry, and the new places are a permutation of the entries.
            unsafe { launch!(executor.flat(count), merge_runs(address, source, keys, order, places, count, run)) };
            run *= WAYS;
            if run >= count {
                return Ok(merged);
            }
            sorted = Some(merged);
        }
    }

    /// The [starts](crate::tile::Ragged::starts) of the groups whose keys are `0..groups`. No key is above `groups`.
    pub fn starts(&self, executor: &Executor, groups: usize) -> Result<Handle, Refusal> {
        let starts = executor.rows(1, groups + 2, Element::F32).buffer;
        let address = executor.hardware.address_type(self.count.max(groups + 2))?;
        let source =
            SortInputLaunch::new(None.into(), Some(RunsLaunch::new(words(&self.keys), words(&self.order))).into());
        // SAFETY: the search stays among the entries, and the kernel stops at the last start.
        unsafe {
            launch!(executor.flat(groups + 2), find_starts(address, source, words(&starts), self.count, groups + 2))
        };
        Ok(starts)
    }
}

#[derive(CubeType, CubeLaunch)]
struct Runs {
    keys: Box<[u32]>,
    order: Box<[u32]>,
}

/// The keys that a kernel of the sort reads: either the unsorted ones, or the runs of an earlier round.
#[derive(CubeType, CubeLaunch)]
struct SortInput {
    unsorted: Optional<Keys>,
    runs: Optional<Runs>,
}

#[cube]
impl SortInput {
    fn key(&self, place: usize) -> u32 {
        if comptime![self.runs.is_some] {
            self.runs.value.as_ref().unwrap().keys[place]
        } else {
            self.unsorted.value.as_ref().unwrap().at(place)
        }
    }

    fn entry(&self, place: usize) -> u32 {
        if comptime![self.runs.is_some] { self.runs.value.as_ref().unwrap().order[place] } else { place as u32 }
    }

    /// How many keys of a sorted run that is not empty are below `bound`.
    fn below(&self, first: usize, length: usize, bound: u32) -> usize {
        let mut skipped = 0usize;
        if comptime![self.runs.is_some] {
            let mut left = length;
            // The loop tests last, since lavapipe runs the rest of a body after its exit.
            loop {
                let half = left / 2;
                skipped += select(self.key(first + skipped + half) < bound, half, 0usize);
                left -= half;
                if left == 1 {
                    break;
                }
            }
        }
        skipped + usize::cast_from(self.key(first + skipped) < bound)
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn merge_runs(source: &SortInput, keys: &mut [u32], order: &mut [u32], places: &mut [u32], count: usize, run: usize) {
    let index = flat_index();
    if index < count {
        let (key, own, base) = (source.key(index), index / run * run, index / (run * WAYS) * (run * WAYS));
        let end = min(base + run * WAYS, count);
        let mut place = base;
        let mut first = base;
        loop {
            let before = source.below(first, min(run, end - first), key + u32::cast_from(first < own));
            place += select(first == own, index - own, before);
            first += run;
            if first >= end {
                break;
            }
        }
        let entry = source.entry(index);
        keys[place] = key;
        order[place] = entry;
        places[entry as usize] = place as u32;
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn find_starts(source: &SortInput, starts: &mut [u32], count: usize, bounds: usize) {
    let group = flat_index();
    if group < bounds {
        starts[group] = source.below(0usize, count, group as u32) as u32;
    }
}
