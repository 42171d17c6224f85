use burn_cubecl::fusion::{CubeFusionHandle, FallbackOperation};

/// The tensors and scalars that a segment's operations name.
pub type Context = burn_fusion::stream::Context<CubeFusionHandle>;

/// Gives the operation at a position of the segment, to run by itself on Burn's kernel.
pub type Fallback<'a> = &'a dyn Fn(usize) -> Box<dyn FallbackOperation>;

#[derive(PartialEq)]
pub enum Runs {
    /// Or else says in the report why not.
    OnTiles,
    OnBurn,
}

/// When an operation runs that lies among a segment's own.
#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    Before,
    Own,
    After,
}

/// Operations that run together. Burn caches it, and runs it again at other sizes.
pub trait Segment: Send {
    /// How many operations it runs.
    fn len(&self) -> usize;

    /// The last of the queue's extents that its traces refer to.
    fn max_relative_shape_id(&self) -> Option<usize> {
        None
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>);
}
