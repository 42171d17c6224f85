use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;

use super::{Mma, ProductTile, write_patch};
use crate::tile::epilogue::{Line, Sink};
use crate::tile::pipeline::{Stage, Step};
use crate::tile::plan::{Hardware, Partitioning, Patch, digit};
use crate::tile::split_k::{Job, Output};

/// A plane's sums, as f32 matrix fragments in row-major order.
#[derive(CubeType)]
pub struct FragmentTile {
    sums: Sequence<Matrix<f32>>,
    /// The plane's first coordinates in its cube's tile.
    m: usize,
    n: usize,
    #[cube(comptime)]
    partitioning: Partitioning,
    #[cube(comptime)]
    planes: Planes,
}

/// What is known of a device's planes when a kernel compiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Planes {
    /// Otherwise the cube is sized for the widest, and if the driver takes narrower ones, the spare ones only load.
    pub fixed: bool,
    pub sync: bool,
}

impl Planes {
    pub fn of(hardware: &Hardware) -> Self {
        Self { fixed: hardware.fixed_plane, sync: hardware.plane_sync }
    }
}

#[cube]
impl FragmentTile {
    pub fn zeroed(#[comptime] p: Partitioning, #[comptime] planes: Planes) -> FragmentTile {
        let mut sums = Sequence::new();
        #[unroll]
        for _ in 0..comptime![p.m.registers * p.n.registers] {
            let role = MatrixIdent::Accumulator;
            let layout = MatrixLayout::Undefined;
            sums.push(Matrix::<f32>::from_value(role, p.m.units, p.n.units, p.k.units, layout, 0.0f32));
        }
        let plane = PLANE_POS as usize;
        FragmentTile {
            sums,
            m: digit(plane, p.n.planes, p.m.planes) * comptime![p.m.units * p.m.registers],
            n: digit(plane, 1usize, p.n.planes) * comptime![p.n.units * p.n.registers],
            partitioning: p,
            planes,
        }
    }

    fn has_sums(&self) -> bool {
        let planes = comptime![self.partitioning.planes() as u32];
        if comptime![self.planes.fixed] { true.runtime() } else { PLANE_POS < planes }
    }

    fn sync(&self) {
        if comptime![self.planes.sync] {
            sync_plane();
        } else {
            sync_cube();
        }
    }
}

#[cube]
impl ProductTile for FragmentTile {
    /// Only a store tells which cell is which, so each plane passes one fragment at a time through its own patch of
    /// shared memory. The loop stays rolled, so that a fused epilogue is compiled once.
    fn store<K: Sink>(tile: &mut Self, output: &mut Output<K>, job: &Job) {
        let p = comptime![tile.partitioning];
        let count = comptime![p.m.registers * p.n.registers];
        let patch = comptime![Patch { rows: p.m.units, columns: p.n.units, pitch: p.n.units }];
        let lines = comptime![patch.cells() / output.format.width];
        let mut patches = Shared::<[Line]>::new_aligned_slice(comptime![lines * p.planes()], 32usize);
        let start = PLANE_POS as usize * lines;
        for fragment in 0..count {
            #[unroll]
            for i in 0..count {
                if fragment == i && tile.has_sums() {
                    let stride = comptime![p.n.units as u32];
                    cmma::store(&mut patches[start..start + lines], tile.sums.index(i), stride, MatrixLayout::RowMajor);
                }
            }
            tile.sync();
            let row = tile.m + fragment / p.n.registers * p.m.units;
            let column = tile.n + fragment % p.n.registers * p.n.units;
            if tile.has_sums() {
                write_patch::<K>(output, job, &patches[start..start + lines], (row, column), patch);
            }
            tile.sync();
        }
    }
}

#[cube]
impl<S: Numeric, L: Size, R: Size> Mma<(), Stage<S, L>, Stage<S, R>> for FragmentTile {
    fn add_step(tile: &mut Self, _context: &mut (), lhs: &Stage<S, L>, rhs: &Stage<S, R>, _step: &Step) {
        let p = comptime![tile.partitioning];
        if tile.has_sums() {
            #[unroll]
            for slice in 0..p.k.registers {
                let k = comptime![slice * p.k.units].runtime();
                let mut columns = Sequence::<Matrix<S>>::new();
                #[unroll]
                for j in 0..p.n.registers {
                    columns.push(fragment(rhs, tile.n + j * p.n.units, k, MatrixIdent::B, false, p));
                }
                #[unroll]
                for i in 0..p.m.registers {
                    let row = fragment(lhs, tile.m + i * p.m.units, k, MatrixIdent::A, false, p);
                    #[unroll]
                    for j in 0..p.n.registers {
                        let sum = tile.sums.index(comptime![i * p.n.registers + j]);
                        cmma::execute(&row, columns.index(j), sum, sum);
                    }
                }
            }
        }
    }
}

/// If `transposed`, the stage's free axis is the one that is contracted.
#[cube]
pub(super) fn fragment<S: Numeric, V: Size>(
    stage: &Stage<S, V>,
    free: usize,
    k: usize,
    #[comptime] side: MatrixIdent,
    #[comptime] transposed: bool,
    #[comptime] p: Partitioning,
) -> Matrix<S> {
    let shape = comptime![stage.shape];
    let layout = comptime![if (shape.along_k != transposed) == (side == MatrixIdent::A) {
        MatrixLayout::RowMajor
    } else {
        MatrixLayout::ColMajor
    }];
    // SAFETY: the load below sets every element.
    let mut matrix = unsafe { Matrix::<S>::uninitialized(side, p.m.units, p.n.units, p.k.units, layout) };
    let corner = if transposed { (k, free) } else { (free, k) };
    cmma::load(&mut matrix, stage.tail(corner.0, corner.1), comptime![shape.pitch as u32]);
    matrix
}
