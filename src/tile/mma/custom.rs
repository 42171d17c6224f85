//! The part of a kernel that its author writes, and the mainloop that feeds it.

use cubecl::prelude::*;

use super::RegisterTile;
use crate::tile::pipeline::{Block, Input, Reader};
use crate::tile::plan::{Cut, Partitioning};
use crate::tile::split_k::Job;

/// What an operand's dimensions are to a result of `M` rows and `N` columns, each cell a sum of `K` terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Shaped `[M, K]`, like the left of a product: a value for each row and term.
    Rows,
    /// Shaped `[K, N]`, like the right of a product: a value for each term and column.
    Columns,
    /// Shaped `[K, 1]`: a value for each term, whatever the cell.
    Terms,
}

impl Role {
    /// How units share the operand's kept axis.
    pub(crate) fn cut(self, p: &Partitioning) -> Cut {
        match self {
            Self::Rows => p.m,
            Self::Columns => p.n,
            Self::Terms => Cut::new(1, 1, 1),
        }
    }
}

/// The arithmetic of a kernel whose cells are long sums. The tile layer cuts the result into tiles,
/// splits the sums across the device, loads the operands and merges the parts.
///
/// [`ops::Custom`](crate::ops::Custom) makes one a differentiable function, and has an example.
#[allow(missing_docs, reason = "the macro adds a function")]
#[cube]
pub trait Kernel: Send + Sync + 'static {
    /// Adds the terms at one coordinate of `K` to a unit's tile. It is called once for each, in no fixed
    /// order, and never past the end.
    fn add_terms(tile: &mut Tile, operands: &Operands);
}

/// The f32 sums that one unit holds in registers. The tuner chooses how many.
///
/// Indices are known when the kernel compiles, so loops over them take `#[unroll]`.
#[derive(CubeType)]
pub struct Tile {
    sums: RegisterTile,
}

#[cube]
impl Tile {
    /// How many rows it has.
    pub fn rows(&self) -> comptime_type!(usize) {
        comptime![self.sums.partitioning.m.registers]
    }

    /// How many columns it has.
    pub fn columns(&self) -> comptime_type!(usize) {
        comptime![self.sums.partitioning.n.registers]
    }

    /// Adds a term to one of its cells.
    pub fn add(&mut self, #[comptime] row: usize, #[comptime] column: usize, term: f32) {
        comptime![assert!(column < self.sums.partitioning.n.registers, "the tile has no column {column}")];
        comptime![assert!(row < self.sums.partitioning.m.registers, "the tile has no row {row}")];
        self.sums.add(row, column, term);
    }
}

/// The operands' values for a [`Tile`] at one coordinate of `K`, as f32 whatever they are stored as.
#[derive(CubeType)]
pub struct Operands {
    values: Sequence<Sequence<f32>>,
}

#[cube]
impl Operands {
    /// The value of the `operand`-th operand at the tile's row or column `index`, as its [`Role`] says.
    /// For [`Role::Terms`] the index is 0.
    pub fn value(&self, #[comptime] operand: usize, #[comptime] index: usize) -> f32 {
        *self.values.index(operand).index(index)
    }
}

/// A job's sums under `U`. Each unit reads its own values, as in [`direct_mainloop`](super::direct_mainloop).
#[cube]
#[allow(clippy::needless_range_loop, reason = "a kernel unrolls ranges, not iterators")]
pub fn custom_mainloop<U: Kernel, E: Numeric, V: Size>(
    inputs: &Sequence<Input<E, E, V>>,
    job: &Job,
    terms: usize,
    #[comptime] roles: &[Role],
    #[comptime] p: Partitioning,
) -> RegisterTile {
    let mut tile = Tile { sums: RegisterTile::zeroed(p) };
    let place = tile.sums.place;
    let mut readers = Sequence::<Reader>::new();
    #[unroll]
    for nth in 0..inputs.len() {
        let role = comptime![roles[nth]];
        let first = if comptime![role == Role::Rows] { job.m + place.m } else { job.n + place.n };
        readers.push(Reader::new::<E, E, V>(inputs.index(nth), job, first, comptime![role.cut(&p)], p));
    }
    let end = min(job.end, job.edge);
    let mut step = job.first;
    if step < end {
        loop {
            add_step::<U, E, V>(&mut tile, inputs, &readers, step, terms, roles, false);
            step += 1;
            if step == end {
                break;
            }
        }
    }
    if job.end > job.edge {
        add_step::<U, E, V>(&mut tile, inputs, &readers, job.edge, terms, roles, true);
    }
    tile.sums
}

/// With `edge`, terms past the end are skipped, since zero operands need not give a zero term.
#[cube]
#[allow(clippy::needless_range_loop, reason = "a kernel unrolls ranges, not iterators")]
#[allow(clippy::if_same_then_else, reason = "the first condition keeps the second out of the kernel")]
fn add_step<U: Kernel, E: Numeric, V: Size>(
    tile: &mut Tile,
    inputs: &Sequence<Input<E, E, V>>,
    readers: &Sequence<Reader>,
    step: usize,
    terms: usize,
    #[comptime] roles: &[Role],
    #[comptime] edge: bool,
) {
    let p = comptime![tile.sums.partitioning];
    let depth = comptime![p.k.run(p.width)];
    let k = step * comptime![p.k.tile()] + tile.sums.place.k;
    #[unroll]
    for run in 0..comptime![p.k.registers / depth] {
        let mut blocks = Sequence::<Block<V>>::new();
        #[unroll]
        for nth in 0..inputs.len() {
            blocks.push(Block::<V>::from_input::<E, E>(inputs.index(nth), readers.index(nth), k, run, edge));
        }
        #[unroll]
        for deep in 0..depth {
            let mut values = Sequence::new();
            #[unroll]
            for nth in 0..inputs.len() {
                let mut own = Sequence::new();
                #[unroll]
                for register in 0..comptime![roles[nth].cut(&p).registers] {
                    own.push(blocks.index(nth).value(register, deep));
                }
                values.push(own);
            }
            let operands = Operands { values };
            if comptime![!edge] {
                U::add_terms(tile, &operands);
            } else if k + comptime![p.k.register_offset(run * depth + deep, p.width)] < terms {
                U::add_terms(tile, &operands);
            }
        }
    }
}
