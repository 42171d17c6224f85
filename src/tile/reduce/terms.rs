//! Lines of terms, and where they lie.

use cubecl::prelude::*;

use crate::tile::layout::Format;

define_scalar!(pub Held);
define_size!(pub Lanes);

/// A line of terms: neighbours along `k`, or one term of each of several neighbouring rows.
pub type Terms = Vector<f32, Lanes>;
pub type TermFormat = Format<Held, Lanes>;

/// Where a line of terms starts.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Spot {
    pub row: usize,
    pub k: usize,
    /// Its index among the lines of the row reduction's own layout.
    pub line: usize,
    #[cube(comptime)]
    pub along_k: bool,
}

impl DerefExpand for SpotExpand {
    type Target = Self;

    fn __expand_deref_method(&self, _: &Scope) -> Self {
        *self
    }
}

#[cube]
impl Spot {
    /// Each lane's coordinate on `k`.
    pub fn ks(&self) -> Vector<u32, Lanes> {
        if comptime![self.along_k] { count_from::<Lanes>(self.k) } else { Vector::new(self.k as u32) }
    }
}

/// `first`, `first + 1` and so on.
#[cube]
pub fn count_from<N: Size>(first: usize) -> Vector<u32, N> {
    let mut numbers = Vector::<u32, N>::empty();
    #[unroll]
    for lane in 0..numbers.vector_size() {
        numbers.insert(lane, (first + lane) as u32);
    }
    numbers
}
