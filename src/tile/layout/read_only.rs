use cubecl::prelude::*;

/// An input within a mutable kernel argument. CubeCL marks every buffer that a failed launch could
/// have written as spoiled, and the next plan needs the inputs.
#[derive(CubeType)]
pub struct ReadOnly<T: LaunchArg> {
    pub inner: T,
}

impl<T: LaunchArg> LaunchArg for ReadOnly<T> {
    type RuntimeArg = T::RuntimeArg;
    type CompilationArg = T::CompilationArg;

    fn register(inner: Self::RuntimeArg, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        launcher.declare_io(BufferIOAttr::ReadOnly);
        let registered = T::register(inner, launcher);
        launcher.declare_io(BufferIOAttr::ReadWrite);
        registered
    }

    fn expand(inner: &Self::CompilationArg, builder: &mut KernelBuilder) -> ReadOnlyExpand<T> {
        ReadOnlyExpand { inner: T::expand(inner, builder) }
    }
}
