use cubecl::prelude::*;

use crate::tile::layout::AxisMap;

define_scalar!(pub Stored);
define_size!(pub Width);

/// Finished sums of neighbouring cells.
pub type Line = Vector<f32, Width>;

/// Where a kernel's results go. It is write-only, so that a tensor, an accumulator and a fused
/// epilogue all fit.
#[cube]
pub trait Sink: LaunchArg + CubeType + Sized + Send + Sync {
    /// `index` counts lines.
    fn write(sink: &mut Self, index: usize, line: Line);
}

/// A sink's launch argument, with what a kernel must know of it.
pub struct SinkArg<K: Sink> {
    pub sink: K::RuntimeArg,
    /// The type that [`Store`] rounds to.
    pub stored: ElemType,
    /// Elements in a line; it divides both the rows and their pitch.
    pub width: usize,
    /// Elements from one row to the next.
    pub pitch: usize,
    /// The narrowest index type that reaches all of the sink's buffers.
    pub address: AddressType,
}

/// Rounds each line into a tensor. With `add`, the tensor's value joins the sum first, which is
/// sound because each cell is written once.
#[derive(CubeType, CubeLaunch)]
pub struct Store {
    lines: Box<[Vector<Stored, Width>]>,
    #[cube(comptime)]
    add: bool,
}

#[cube]
impl Sink for Store {
    fn write(sink: &mut Self, index: usize, line: Line) {
        let total = if comptime![sink.add] { line + Line::cast_from(sink.lines[index]) } else { line };
        sink.lines[index] = Vector::cast_from(total);
    }
}

/// Adds each line to a buffer with one atomic. Lines are as wide as the device's atomics.
#[derive(CubeType, CubeLaunch)]
pub struct AtomicAdd {
    lines: Box<[Atomic<Line>]>,
}

#[cube]
impl Sink for AtomicAdd {
    fn write(sink: &mut Self, index: usize, line: Line) {
        sink.lines[index].fetch_add(line);
    }
}

/// Sends each line to where an axis over the result's row-major cells puts it, in another sink.
#[derive(CubeType, CubeLaunch)]
pub struct Scatter<K: Sink> {
    sink: K,
    cells: AxisMap,
    start: usize,
}

#[cube]
impl<K: Sink> Sink for Scatter<K> {
    fn write(scatter: &mut Self, index: usize, line: Line) {
        let width = Width::value().comptime();
        K::write(&mut scatter.sink, (scatter.start + scatter.cells.offset(index * width)) / width, line);
    }
}

/// Binds [`Stored`] and [`Width`] for the arguments after it and for the kernel's body.
#[derive(CubeType)]
pub struct LineFormat {
    #[cube(comptime)]
    pub width: usize,
}

impl LineFormat {
    fn bind(scope: &Scope, (stored, width): (ElemType, usize)) {
        scope.register_type::<Stored>(stored);
        scope.register_size::<Width>(width);
    }
}

impl LaunchArg for LineFormat {
    type RuntimeArg = (ElemType, usize);
    type CompilationArg = (ElemType, usize);

    fn register(format: Self::RuntimeArg, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        launcher.with_scope(|scope| Self::bind(scope, format));
        format
    }

    fn expand(format: &Self::CompilationArg, builder: &mut KernelBuilder) -> LineFormatExpand {
        Self::bind(&builder.scope, *format);
        LineFormatExpand { width: format.1 }
    }
}
