use cubecl::prelude::*;
use cubecl::server::Handle;
use derive_new::new;

use super::{Element, Projection};

/// A tensor map's strides and base are multiples of this many bytes.
const TMA_ALIGNMENT: usize = 16;

/// A buffer that a kernel reads, and where its axes lie in it.
#[derive(Clone, Debug, new)]
pub struct Operand {
    pub buffer: Handle,
    pub element: Element,
    pub projection: Projection,
    /// The type that its loader casts it to, if that is another.
    #[new(default)]
    pub cast: Option<Element>,
    #[new(default)]
    pub indirection: Option<Indirection>,
}

/// An axis of one carrier, on which only the device knows where a tile starts. So no line runs along it.
#[derive(Clone, Debug)]
pub struct Indirection {
    /// Otherwise it is the free axis.
    pub along_k: bool,
    /// For each coordinate, the one that is read in its place, which lies within the buffer.
    pub gather: Option<Handle>,
}

/// A whole buffer, as a kernel's argument.
pub fn whole(buffer: &Handle, element: ElemType) -> BufferArg {
    // SAFETY: the length is the buffer's own.
    unsafe { BufferArg::from_raw_parts(buffer.clone(), buffer.size_in_used() as usize / element.size()) }
}

/// The same for 32-bit words.
pub fn words(buffer: &Handle) -> BufferArg {
    whole(buffer, Element::F32.stored())
}

impl Operand {
    /// The type that it is multiplied in.
    pub fn staged(&self) -> Element {
        self.cast.unwrap_or(self.element)
    }

    pub fn staged_as(self, element: Element) -> Self {
        Self { cast: (element != self.element).then_some(element), ..self }
    }

    pub fn len(&self) -> usize {
        self.buffer.size_in_used() as usize / self.element.bytes()
    }

    /// The range of its indices. A window's passes the buffer, by its padding.
    pub fn index_range(&self) -> usize {
        self.len().max(self.projection.span()).max(self.projection.start.unsigned_abs())
    }

    /// Slices of a buffer may start at any element.
    pub fn aligned_bytes(&self) -> usize {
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
            && self.cast.is_none()
            && self.indirection.is_none()
            && self.projection.start == 0
            && self.projection.borders.is_empty()
            && pitch >= inner.extent()
            && slab >= rows
            && aligned(pitch)
            && aligned(slab)
            && self.aligned_bytes() == TMA_ALIGNMENT;
        describable.then(|| ([batches, outer.extent(), inner.extent()], [slab, pitch, 1]))
    }
}
