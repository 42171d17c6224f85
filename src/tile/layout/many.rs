use std::ops::{Deref, DerefMut};

use cubecl::prelude::*;

/// A [`Sequence`] of kernel arguments that are large or rare. CubeCL's own has room for five in place, which a launch copies
/// at every move.
pub struct Many<T: CubeType>(Sequence<T>);

impl<T: CubeType> CubeType for Many<T> {
    type ExpandType = <Sequence<T> as CubeType>::ExpandType;
}

impl<T: CubeType> Deref for Many<T> {
    type Target = Sequence<T>;

    fn deref(&self) -> &Sequence<T> {
        &self.0
    }
}

impl<T: CubeType> DerefMut for Many<T> {
    fn deref_mut(&mut self) -> &mut Sequence<T> {
        &mut self.0
    }
}

impl<T: LaunchArg> LaunchArg for Many<T> {
    type RuntimeArg = Vec<T::RuntimeArg>;
    type CompilationArg = Vec<T::CompilationArg>;

    fn register(each: Self::RuntimeArg, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        each.into_iter().map(|it| T::register(it, launcher)).collect()
    }

    fn expand(each: &Self::CompilationArg, builder: &mut KernelBuilder) -> Self::ExpandType {
        <Sequence<T> as LaunchArg>::expand(&each.iter().cloned().collect(), builder)
    }
}
