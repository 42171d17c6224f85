//! Kernels run without bounds checks, unless `cubecl.toml` asks for them.

use std::sync::LazyLock;

use cubecl::config::compilation::BoundsCheckMode;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

/// CubeCL 0.11 reads `compilation.check_mode` and applies it to no kernel, so each launch does.
pub fn checks_bounds() -> bool {
    static CHECKS: LazyLock<bool> =
        LazyLock::new(|| !matches!(CubeClRuntimeConfig::get().compilation.check_mode, BoundsCheckMode::Auto));
    *CHECKS
}

/// Calls a kernel's `launch_unchecked`, or its `launch` if [`checks_bounds`].
macro_rules! launch {
    ($kernel:ident $(::<$($generic:ty),+>)? ($($argument:expr),+ $(,)?)) => {
        if $crate::tile::checks_bounds() {
            $kernel::launch $(::<$($generic),+>)? ($($argument),+)
        } else {
            $kernel::launch_unchecked $(::<$($generic),+>)? ($($argument),+)
        }
    };
}
pub(crate) use launch;
