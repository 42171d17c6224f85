//! Caches that gain a position at a time, and forks of them, which must not share their spare room.

use burn::prelude::*;
use proptest::bool::weighted;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use super::machine::{Machine, Value};
use super::program::Pick;
use crate::reference::Host;

#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub write: Write,
    pub writes: u8,
    /// The cache is read after each write, as in a decoding loop.
    pub is_read_between: bool,
    /// Each new position is a slice of the cache itself.
    pub feeds_itself: bool,
    /// After those writes, one more goes into a branch of the cache.
    pub fork: Option<(Branch, Trunk)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Write {
    Cat,
    /// `cache = Tensor::cat(vec![cache.clone(), new], dim)`.
    CatOfClone,
    /// `cache = cache.clone().slice_assign(.., new)`.
    AssignToClone,
}

#[derive(Clone, Copy, Debug)]
pub enum Branch {
    Whole,
    WithoutLast,
    WithoutFirst,
    /// It has every position, and less of another dimension.
    Narrower,
    /// It is the whole cache, and grows along another dimension.
    Sideways,
}

/// What becomes of the cache that was forked.
#[derive(Clone, Copy, Debug)]
pub enum Trunk {
    Dropped,
    Kept,
    WrittenFirst,
    WrittenLast,
}

pub fn growths() -> impl Strategy<Value = Growth> {
    use {Branch::*, Trunk::*, Write::*};
    let branch = select(&[Whole, Whole, WithoutLast, WithoutLast, WithoutFirst, Narrower, Sideways][..]);
    let fork = option::weighted(0.6, (branch, select(&[Dropped, Kept, WrittenFirst, WrittenLast][..])));
    // Seven writes use up the spare room of a short cache.
    (select(&[Cat, Cat, CatOfClone, AssignToClone][..]), select(&[1, 2, 3, 7][..]), weighted(0.2), weighted(0.15), fork)
        .prop_map(|(write, writes, is_read_between, feeds_itself, fork)| Growth {
            write,
            writes,
            is_read_between,
            feeds_itself,
            fork,
        })
}

impl Machine<'_> {
    pub fn grow(&mut self, growth: Growth, mut cache: Value, second: Pick, dim: usize) -> Value {
        let writes = usize::from(growth.writes);
        for nth in 0..writes {
            // The later positions are new, so that no two are alike.
            cache = self.write(growth, cache, if nth == 0 { second } else { Pick::New }, dim, nth);
            if growth.is_read_between {
                self.read.push(Host::read(cache.0.clone()).flat());
            }
        }
        let Some((branch, trunk)) = growth.fork else { return cache };

        let (x, shape, other) = (cache.0.clone(), cache.0.dims(), usize::from(dim == 0));
        let (x, along) = match branch {
            Branch::Whole => (x, dim),
            Branch::WithoutLast => (x.slice_dim(dim, ..(shape[dim] - 1).max(1)), dim),
            Branch::WithoutFirst => (x.slice_dim(dim, (shape[dim] - 1).min(1)..), dim),
            Branch::Narrower => (x.slice_dim(other, ..shape[other].div_ceil(2)), dim),
            Branch::Sideways => (x, other),
        };
        let (branch, mut write) = (Value(x, cache.1), |it, dim| self.write(growth, it, Pick::New, dim, writes));
        let (kept, branch) = match trunk {
            Trunk::Dropped => {
                drop(cache);
                (None, write(branch, along))
            }
            Trunk::Kept => (Some(cache), write(branch, along)),
            Trunk::WrittenFirst => (Some(write(cache, dim)), write(branch, along)),
            Trunk::WrittenLast => {
                let branch = write(branch, along);
                (Some(write(cache, dim)), branch)
            }
        };
        self.live.extend(kept);
        branch
    }

    fn write(&mut self, growth: Growth, Value(cache, bound): Value, new: Pick, dim: usize, nth: usize) -> Value {
        let (mut slab, at) = (cache.dims(), nth % cache.dims()[dim]);
        slab[dim] = 1;
        let new = match growth.feeds_itself {
            true => Value(cache.clone().narrow(dim, at / 2, 1), bound),
            false => self.pick(new, slab, |other| other == slab),
        };
        let written = match growth.write {
            Write::Cat => Tensor::cat(vec![cache, new.0], dim),
            Write::CatOfClone => Tensor::cat(vec![cache.clone(), new.0], dim),
            Write::AssignToClone => {
                let mut ranges = slab.map(|extent| 0..extent);
                ranges[dim] = at..at + 1;
                cache.clone().slice_assign(ranges, new.0)
            }
        };
        Value(written, bound.max(new.1))
    }
}
