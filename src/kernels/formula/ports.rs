//! The tensors that a formula over rows reads and writes.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{Axis, AxisMap, Element, Held, Lanes, Operand, Optional, Projection, Spot, Terms};

/// A tensor over the rows and the terms, or several that lie at different starts of one buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub element: Element,
    pub free: Axis,
    pub k: Axis,
}

/// Where a value is read or written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Access {
    pub port: usize,
    pub start: usize,
}

impl Port {
    pub fn varies_along_k(&self) -> bool {
        self.k.stride() != Some(0)
    }

    /// The axis that a line of terms runs along.
    fn across_lanes(&self, along_k: bool) -> &Axis {
        if along_k { &self.k } else { &self.free }
    }

    /// Otherwise all lanes share one cell.
    fn has_lines(&self, along_k: bool) -> bool {
        self.across_lanes(along_k).pace() != usize::MAX
    }

    /// The widest line, up to `most`, that suits it from the element `start` on.
    pub fn width(&self, along_k: bool, start: usize, most: usize) -> usize {
        if self.has_lines(along_k) {
            return self.projection().whole_lines(along_k, 1 << (start | most).trailing_zeros());
        }
        let shared_by = self.across_lanes(along_k).carriers().next_back().map_or(1, |it| it.extent);
        1 << (shared_by | most).trailing_zeros()
    }

    fn projection(&self) -> Projection {
        Projection::new(Axis::default(), self.free.clone(), self.k.clone())
    }

    pub(super) fn argument(&self, buffer: &Handle, along_k: bool) -> MemoryLaunch {
        let own = (self.element == Element::F32, self.has_lines(along_k));
        let as_ = |kind| (own == kind).then(|| Operand::new(buffer.clone(), self.element, Projection::default()));
        let [lines, f32_lines, cells, f32_cells] =
            [(false, true), (true, true), (false, false), (true, false)].map(|it| Some(as_(it)?.buffer_argument()));
        MemoryLaunch::new(
            lines.into(),
            f32_lines.into(),
            cells.into(),
            f32_cells.into(),
            self.free.argument(),
            self.k.argument(),
            self.varies_along_k(),
        )
    }
}

/// A [`Port`]'s buffer, as the one of these that suits it.
#[derive(CubeType, CubeLaunch)]
pub struct Memory {
    lines: Optional<Box<[Vector<Held, Lanes>]>>,
    f32_lines: Optional<Box<[Terms]>>,
    cells: Optional<Box<[Held]>>,
    f32_cells: Optional<Box<[f32]>>,
    free: AxisMap,
    k: AxisMap,
    #[cube(comptime)]
    varies_along_k: bool,
}

#[cube]
impl Memory {
    fn index(&self, start: usize, spot: Spot) -> usize {
        let mut offset = start + self.free.offset(spot.row);
        if comptime![self.varies_along_k] {
            offset += self.k.offset(spot.k);
        }
        if comptime![self.lines.is_some || self.f32_lines.is_some] {
            offset / Lanes::value().comptime()
        } else {
            offset
        }
    }

    pub fn read(&self, start: usize, spot: Spot) -> Terms {
        let index = self.index(start, spot);
        if comptime![self.lines.is_some] {
            Terms::cast_from(self.lines.value.as_ref().unwrap()[index])
        } else if comptime![self.f32_lines.is_some] {
            self.f32_lines.value.as_ref().unwrap()[index]
        } else if comptime![self.cells.is_some] {
            Terms::new(f32::cast_from(self.cells.value.as_ref().unwrap()[index]))
        } else {
            Terms::new(self.f32_cells.value.as_ref().unwrap()[index])
        }
    }

    pub fn write(&mut self, start: usize, spot: Spot, values: Terms) {
        let index = self.index(start, spot);
        if comptime![self.lines.is_some] {
            self.lines.value.as_mut().unwrap()[index] = Vector::cast_from(values);
        } else if comptime![self.f32_lines.is_some] {
            self.f32_lines.value.as_mut().unwrap()[index] = values;
        } else if comptime![self.cells.is_some] {
            self.cells.value.as_mut().unwrap()[index] = Held::cast_from(values.extract(0usize));
        } else {
            self.f32_cells.value.as_mut().unwrap()[index] = values.extract(0usize);
        }
    }
}
