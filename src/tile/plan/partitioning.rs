use cubecl::prelude::*;

/// The axes of an operation and their run-time extents. `k` is contracted; the others are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Space {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Space {
    /// Elements of the result.
    pub fn cells(&self) -> usize {
        self.batch.saturating_mul(self.m).saturating_mul(self.n)
    }
}

/// How a cube's share of one axis is dealt out.
///
/// On a kept axis each plane and unit owns different cells. On `k` they own different terms of the
/// same cells, and the cube adds them up at the end. With matrix instructions, `units` is the
/// extent of the fragment that a plane's units hold together, and `registers` counts fragments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cut {
    pub planes: usize,
    pub units: usize,
    pub registers: usize,
}

impl Cut {
    pub const fn new(planes: usize, units: usize, registers: usize) -> Self {
        Self { planes, units, registers }
    }

    /// The cube's extent along the axis.
    pub fn tile(&self) -> usize {
        self.workers() * self.registers
    }

    pub fn workers(&self) -> usize {
        self.planes * self.units
    }

    /// How many neighbouring coordinates a unit owns, given lines of at most `width`.
    pub fn run(&self, width: usize) -> usize {
        (1 << self.registers.trailing_zeros()).min(width)
    }

    /// How far a unit's `register` lies past its first. The runs of a plane's units interleave, so
    /// that one access by all of them covers one stretch of memory.
    pub fn register_offset(&self, register: usize, width: usize) -> usize {
        let run = self.run(width);
        register / run * run * self.units + register % run
    }
}

/// The cuts below the cube. Above it, kept axes are distributed, and `k` is walked in steps of one
/// tile, by one cube or by several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Partitioning {
    pub m: Cut,
    pub n: Cut,
    pub k: Cut,
    /// The most elements in one load or store.
    pub width: usize,
}

impl Partitioning {
    pub fn planes(&self) -> usize {
        self.m.planes * self.n.planes * self.k.planes
    }

    pub fn units_per_plane(&self) -> usize {
        self.m.units * self.n.units * self.k.units
    }

    /// Output tiles that cover `space`.
    pub fn tiles(&self, space: &Space) -> usize {
        let matrix = space.m.div_ceil(self.m.tile()).saturating_mul(space.n.div_ceil(self.n.tile()));
        space.batch.saturating_mul(matrix)
    }

    /// Steps that cover `k`.
    pub fn steps(&self, space: &Space) -> usize {
        space.k.div_ceil(self.k.tile())
    }
}

/// A unit's first coordinate within its cube's tile, on each axis.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Place {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Which of the units that share its cells this one is.
    pub sharer: usize,
    /// Numbers the groups of units that share cells.
    pub owner: usize,
}

#[cube]
impl Place {
    /// Units are numbered along `k` first, then `n`, then `m`; so are planes.
    pub fn of_unit(#[comptime] p: Partitioning) -> Place {
        let unit = UNIT_POS as usize;
        let plane = comptime![p.units_per_plane()];
        let unit_k = digit(unit, 1usize, p.k.units);
        let unit_n = digit(unit, p.k.units, p.n.units);
        let unit_m = digit(unit, comptime![p.k.units * p.n.units], p.m.units);
        let plane_k = digit(unit, plane, p.k.planes);
        let plane_n = digit(unit, comptime![plane * p.k.planes], p.n.planes);
        let plane_m = digit(unit, comptime![plane * p.k.planes * p.n.planes], p.m.planes);
        Place {
            m: first(plane_m, unit_m, p.m, p.width),
            n: first(plane_n, unit_n, p.n, p.width),
            k: first(plane_k, unit_k, p.k, p.width),
            sharer: plane_k * p.k.units + unit_k,
            owner: ((plane_m * p.m.units + unit_m) * p.n.planes + plane_n) * p.n.units + unit_n,
        }
    }
}

/// A digit of radix one is the constant 0, from which a compiler sees that an address is the same
/// for a whole plane and loads it once.
#[cube]
pub fn digit(number: usize, #[comptime] weight: usize, #[comptime] radix: usize) -> usize {
    if comptime![radix == 1] { 0usize.runtime() } else { number / weight % radix }
}

#[cube]
fn first(plane: usize, unit: usize, #[comptime] cut: Cut, #[comptime] width: usize) -> usize {
    plane * comptime![cut.units * cut.registers] + unit * comptime![cut.run(width)]
}
