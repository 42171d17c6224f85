//! A row reduction's operands on the device.

use cubecl::prelude::*;

use super::{Held, Lanes, Spot, Terms};
use crate::tile::layout::{AxisMap, Operand, ReadOnly, Rows};

/// Where a reduction's terms come from: a tensor, or anything computed as it is read. Each spot is
/// read exactly once, so a source may also write there.
#[cube]
pub trait TermSource: LaunchArg + CubeType + Sized + Send + Sync {
    fn read(source: &mut Self, spot: Spot) -> Terms;
}

/// An [`Operand`] of a row reduction, whose elements are of type [`Held`].
#[derive(CubeType, CubeLaunch)]
pub struct View {
    lines: ReadOnly<Box<[Vector<Held, Lanes>]>>,
    free: AxisMap,
    k: AxisMap,
}

impl Operand {
    pub fn view(&self) -> ViewLaunch {
        ViewLaunch::new(self.buffer_argument(), self.projection.free.argument(), self.projection.k.argument())
    }
}

#[cube]
impl View {
    pub fn at(&self, spot: Spot) -> Terms {
        let line = (self.free.offset(spot.row) + self.k.offset(spot.k)) / Lanes::value().comptime();
        Terms::cast_from(self.lines.inner[line])
    }

    /// All loads come before any store, which a compiler would otherwise have to keep them behind.
    pub fn at_each(&self, spots: &Sequence<Spot>) -> Sequence<Terms> {
        let mut values = Sequence::new();
        #[unroll]
        for nth in 0..spots.len() {
            values.push(self.at(spots[nth]));
        }
        values
    }
}

#[cube]
impl TermSource for View {
    fn read(source: &mut Self, spot: Spot) -> Terms {
        source.at(spot)
    }
}

/// A result with one element for each term, laid out as its [`RowReduction`](super::RowReduction) says.
#[derive(CubeType, CubeLaunch)]
pub struct Dense {
    lines: Box<[Vector<Held, Lanes>]>,
}

impl Rows {
    pub fn dense_argument(&self) -> DenseLaunch {
        DenseLaunch::new(self.argument())
    }
}

#[cube]
impl Dense {
    pub fn write(&mut self, spot: Spot, values: Terms) {
        self.lines[spot.line] = Vector::cast_from(values);
    }
}
