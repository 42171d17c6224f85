use std::marker::PhantomData;

use cubecl::prelude::*;

/// A kernel argument that gives `E` its type and `N` its size, for the arguments after it and for the kernel's body.
#[derive(CubeType)]
pub struct Format<E: Numeric, N: Size> {
    #[cube(comptime)]
    pub width: usize,
    #[cube(comptime)]
    _bound: PhantomData<(E, N)>,
}

fn bind<E: Numeric, N: Size>(scope: &Scope, (element, width): (ElemType, usize)) {
    scope.register_type::<E>(element);
    scope.register_size::<N>(width);
}

impl<E: Numeric, N: Size> LaunchArg for Format<E, N> {
    type RuntimeArg = (ElemType, usize);
    type CompilationArg = (ElemType, usize);

    fn register(format: Self::RuntimeArg, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        launcher.with_scope(|scope| bind::<E, N>(scope, format));
        format
    }

    fn expand(format: &Self::CompilationArg, builder: &mut KernelBuilder) -> FormatExpand<E, N> {
        bind::<E, N>(&builder.scope, *format);
        FormatExpand { width: format.1, _bound: PhantomData }
    }
}
