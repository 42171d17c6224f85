use cubecl::prelude::*;
use half::f16;

use crate::tile::epilogue::rounded;
use crate::tile::layout::{AxisMap, Cursor, Displacement, Many, Operand, Optional, checks_bounds, words};
use crate::tile::plan::{Cut, Hardware, Load, Plan, StageShape};
use crate::tile::ptx::{BoxMap, count_as_read, first_elements, skip};

impl Operand {
    /// Elements in each load, when `free` is the cut of this operand's kept axis.
    pub fn width(&self, free: Cut, plan: &Plan) -> usize {
        if self.indirection.as_ref().is_some_and(|it| it.along_k == self.projection.runs_along_k()) {
            return 1;
        }
        self.projection.line_width(self.owned(free, plan).min(self.aligned_bytes() / self.element.bytes()), self.len())
    }

    /// The neighbouring elements that one unit loads, which is the width of an aligned operand.
    pub fn owned(&self, free: Cut, plan: &Plan) -> usize {
        let p = &plan.partitioning;
        let inner = if self.projection.runs_along_k() { p.k } else { free };
        if plan.instruction.has_fragments() { inner.units.min(p.width) } else { inner.run(p.width) }
    }

    /// The buffers that its [argument](Self::argument) binds, at most.
    pub fn bindings(&self, hardware: &Hardware) -> usize {
        let gathers = self.indirection.as_ref().is_some_and(|it| it.gather.is_some());
        1 + usize::from(hardware.loads_pairs(self.element, 2)) + usize::from(gathers)
    }

    pub fn stage_shape(&self, along_k: bool, free: Cut, plan: &Plan, width: usize, hardware: &Hardware) -> StageShape {
        let has_pointers = plan.instruction.is_ptx() && !checks_bounds();
        StageShape {
            has_pointers,
            inline_ptx: hardware.cuda_cpp,
            ..StageShape::new(free, plan, self.staged(), along_k, width)
        }
    }

    /// The kernel argument, in lines of at most [`Self::width`]. A plan that loads by TMA needs
    /// [`Self::tensor_map_layout`].
    pub fn argument<E: Numeric, S: Numeric, V: Size>(
        &self,
        free: Cut,
        plan: &Plan,
        width: usize,
        hardware: &Hardware,
    ) -> InputLaunch<E, S, V> {
        self.argument_along(self.projection.runs_along_k(), free, plan, width, hardware)
    }

    /// The same with lines along `k` or across it, whichever way memory runs.
    pub fn argument_along<E: Numeric, S: Numeric, V: Size>(
        &self,
        along_k: bool,
        free: Cut,
        plan: &Plan,
        width: usize,
        hardware: &Hardware,
    ) -> InputLaunch<E, S, V> {
        let stage = self.stage_shape(along_k, free, plan, width, hardware);
        let map =
            matches!(plan.load, Load::Tma(_)).then(|| self.box_map(&stage).expect("the launch checked the layout"));
        let start = self.projection.start / width as isize;
        let shift = (start != 0 || !self.projection.borders.is_empty())
            .then(|| ShiftLaunch::new(start.max(0).unsigned_abs(), start.min(0).unsigned_abs()));
        let borders = self.projection.borders.iter().map(|it| EndsLaunch::new(it.before, it.extent)).collect();
        let gather = |along_k| self.indirection.as_ref().filter(|it| it.along_k == along_k)?.gather.as_ref().map(words);
        let stepping = match &self.projection.k {
            _ if gather(true).is_some() => Stepping::Uneven,
            _ if plan.load == Load::Direct || !self.projection.borders.is_empty() => Stepping::Uneven,
            k if k.stride() == Some(1) && along_k => Stepping::Dense,
            k if k.steps_evenly(plan.partitioning.k.tile()) => Stepping::Even,
            _ => Stepping::Uneven,
        };
        // SAFETY: the length is the buffer's own.
        let pairs = (hardware.loads_pairs(self.element, width) && plan.load == Load::Direct)
            .then(|| unsafe { BufferArg::from_raw_parts(self.buffer.clone(), self.len() / 2) });
        InputLaunch::new(
            self.buffer_argument(),
            pairs.into(),
            self.projection.batch.argument(),
            self.projection.free.argument(),
            self.projection.k.argument(),
            gather(false).into(),
            gather(true).into(),
            shift.into(),
            borders,
            map.into(),
            stage,
            stepping,
            self.cast.is_some(),
        )
    }
}

/// How a loader moves through an operand along `k`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stepping {
    /// From each element to the next.
    Dense,
    /// The same distance in each step, and towards no border.
    Even,
    Uneven,
}

/// A projection's start, in lines.
#[derive(CubeType, CubeLaunch)]
pub struct Shift {
    ahead: usize,
    behind: usize,
}

/// A [`Border`](super::Border) on the device.
#[derive(CubeType, CubeLaunch)]
pub struct Ends {
    before: usize,
    extent: usize,
}

/// A coordinate on `k`, with its displacement in elements.
#[derive(CubeType)]
pub struct Depth {
    pub(super) k: usize,
    pub(super) end: usize,
    pub(super) displacement: Displacement,
    /// Further lines, which are known when the kernel compiles.
    pub(super) constant: usize,
    /// Whether the line there may pass the end of `k`.
    #[cube(comptime)]
    pub(super) edge: bool,
}

/// An [`Operand`] on the device: stored as `E`, staged as `S`, and read in lines of `V`.
#[derive(CubeType, CubeLaunch)]
pub struct Input<E: Numeric, S: Numeric, V: Size> {
    lines: Box<[Vector<E, V>]>,
    /// The same buffer, where the device [loads pairs](Hardware::loads_pairs).
    pairs: Optional<Box<[u32]>>,
    batch: AxisMap,
    free: AxisMap,
    pub(super) k: AxisMap,
    gathered_free: Optional<Box<[u32]>>,
    gathered_k: Optional<Box<[u32]>>,
    shift: Optional<Shift>,
    borders: Many<Ends>,
    map: Optional<BoxMap<S>>,
    #[cube(comptime)]
    pub shape: StageShape,
    #[cube(comptime)]
    pub(super) stepping: Stepping,
    /// Whether it is stored in another type than its stage's.
    #[cube(comptime)]
    pub is_cast: bool,
}

#[cube]
impl<E: Numeric, S: Numeric, V: Size> Input<E, S, V> {
    /// Where the lines at a free coordinate start. A coordinate past the edge repeats the last one:
    /// it feeds only cells that are never written, so it needs no mask.
    ///
    /// What lies before the buffer or a border wraps round, and comes back when a depth is added.
    pub fn origin(&self, batch: usize, free: usize) -> Displacement {
        let shape = comptime![self.shape];
        let run = comptime![if shape.along_k { 1 } else { shape.width }];
        let last = (self.free.extent - 1) / run * run;
        let mut within = min(free, last);
        #[comptime]
        if let ComptimeOption::Some(indices) = &self.gathered_free.value {
            within = indices[within] as usize;
        }
        let displacement = self.free.displacement(within, comptime![self.borders.len()]);
        let mut offset = (self.batch.offset(batch) + displacement.offset) / shape.width;
        #[comptime]
        if let ComptimeOption::Some(shift) = &self.shift.value {
            offset = offset + shift.ahead - shift.behind;
        }
        let mut positions = Sequence::new();
        #[unroll]
        for nth in 0..self.borders.len() {
            positions.push(displacement.positions[nth] - self.borders.index(nth).before);
        }
        Displacement { offset, positions }
    }

    /// The depth of the term `k` of those that lie from the coordinate `start` on, and that stop at `end`.
    pub fn depth(&self, start: usize, k: usize, end: usize, #[comptime] edge: bool) -> Depth {
        Depth { k, end, displacement: self.displacement(start + k), constant: 0usize, edge }
    }

    /// The same where `cursor` has reached the term.
    pub fn depth_at(&self, cursor: &Cursor, k: usize, end: usize, #[comptime] edge: bool) -> Depth {
        let displacement = if comptime![self.gathered_k.is_some] {
            self.displacement(cursor.innermost())
        } else {
            self.k.displacement_at(cursor, comptime![self.borders.len()])
        };
        Depth { k, end, displacement, constant: 0usize, edge }
    }

    fn displacement(&self, k: usize) -> Displacement {
        let mut coordinate = k;
        #[comptime]
        if let ComptimeOption::Some(indices) = &self.gathered_k.value {
            coordinate = indices[min(k, self.k.extent - 1)] as usize;
        }
        self.k.displacement(coordinate, comptime![self.borders.len()])
    }

    /// Whether a line lies within every border, and so is no padding.
    pub fn is_inside(&self, origin: &Displacement, depth: &Depth) -> bool {
        let mut inside = true;
        #[unroll]
        for nth in 0..self.borders.len() {
            inside &= origin.positions[nth] + depth.displacement.positions[nth] < self.borders.index(nth).extent;
        }
        inside
    }

    /// Whether a line there may lie beyond a border or the end of `k`, where elements read as zero.
    #[allow(clippy::len_zero, reason = "a `Sequence` has no `is_empty`")]
    pub fn is_masked(&self, depth: &Depth) -> comptime_type!(bool) {
        comptime![depth.edge || self.borders.len() > 0]
    }

    /// How many of a line's elements exist. They are its first.
    pub fn count(&self, origin: &Displacement, depth: &Depth) -> usize {
        let shape = comptime![self.shape];
        let is_cut = comptime![depth.edge && shape.along_k];
        let count = if is_cut { min(depth.end - depth.k, shape.width) } else { shape.width.runtime() };
        select(self.exists(origin, depth), count, 0usize)
    }

    /// The buffer from a line on. One that does not exist gets the address of one that does.
    pub fn lines_from(&self, origin: &Displacement, depth: &Depth) -> &[Vector<E, V>] {
        let is_masked = self.is_masked(depth);
        if comptime![self.shape.has_pointers && !is_masked] {
            let deep = skip::<Vector<E, V>, E>(&self.lines, depth.displacement.offset);
            let own = skip::<Vector<E, V>, Vector<E, V>>(deep, origin.offset);
            skip::<Vector<E, V>, Vector<E, V>>(own, depth.constant)
        } else {
            let index = origin.offset + depth.displacement.offset / comptime![self.shape.width] + depth.constant;
            let index = if is_masked { select(self.exists(origin, depth), index, 0usize) } else { index };
            &self.lines[index..self.lines.len()]
        }
    }

    pub fn line(&self, origin: &Displacement, depth: &Depth) -> Vector<E, V> {
        let (line, is_masked) = (self.lines_from(origin, depth)[0], self.is_masked(depth));
        if comptime![depth.edge && self.shape.along_k] {
            first_elements::<E, V>(line, self.count(origin, depth))
        } else if is_masked {
            select(self.exists(origin, depth), line, Vector::new(E::from_int(0)))
        } else {
            line
        }
    }

    /// A line for a unit's own arithmetic, as a stage would hold it.
    pub fn values(&self, origin: &Displacement, depth: &Depth) -> Vector<f32, V> {
        let stored = self.stored_values(origin, depth);
        if comptime![self.is_cast] { rounded::<V>(stored, comptime![self.shape.element]) } else { stored }
    }

    fn stored_values(&self, origin: &Displacement, depth: &Depth) -> Vector<f32, V> {
        let (is_masked, width) = (self.is_masked(depth), comptime![self.shape.width]);
        if comptime![self.pairs.is_some && !is_masked] {
            let first = origin.offset * comptime![width / 2] + depth.displacement.offset / 2;
            let mut values = Vector::<f32, V>::empty();
            #[unroll]
            for nth in 0..comptime![width / 2] {
                let pair = Vector::<f16, Const<2>>::reinterpret(self.pairs.value.as_ref().unwrap()[first + nth]);
                values.insert(comptime![2 * nth], f32::cast_from(pair.extract(0usize)));
                values.insert(comptime![2 * nth + 1], f32::cast_from(pair.extract(1usize)));
            }
            values
        } else {
            Vector::<f32, V>::cast_from(self.line(origin, depth))
        }
    }

    /// The first line at a coordinate of `k`, where lines run along the free axis.
    pub fn row_start(&self, batch: usize, k: usize) -> usize {
        (self.batch.offset(batch) + self.k.offset(k)) / comptime![self.shape.width]
    }

    /// The lines from one of such a row to the next.
    pub fn line_stride(&self) -> usize {
        if comptime![self.shape.width > 1] { 1usize.runtime() } else { self.free.offset(1usize) }
    }

    /// Only under a plan that loads by TMA.
    pub fn box_map(&self) -> &BoxMap<S> {
        count_as_read::<Vector<E, V>>(&self.lines);
        self.map.value.as_ref().unwrap()
    }

    /// The buffer, for a loader that cannot convert.
    pub fn as_staged(&self) -> &[Vector<S, V>] {
        self.lines.downcast::<Vector<S, V>>()
    }

    fn exists(&self, origin: &Displacement, depth: &Depth) -> bool {
        let is_inside = self.is_inside(origin, depth);
        if comptime![depth.edge] { is_inside && depth.k < depth.end } else { is_inside }
    }
}
