//! The tensors that a formula over rows reads and writes.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{Axis, AxisMap, Element, Format, Held, Lanes, Optional, Single, Spot, Terms, whole, whole_lines};

define_scalar!(pub Flag);

/// A tensor over the rows and the terms, or several that lie at different starts of one buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub element: Element,
    /// The unsigned type that a mask is stored in. A mask is only read, and its `element` is f32.
    pub flag: Option<ElemType>,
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
    /// The size of one stored cell.
    pub fn bytes(&self) -> usize {
        self.flag.map_or(self.element.bytes(), |it| it.size())
    }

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
            let (inner, outer) = (self.across_lanes(along_k), self.across_lanes(!along_k));
            return whole_lines([inner, outer], 1 << (start | most).trailing_zeros());
        }
        let shared_by = self.across_lanes(along_k).carriers().next_back().map_or(1, |it| it.extent);
        1 << (shared_by | most).trailing_zeros()
    }

    pub(super) fn argument(&self, buffer: &Handle, along_k: bool) -> MemoryLaunch {
        let own = self.flag.is_none().then(|| (self.element == Element::F32, self.has_lines(along_k)));
        let flags = self.flag.map(|it| FlagsLaunch::new((it, 1), whole(buffer, it), self.has_lines(along_k)));
        let as_ = |is_f32, has_lines| (own == Some((is_f32, has_lines))).then(|| whole(buffer, self.element.stored()));
        MemoryLaunch::new(
            as_(false, true).into(),
            as_(true, true).into(),
            as_(false, false).into(),
            as_(true, false).into(),
            flags.into(),
            self.free.argument(),
            self.k.argument(),
            self.varies_along_k(),
        )
    }
}

/// A mask, which is read one flag at a time.
#[derive(CubeType, CubeLaunch)]
pub struct Flags {
    _format: Format<Flag, Single>,
    cells: Box<[Flag]>,
    #[cube(comptime)]
    has_lines: bool,
}

#[cube]
impl Flags {
    fn read(&self, offset: usize) -> Terms {
        let mut truths = Terms::new(0.0f32);
        #[unroll]
        for lane in 0..truths.vector_size() {
            let flag = self.cells[offset + comptime![if self.has_lines { lane } else { 0 }]];
            truths.insert(lane, select(flag == Flag::from_int(0), 0.0f32, 1.0f32));
        }
        truths
    }
}

/// A [`Port`]'s buffer, as the one of these that suits it.
#[derive(CubeType, CubeLaunch)]
pub struct Memory {
    lines: Optional<Box<[Vector<Held, Lanes>]>>,
    f32_lines: Optional<Box<[Terms]>>,
    cells: Optional<Box<[Held]>>,
    f32_cells: Optional<Box<[f32]>>,
    flags: Optional<Flags>,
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
        } else if comptime![self.flags.is_some] {
            self.flags.value.as_ref().unwrap().read(index)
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
