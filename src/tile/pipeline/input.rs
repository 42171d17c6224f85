use cubecl::prelude::*;

use crate::tile::layout::{Axis, AxisMap, Displacement, Operand};
use crate::tile::plan::{Cut, Instruction, Load, Plan, StageShape};

impl Operand {
    /// Elements in each load, when `free` is the cut of this operand's kept axis.
    pub fn width(&self, free: Cut, plan: &Plan) -> usize {
        let p = &plan.partitioning;
        let inner = if self.projection.runs_along_k() { p.k } else { free };
        let owned = match plan.instruction {
            Instruction::Fma => inner.run(p.width),
            Instruction::Matrix => inner.units.min(p.width),
        };
        self.projection.line_width(owned.min(self.aligned_bytes() / self.element.bytes()), self.len())
    }

    /// The kernel argument, in lines of at most [`Self::width`]. A plan that loads by TMA needs
    /// [`Self::tensor_map_layout`].
    pub fn argument<E: Numeric, S: Numeric, V: Size>(
        &self,
        free: Cut,
        plan: &Plan,
        width: usize,
    ) -> InputLaunch<E, S, V> {
        let along_k = self.projection.runs_along_k();
        let stage = StageShape::new(free, plan, self.element, along_k, width);
        let map = matches!(plan.load, Load::Tma(_)).then(|| {
            let (shape, strides) = self.tensor_map_layout().expect("the launch checked the layout");
            // SAFETY: the layout is the projection's, which stays within the buffer.
            let tensor = unsafe { TensorArg::from_raw_parts(self.buffer.clone(), strides.into(), shape.into()) };
            let tile = TiledArgs::new([1, stage.rows, stage.pitch].into());
            BulkSourceLaunch::new(TensorMapArg::new(tile, tensor, self.element.in_fragments()), shape[0])
        });
        let start = self.projection.start / width as isize;
        let shift = (start != 0 || !self.projection.borders.is_empty())
            .then(|| ShiftLaunch::new(start.max(0).unsigned_abs(), start.min(0).unsigned_abs()));
        let [batch, free, k] = [&self.projection.batch, &self.projection.free, &self.projection.k].map(Axis::argument);
        let borders = self.projection.borders.iter().map(|it| EndsLaunch::new(it.before, it.extent)).collect();
        InputLaunch::new(self.buffer_argument(), batch, free, k, shift.into(), borders, map.into(), stage)
    }
}

/// A tensor map whose box is one stage.
#[derive(CubeType, CubeLaunch)]
pub struct BulkSource<S: Numeric> {
    pub map: TensorMap<S, Tiled>,
    /// 1 where the operand is broadcast, which a tensor map cannot say with a stride.
    pub batches: usize,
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

/// A coordinate on `k`, with its displacement in lines.
#[derive(CubeType)]
pub struct Depth {
    k: usize,
    displacement: Displacement,
    /// Whether the line there may pass the end of `k`.
    #[cube(comptime)]
    edge: bool,
}

/// An [`Operand`] on the device: stored as `E`, staged as `S`, and read in lines of `V`.
#[derive(CubeType, CubeLaunch)]
pub struct Input<E: Numeric, S: Numeric, V: Size> {
    lines: Box<[Vector<E, V>]>,
    batch: AxisMap,
    free: AxisMap,
    k: AxisMap,
    shift: ComptimeOption<Shift>,
    borders: Sequence<Ends>,
    pub bulk: ComptimeOption<BulkSource<S>>,
    #[cube(comptime)]
    pub shape: StageShape,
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
        let displacement = self.free.displacement(min(free, last), comptime![self.borders.len()]);
        let mut offset = (self.batch.offset(batch) + displacement.offset) / shape.width;
        #[comptime]
        if let ComptimeOption::Some(shift) = &self.shift {
            offset = offset + shift.ahead - shift.behind;
        }
        let mut positions = Sequence::new();
        #[unroll]
        for nth in 0..self.borders.len() {
            positions.push(displacement.positions[nth] - self.borders.index(nth).before);
        }
        Displacement { offset, positions }
    }

    pub fn depth(&self, k: usize, #[comptime] edge: bool) -> Depth {
        let inside = if edge { select(k < self.k.extent, k, 0usize) } else { k };
        let displacement = self.k.displacement(inside, comptime![self.borders.len()]);
        let offset = displacement.offset / comptime![self.shape.width];
        Depth { k, displacement: Displacement { offset, positions: displacement.positions }, edge }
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

    /// What lies beyond a border or the end of `k` is replaced by zero rather than multiplied by it,
    /// since it may be NaN.
    #[allow(clippy::len_zero, reason = "a `Sequence` has no `is_empty`")]
    pub fn line(&self, origin: &Displacement, depth: &Depth) -> Vector<E, V> {
        let shape = comptime![self.shape];
        let index = origin.offset + depth.displacement.offset;
        let mut line = if comptime![self.borders.len() == 0] {
            self.lines[index]
        } else {
            let inside = self.is_inside(origin, depth);
            select(inside, self.lines[select(inside, index, 0usize)], Vector::new(E::from_int(0)))
        };
        if comptime![depth.edge] {
            #[unroll]
            for lane in 0..shape.width {
                let ahead = comptime![if shape.along_k { lane } else { 0 }];
                line.insert(lane, select(depth.k + ahead < self.k.extent, line.extract(lane), E::from_int(0)));
            }
        }
        line
    }
}
