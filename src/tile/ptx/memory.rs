use cubecl::prelude::*;

use super::{Address, skip};

/// Lines that a cube shares.
#[derive(CubeType)]
pub struct CubeMemory<S: Numeric, V: Size> {
    shared: Shared<[Vector<S, V>]>,
    /// Whether addresses move pointers. See [`skip`].
    #[cube(comptime)]
    has_pointers: bool,
}

#[cube]
impl<S: Numeric, V: Size> CubeMemory<S, V> {
    pub fn new(#[comptime] elements: usize, #[comptime] alignment: usize, #[comptime] has_pointers: bool) -> Self {
        let width = V::value().comptime();
        CubeMemory::<S, V> { shared: Shared::new_aligned_slice(comptime![elements / width], alignment), has_pointers }
    }

    pub fn line_index(at: Address) -> usize {
        at.index(Vector::<S, V>::size().comptime())
    }

    pub fn line(&self, at: Address) -> Vector<S, V> {
        self.vector::<V>(at)
    }

    /// The memory in vectors of another size than its lines, which only CUDA allows.
    pub fn vector<W: Size>(&self, at: Address) -> Vector<S, W> {
        tail(self.lines().with_vector_size::<W>(), at, comptime![self.has_pointers])[0]
    }

    pub fn set_line(&mut self, at: Address, line: Vector<S, V>) {
        self.lines_from(at)[0] = line;
    }

    /// These three give the shared memory itself, for an instruction that takes an address.
    pub fn lines(&self) -> &[Vector<S, V>] {
        self.shared.inner_ref()
    }

    pub fn lines_from(&mut self, at: Address) -> &mut [Vector<S, V>] {
        // SAFETY: `self` is borrowed mutably.
        unsafe { tail(self.lines(), at, comptime![self.has_pointers]).as_mut_unchecked() }
    }

    pub fn elements_from(&self, at: Address) -> &[Vector<S, Const<1>>] {
        tail(self.lines().with_vector_size::<Const<1>>(), at, comptime![self.has_pointers])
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
