//! TMA: one unit has a box of a tensor copied into shared memory, swizzled, with zeros past the tensor's edges.

use cubecl::prelude::barrier::Barrier;
use cubecl::prelude::*;

use super::{Address, CubeMemory, first_elements};
use crate::tile::layout::{Operand, Optional};

/// A tensor map of three dimensions, whose box is one deep in the first.
#[derive(CubeType, CubeLaunch)]
pub struct BoxMap<S: Numeric> {
    map: Optional<TensorMap<S, Tiled>>,
    stand_in: Optional<Description>,
    /// The extent of the first dimension.
    pub slabs: usize,
}

#[derive(CubeType, CubeLaunch)]
struct Description {
    rows: usize,
    columns: usize,
    slab_stride: usize,
    pitch: usize,
    #[cube(comptime)]
    box_rows: usize,
    #[cube(comptime)]
    box_columns: usize,
    /// The bytes within which chunks change places. With 16 none does.
    #[cube(comptime)]
    swizzle_span: usize,
}

impl Operand {
    /// A map whose swizzle spans one row of the box, if [`Self::tensor_map_layout`] gives a layout.
    pub fn box_map<S: Numeric>(&self, [rows, columns]: [usize; 2], stand_in: bool) -> Option<BoxMapLaunch<S>> {
        let ((shape, strides), span) = (self.tensor_map_layout()?, columns * self.element.bytes());
        let description = || DescriptionLaunch::new(shape[1], shape[2], strides[0], strides[1], rows, columns, span);
        let map = || {
            let swizzle = match span {
                128 => TensorMapSwizzle::B128,
                64 => TensorMapSwizzle::B64,
                32 => TensorMapSwizzle::B32,
                _ => TensorMapSwizzle::None,
            };
            // SAFETY: the layout is the projection's, which stays within the buffer.
            let tensor = unsafe { TensorArg::from_raw_parts(self.buffer.clone(), strides.into(), shape.into()) };
            TensorMapArg::new(TiledArgs::new([1, rows, columns].into()), tensor, self.element.stored())
                .with_swizzle(swizzle)
        };
        Some(BoxMapLaunch::new((!stand_in).then(map).into(), stand_in.then(description).into(), shape[0]))
    }
}

/// A box's first coordinates in its tensor.
#[derive(CubeType)]
pub struct Corner {
    pub slab: usize,
    pub row: usize,
    pub column: usize,
}

/// Barriers that each complete a phase when the bytes that unit 0 announced have landed. Only that unit copies.
#[derive(CubeType)]
pub struct CopyBarriers {
    barriers: ComptimeOption<Shared<[Barrier]>>,
    stand_in: ComptimeOption<Ledger>,
}

#[cube]
impl CopyBarriers {
    /// A phase takes at most `boxes` boxes. The cube must meet before it uses them.
    pub fn new(#[comptime] count: usize, #[comptime] boxes: usize, #[comptime] stand_in: bool) -> Self {
        if stand_in {
            let ledger = ComptimeOption::new_Some(Ledger::new(count, boxes));
            CopyBarriers { barriers: ComptimeOption::new_None(), stand_in: ledger }
        } else {
            let barriers = Shared::<[Barrier]>::new_slice(count);
            if UNIT_POS == 0 {
                #[unroll]
                for nth in 0..count {
                    barriers[nth].init_manual(1u32);
                }
                sync_async_proxy_shared();
            }
            CopyBarriers { barriers: ComptimeOption::new_Some(barriers), stand_in: ComptimeOption::new_None() }
        }
    }

    pub fn expect(&mut self, barrier: usize, #[comptime] bytes: usize) {
        if comptime![self.stand_in.is_some()] {
            self.stand_in.as_mut().unwrap().expected[barrier] = bytes;
        } else {
            self.barriers.as_ref().unwrap()[barrier].arrive_and_expect_tx(1u32, comptime![bytes as u32]);
        }
    }

    /// Starts to copy a box to the line `to`, which lies at a multiple of the swizzle's period.
    pub fn copy<S: Numeric, V: Size>(
        &mut self,
        barrier: usize,
        map: &BoxMap<S>,
        corner: &Corner,
        memory: &mut CubeMemory<S, V>,
        to: usize,
    ) {
        if comptime![memory.is_stand_in] {
            self.stand_in.as_mut().unwrap().start::<S, V>(
                barrier,
                map.stand_in.value.as_ref().unwrap(),
                corner,
                memory,
                to,
            );
        } else {
            let (slab, row, column) = (corner.slab as i32, corner.row as i32, corner.column as i32);
            let (barriers, target) = (self.barriers.as_ref().unwrap(), memory.lines_from(Address::of(to)));
            barriers[barrier].tma_load_3d(map.map.value.as_ref().unwrap(), target, slab, row, column);
        }
    }

    /// Returns once the barrier's phase of this parity is complete. `source` is the tensor that `map` describes. The
    /// cube must meet before it reads what landed.
    #[allow(clippy::collapsible_else_if, reason = "the outer condition is known when the kernel compiles")]
    pub fn wait<S: Numeric, V: Size>(
        &mut self,
        barrier: usize,
        parity: u32,
        map: &BoxMap<S>,
        source: &[Vector<S, V>],
        memory: &mut CubeMemory<S, V>,
    ) {
        if comptime![!memory.is_stand_in] {
            self.barriers.as_ref().unwrap()[barrier].wait_parity(parity);
        } else {
            if UNIT_POS == 0 {
                let description = map.stand_in.value.as_ref().unwrap();
                self.stand_in.as_mut().unwrap().land::<S, V>(barrier, parity, description, source, memory);
            }
        }
    }
}

/// Each barrier's state, and the boxes on their way to it.
#[derive(CubeType)]
struct Ledger {
    parities: Array<u32>,
    expected: Array<usize>,
    started: Array<usize>,
    /// A box's three coordinates and its target.
    boxes: Array<usize>,
    #[cube(comptime)]
    most: usize,
}

#[cube]
impl Ledger {
    fn new(#[comptime] count: usize, #[comptime] most: usize) -> Self {
        let (parities, expected, started) = (Array::new(count), Array::new(count), Array::new(count));
        let mut ledger = Ledger { parities, expected, started, boxes: Array::new(comptime![4 * count * most]), most };
        for barrier in 0..count {
            ledger.parities[barrier] = 0;
            ledger.expected[barrier] = 0;
            ledger.started[barrier] = 0;
        }
        ledger
    }

    fn start<S: Numeric, V: Size>(
        &mut self,
        barrier: usize,
        map: &Description,
        corner: &Corner,
        memory: &mut CubeMemory<S, V>,
        to: usize,
    ) {
        let (entry, width) = (4 * (barrier * self.most + self.started[barrier]), V::value().comptime());
        self.boxes[entry] = corner.slab;
        self.boxes[entry + 1] = corner.row;
        self.boxes[entry + 2] = corner.column;
        self.boxes[entry + 3] = to;
        self.started[barrier] += 1;
        for line in 0..comptime![map.box_rows * map.box_columns / width] {
            memory.poison(Address::of(to + line));
        }
    }

    /// A wait for the other parity is for the phase before, and returns at once. One whose bytes do not add up would
    /// hang or end early. Here both leave the NaN.
    fn land<S: Numeric, V: Size>(
        &mut self,
        barrier: usize,
        parity: u32,
        map: &Description,
        source: &[Vector<S, V>],
        memory: &mut CubeMemory<S, V>,
    ) {
        let (width, bytes) = (V::value().comptime(), S::size().comptime());
        let cells = comptime![map.box_rows * map.box_columns];
        if self.parities[barrier] == parity && self.expected[barrier] == self.started[barrier] * cells * bytes {
            for line in 0..self.started[barrier] * cells / width {
                let (entry, cell) = (4 * (barrier * self.most + line * width / cells), line * width % cells);
                let row = self.boxes[entry + 1] + cell / map.box_columns;
                let column = self.boxes[entry + 2] + cell % map.box_columns;
                let is_inside = row < map.rows && column < map.columns;
                let from = select(is_inside, self.boxes[entry] * map.slab_stride + row * map.pitch + column, 0usize);
                let count = select(is_inside, map.columns - column, 0usize);
                // The number of a 16-byte chunk within the span is flipped by that of its 128 bytes.
                let address = (self.boxes[entry + 3] * width + cell) * bytes;
                let swizzled = address ^ (address / 128 % comptime![map.swizzle_span / 16] * 16);
                memory.set_line(
                    Address::of(swizzled / bytes / width),
                    first_elements::<S, V>(source[from / width], count),
                );
            }
            self.parities[barrier] ^= 1;
            self.expected[barrier] = 0;
            self.started[barrier] = 0;
        }
    }
}
