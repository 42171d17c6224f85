//! TMA: one unit has a box of a tensor copied into shared memory, swizzled, with zeros past the tensor's edges. The
//! other way, it has a box added to a tensor, but for what lies past those edges.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::cpp::tensor_map_address;
use crate::tile::layout::{Axis, Operand, Projection, Rows};
use crate::tile::plan::{LINE_BYTES, Patch, Space, StageShape};

/// A tensor map of three dimensions, whose box is one panel of a stage, or one patch of sums.
#[derive(CubeType, CubeLaunch)]
pub struct BoxMap<S: Numeric> {
    map: TensorMap<S, Tiled>,
    /// The extent of the first dimension.
    slabs: usize,
}

impl Operand {
    /// A map whose swizzle spans one row of a panel, if [`Self::tensor_map_layout`] gives a layout.
    pub fn box_map<S: Numeric>(&self, stage: &StageShape) -> Option<BoxMapLaunch<S>> {
        // A map of tf32 rounds what it copies.
        let element = if stage.is_rounded { self.element.in_fragments() } else { self.element.stored() };
        // CubeCL takes the buffer of a map for written, so a launch that failed would spoil a weight for all its later
        // readers. Only the address counts, so the map binds none of the bytes.
        let start = self.buffer.clone().offset_end(self.buffer.size_in_used());
        self.tiled(start, [stage.rows, stage.panel], element)
    }

    fn tiled<S: Numeric>(
        &self,
        buffer: Handle,
        [rows, columns]: [usize; 2],
        element: ElemType,
    ) -> Option<BoxMapLaunch<S>> {
        let (shape, strides) = self.tensor_map_layout()?;
        let swizzle = match columns * self.element.bytes() {
            128 => TensorMapSwizzle::B128,
            64 => TensorMapSwizzle::B64,
            32 => TensorMapSwizzle::B32,
            _ => TensorMapSwizzle::None,
        };
        // SAFETY: the layout is the projection's, which stays within the buffer.
        let tensor = unsafe { TensorArg::from_raw_parts(buffer, strides.into(), shape.into()) };
        let map = TensorMapArg::new(TiledArgs::new([1, rows, columns].into()), tensor, element);
        Some(BoxMapLaunch::new(map.with_swizzle(swizzle).with_prefetch(TensorMapPrefetch::B128), shape[0]))
    }
}

impl Rows {
    /// A map over these f32 sums of `space`, whose box is a `patch`. TMA writes whole chunks, so rows must end with one.
    pub fn box_map(&self, space: &Space, patch: Patch) -> Option<BoxMapLaunch<f32>> {
        let axes = [(space.batch, space.m * self.pitch), (space.m, self.pitch), (space.n, 1)];
        let [batch, rows, columns] = axes.map(|dimension| Axis::new([dimension]));
        let sums = Operand::new(self.buffer.clone(), self.element, Projection::new(batch, rows, columns));
        let has_whole_chunks = (space.n * self.element.bytes()).is_multiple_of(LINE_BYTES);
        sums.tiled(self.buffer.clone(), [patch.rows, patch.columns], self.element.stored()).filter(|_| has_whole_chunks)
    }
}

/// The first coordinates of one step of an operand.
#[derive(CubeType)]
pub struct Corner {
    pub slab: usize,
    pub free: usize,
    pub k: usize,
}

#[cube]
impl<S: Numeric> BoxMap<S> {
    /// A tensor map cannot broadcast with a stride, so a broadcast operand has one slab.
    pub fn slab(&self, batch: usize) -> usize {
        select(self.slabs == 1, 0usize, batch)
    }

    /// Starts to copy a step to the shared address `slot`, a box for each panel. `barrier` counts its bytes.
    pub fn copy(&self, corner: &Corner, slot: u32, barrier: u32, #[comptime] shape: StageShape) {
        let (map, slab) = (tensor_map_address::<S, Tiled>(&self.map), corner.slab as u32);
        let (row, first) = if shape.along_k { (corner.free, corner.k) } else { (corner.k, corner.free) };
        #[unroll]
        for panel in 0..comptime![shape.columns / shape.panel] {
            let (row, column) = (row as u32, (first + comptime![panel * shape.panel]) as u32);
            let target = slot + comptime![(panel * shape.panel_bytes()) as u32];
            // The form for clusters makes the driver of an RTX 5090 set gigabytes aside.
            gpu_asm!(
                "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes",
                "[{target}], [{map}, {{{column}, {row}, {slab}}}], [{barrier}];",
                target = in(_) target, map = in(_) map, column = in(_) column, row = in(_) row, slab = in(_) slab,
                barrier = in(_) barrier, options(explicit_mem, writes_address_space shared)
            );
        }
    }

    /// Starts to add the box at the shared address `source` to the tensor, as a group of its own.
    pub fn add(&self, slab: usize, corner: (usize, usize), source: u32) {
        let map = tensor_map_address::<S, Tiled>(&self.map);
        let (slab, row, column) = (slab as u32, corner.0 as u32, corner.1 as u32);
        gpu_asm!(
            "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group",
            "[{map}, {{{column}, {row}, {slab}}}], [{source}];",
            "cp.async.bulk.commit_group;",
            map = in(_) map, column = in(_) column, row = in(_) row, slab = in(_) slab, source = in(_) source,
            options(explicit_mem, reads_address_space shared)
        );
    }
}

/// Has CubeCL count `buffer` as read, so that an error which it carries reaches the kernel's results.
#[cube]
pub fn count_as_read<T: CubePrimitive>(buffer: &[T]) {
    // SAFETY: nothing is read through it.
    let pointer = unsafe { buffer.as_ptr_unchecked() };
    gpu_asm!("/* TMA reads {pointer} */", pointer = mem_in(_) pointer, options(explicit_mem));
}

/// Returns once TMA has read all the boxes that this unit had it add, but for the latest `pending`.
#[cube]
pub fn wait_for_boxes(#[comptime] pending: usize) {
    gpu_asm!("cp.async.bulk.wait_group.read {pending};", pending = const pending, options(explicit_mem, writes_address_space shared));
}
