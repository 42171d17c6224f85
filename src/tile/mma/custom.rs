//! The part of a kernel that its author writes.

use cubecl::prelude::*;

use super::{Arithmetic, RegisterTile};
use crate::tile::pipeline::{Block, Input, Reader, Run};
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
    fn add_terms(tile: &mut RegisterTile, operands: &Operands);
}

/// The operands' values for a [tile](RegisterTile) at one coordinate of `K`, as f32 whatever they are stored as.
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

/// A custom kernel's operands on the device.
#[derive(CubeType, CubeLaunch)]
pub struct CustomInputs<E: Numeric, V: Size> {
    inputs: Sequence<Input<E, E, V>>,
    #[cube(comptime)]
    roles: Vec<Role>,
}

#[cube]
impl<U: Kernel, E: Numeric, V: Size> Arithmetic<CustomInputs<E, V>> for U {
    type Readers = Sequence<Reader>;

    fn readers(operands: &CustomInputs<E, V>, tile: &RegisterTile, job: &Job) -> Sequence<Reader> {
        let p = comptime![tile.partitioning];
        let mut readers = Sequence::new();
        #[unroll]
        for nth in 0..operands.inputs.len() {
            let role = comptime![operands.roles[nth]];
            let first = if comptime![role == Role::Rows] { job.m + tile.place.m } else { job.n + tile.place.n };
            let cut = comptime![role.cut(&p)];
            readers.push(Reader::new::<E, E, V>(operands.inputs.index(nth), job.batch, first, cut, p));
        }
        readers
    }

    /// Terms past the end are skipped, since zero operands need not give a zero term.
    #[allow(clippy::if_same_then_else, reason = "the first condition keeps the second out of the kernel")]
    fn add_run(operands: &CustomInputs<E, V>, readers: &Sequence<Reader>, tile: &mut RegisterTile, run: &Run) {
        let p = comptime![tile.partitioning];
        let depth = comptime![p.k.run(p.width)];
        let mut blocks = Sequence::<Block<V>>::new();
        #[unroll]
        for nth in 0..operands.inputs.len() {
            blocks.push(Block::<V>::from_input::<E, E>(operands.inputs.index(nth), readers.index(nth), run));
        }
        #[unroll]
        for deep in 0..depth {
            let mut values = Sequence::new();
            #[unroll]
            for nth in 0..operands.inputs.len() {
                let mut own = Sequence::new();
                #[unroll]
                for register in 0..comptime![operands.roles[nth].cut(&p).registers] {
                    own.push(blocks.index(nth).value(register, deep));
                }
                values.push(own);
            }
            if comptime![!run.edge] {
                U::add_terms(tile, &Operands { values });
            } else if run.k + comptime![p.k.register_offset(run.nth * depth + deep, p.width)] < run.terms {
                U::add_terms(tile, &Operands { values });
            }
        }
    }
}
