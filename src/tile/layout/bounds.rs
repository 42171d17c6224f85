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
