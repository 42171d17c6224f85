use cubecl::prelude::*;
use cubecl::server::Handle;

use super::projection::AxisMap;
use super::{Cut, Element, Instruction, Load, Plan, Projection, StageShape};

/// A tensor map's strides and base are multiples of this many bytes.
const TMA_ALIGNMENT: usize = 16;

/// A buffer that a kernel reads, and where its axes lie in it.
#[derive(Clone, Debug)]
pub struct Operand {
    pub buffer: Handle,
    pub element: Element,
    pub projection: Projection,
}

impl Operand {
    pub fn len(&self) -> usize {
        self.buffer.size_in_used() as usize / self.element.bytes()
    }

    /// Slices of a buffer may start at any element.
    fn aligned_bytes(&self) -> usize {
        1 << self.buffer.offset_start.unwrap_or(0).trailing_zeros().min(TMA_ALIGNMENT.ilog2())
    }

    /// See [`Projection::whole_lines`].
    pub fn whole_lines(&self, along_k: bool, most: usize) -> usize {
        self.projection.whole_lines(along_k, most.min(self.aligned_bytes() / self.element.bytes()))
    }

    pub fn buffer_argument(&self) -> BufferArg {
        // SAFETY: the length is the buffer's own.
        unsafe { BufferArg::from_raw_parts(self.buffer.clone(), self.len()) }
    }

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

    /// The extents and strides of a tensor map over this operand, if one can describe it.
    pub fn tensor_map_layout(&self) -> Option<([usize; 3], [usize; 3])> {
        let (inner, outer) = self.projection.inner_and_outer();
        let lone_row = inner.extent().next_multiple_of(TMA_ALIGNMENT);
        let pitch = if outer.extent() == 1 { lone_row } else { outer.stride()? };
        let slab = self.projection.batch.stride()?;
        let aligned = |stride: usize| (stride * self.element.bytes()).is_multiple_of(TMA_ALIGNMENT);
        let rows = pitch * outer.extent();
        let (batches, slab) = if slab == 0 { (1, rows) } else { (self.projection.batch.extent(), slab) };
        let describable = inner.stride() == Some(1)
            && pitch >= inner.extent()
            && slab >= rows
            && aligned(pitch)
            && aligned(slab)
            && self.aligned_bytes() == TMA_ALIGNMENT;
        describable.then(|| ([batches, outer.extent(), inner.extent()], [slab, pitch, 1]))
    }

    /// The kernel argument. A plan that loads by TMA needs [`Self::tensor_map_layout`].
    pub fn argument<E: Numeric, S: Numeric, V: Size>(&self, free: Cut, plan: &Plan) -> InputLaunch<E, S, V> {
        let along_k = self.projection.runs_along_k();
        let stage = StageShape::new(free, plan, self.element, along_k, self.width(free, plan));
        let map = matches!(plan.load, Load::Tma(_)).then(|| {
            let (shape, strides) = self.tensor_map_layout().expect("the launch checked the layout");
            // SAFETY: the layout is the projection's, which stays within the buffer.
            let tensor = unsafe { TensorArg::from_raw_parts(self.buffer.clone(), strides.into(), shape.into()) };
            let tile = TiledArgs::new([1, stage.rows, stage.pitch].into());
            BulkSourceLaunch::new(TensorMapArg::new(tile, tensor, self.element.in_fragments()), shape[0])
        });
        InputLaunch::new(
            self.buffer_argument(),
            self.projection.batch.argument(),
            self.projection.free.argument(),
            self.projection.k.argument(),
            map.into(),
            stage,
        )
    }
}

/// A tensor map whose box is one stage.
#[derive(CubeType, CubeLaunch)]
pub struct BulkSource<S: Numeric> {
    pub map: TensorMap<S, Tiled>,
    /// 1 where the operand is broadcast, which a tensor map cannot say with a stride.
    pub batches: usize,
}

/// An [`Operand`] on the device: stored as `E`, staged as `S`, and read in lines of `V`.
#[derive(CubeType, CubeLaunch)]
pub struct Input<E: Numeric, S: Numeric, V: Size> {
    lines: Box<[Vector<E, V>]>,
    batch: AxisMap,
    free: AxisMap,
    k: AxisMap,
    pub bulk: ComptimeOption<BulkSource<S>>,
    #[cube(comptime)]
    pub shape: StageShape,
}

#[cube]
impl<E: Numeric, S: Numeric, V: Size> Input<E, S, V> {
    /// Where the lines at a free coordinate start. A coordinate past the edge repeats the last one:
    /// it feeds only cells that are never written, so it needs no mask.
    pub fn origin(&self, batch: usize, free: usize) -> usize {
        let shape = comptime![self.shape];
        let run = comptime![if shape.along_k { 1 } else { shape.width }];
        let last = (self.free.extent - 1) / run * run;
        (self.batch.offset(batch) + self.free.offset(min(free, last))) / shape.width
    }

    /// The line at `k` past an [origin](Self::origin). With `edge`, what lies past the end of `k`
    /// is replaced by zero rather than multiplied by it, since it may be NaN.
    pub fn line(&self, origin: usize, k: usize, #[comptime] edge: bool) -> Vector<E, V> {
        let shape = comptime![self.shape];
        if edge {
            let inside = select(k < self.k.extent, k, 0usize);
            let mut line = self.lines[origin + self.k.offset(inside) / shape.width];
            #[unroll]
            for lane in 0..shape.width {
                let ahead = comptime![if shape.along_k { lane } else { 0 }];
                line.insert(lane, select(k + ahead < self.k.extent, line.extract(lane), E::from_int(0)));
            }
            line
        } else {
            self.lines[origin + self.k.offset(k) / shape.width]
        }
    }
}
