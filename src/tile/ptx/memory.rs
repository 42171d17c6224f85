use cubecl::prelude::*;

use super::{Address, skip};
use crate::tile::executor::Executor;
use crate::tile::layout::Element;
use crate::tile::plan::Refusal;

/// What stands in for shared memory, of which an H100 has more than most devices: `each` elements for each cube.
#[derive(CubeType, CubeLaunch)]
pub struct Scratch<S: Numeric> {
    cells: Box<[S]>,
    each: usize,
}

impl Executor {
    /// Room for the stages of `cubes`, if a kernel `has_stages` and the device emulates their memory.
    pub fn stand_in_memory<S: Numeric>(
        &self,
        has_stages: bool,
        cubes: usize,
        bytes: usize,
        element: Element,
    ) -> Result<Option<ScratchLaunch<S>>, Refusal> {
        if !self.hardware.stand_ins || !has_stages {
            return Ok(None);
        }
        let most = self.hardware.max_buffer_bytes.min(i32::MAX as usize);
        Refusal::unless_within("bytes of emulated shared memory", cubes.saturating_mul(bytes), most)?;
        let cells = self.rows(cubes, bytes / element.bytes(), element);
        Ok(Some(ScratchLaunch::new(cells.argument(), cells.columns)))
    }
}

/// Lines that a cube shares.
#[derive(CubeType)]
pub struct CubeMemory<S: Numeric, V: Size> {
    shared: ComptimeOption<Shared<[Vector<S, V>]>>,
    scratch: ComptimeOption<Box<[S]>>,
    #[cube(comptime)]
    pub is_stand_in: bool,
    /// Whether addresses move pointers. See [`skip`].
    #[cube(comptime)]
    has_pointers: bool,
}

#[cube]
impl<S: Numeric, V: Size> CubeMemory<S, V> {
    /// Room for `elements`. In a `scratch`, it starts `taken` elements into the cube's part.
    pub fn new(
        scratch: &mut ComptimeOption<Scratch<S>>,
        #[comptime] taken: usize,
        #[comptime] elements: usize,
        #[comptime] alignment: usize,
        #[comptime] has_pointers: bool,
    ) -> Self {
        let width = V::value().comptime();
        if comptime![scratch.is_some()] {
            let scratch = scratch.as_mut().unwrap();
            let start = CUBE_POS * scratch.each + taken;
            // SAFETY: the buffer is an argument, and so outlives the kernel.
            let cells = unsafe { scratch.cells[start..start + elements].as_boxed_unchecked() };
            let (shared, scratch) = (ComptimeOption::new_None(), ComptimeOption::new_Some(cells));
            CubeMemory::<S, V> { shared, scratch, is_stand_in: true, has_pointers: false }
        } else {
            let lines = Shared::new_aligned_slice(comptime![elements / width], alignment);
            let (shared, scratch) = (ComptimeOption::new_Some(lines), ComptimeOption::new_None());
            CubeMemory::<S, V> { shared, scratch, is_stand_in: false, has_pointers }
        }
    }

    /// The cube's barrier.
    pub fn sync(&self) {
        if comptime![self.is_stand_in] {
            sync_storage();
        } else {
            sync_cube();
        }
    }

    pub fn line_index(at: Address) -> usize {
        at.index(Vector::<S, V>::size().comptime())
    }

    pub fn line(&self, at: Address) -> Vector<S, V> {
        self.vector::<V>(at)
    }

    /// The memory in vectors of another size than its lines, which only CUDA and the stand-ins allow.
    pub fn vector<W: Size>(&self, at: Address) -> Vector<S, W> {
        if comptime![self.is_stand_in] {
            let (width, index) = (W::value().comptime(), CubeMemory::<S, W>::line_index(at));
            let mut vector = Vector::<S, W>::empty();
            #[unroll]
            for lane in 0..width {
                vector.insert(lane, self.scratch.as_ref().unwrap()[index * width + lane]);
            }
            vector
        } else {
            tail(self.lines().with_vector_size::<W>(), at, comptime![self.has_pointers])[0]
        }
    }

    pub fn set_line(&mut self, at: Address, line: Vector<S, V>) {
        if comptime![self.is_stand_in] {
            let (width, cells) = (V::value().comptime(), self.scratch.as_mut().unwrap());
            #[unroll]
            for lane in 0..width {
                cells[Self::line_index(at) * width + lane] = line.extract(lane);
            }
        } else {
            self.lines_from(at)[0] = line;
        }
    }

    /// The element `ahead` of one whose address counts elements.
    pub fn element(&self, at: Address, ahead: usize) -> S {
        self.vector::<Const<1>>(Address { own: at.own, slot_bytes: at.slot_bytes, constant: at.constant + ahead })
            .extract(0usize)
    }

    /// These three give the shared memory itself, for an instruction that takes an address.
    pub fn lines(&self) -> &[Vector<S, V>] {
        self.shared.as_ref().unwrap().inner_ref()
    }

    pub fn lines_from(&mut self, at: Address) -> &mut [Vector<S, V>] {
        // SAFETY: `self` is borrowed mutably.
        unsafe { tail(self.lines(), at, comptime![self.has_pointers]).as_mut_unchecked() }
    }

    pub fn elements_from(&self, at: Address) -> &[Vector<S, Const<1>>] {
        tail(self.lines().with_vector_size::<Const<1>>(), at, comptime![self.has_pointers])
    }

    /// Fills a line with NaN. Under stand-ins a half type is carried as its bits, and these are NaN in both.
    pub(super) fn poison(&mut self, at: Address) {
        let bytes = S::size().comptime();
        let nan = if comptime![bytes == 4] { S::reinterpret(0x7fc0_0000u32) } else { S::from_int(0x7fc0) };
        self.set_line(at, Vector::new(nan));
    }
}

#[cube]
fn tail<T: CubePrimitive>(slice: &[T], at: Address, #[comptime] has_pointers: bool) -> &[T] {
    if has_pointers {
        skip::<T, T>(skip::<T, u8>(skip::<T, T>(slice, at.own), at.slot_bytes), at.constant)
    } else {
        &slice[at.index(T::size().comptime())..slice.len()]
    }
}

/// `line`, with zeros from element `count` on. They replace what is there, since that may be NaN.
#[cube]
pub fn first_elements<E: Numeric, V: Size>(line: Vector<E, V>, count: usize) -> Vector<E, V> {
    let mut kept = line;
    #[unroll]
    for lane in 0..line.vector_size() {
        kept.insert(lane, select(lane < count, line.extract(lane), E::from_int(0)));
    }
    kept
}
