//! CubeCL's cache of compiled kernels, for a program that asks for it. A browser keeps its own.

use std::fs;
use std::sync::Arc;

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl_environment::persistence::{CacheOption, Namespace, Store, StoreOptions};
use cubecl_environment::sync::Mutex;
use serde::{Deserialize, Serialize};

use crate::tune::recover_store;

const MOST_KERNEL_BYTES: u64 = 128 << 20;

/// Keeps compiled kernels between runs, so that a second start of the same build compiles little. Call it before the
/// first device is made.
///
/// The cache serves every CubeCL kernel in the process. It runs one variant of a kernel in place of another if the two
/// differ only in which variant of an enum argument they take, such as a `ComptimeOption`. Burn's kernels and this
/// crate's are safe from that. Call it only if you know that any others in your program are too.
///
/// It does nothing if `cubecl.toml` or `burn.toml` has `cache` under `[compilation]`, or if CubeCL is already configured.
/// Afterwards CubeCL is configured, so `CubeClRuntimeConfig::set` would panic.
pub fn cache_kernels() {
    // CubeCL tells builds apart by their id, so without one it would give this program the kernels of another.
    let is_ours = buildid::build_id().is_some() && Written::get().compilation.cache.is_none() && {
        let mut settings = CubeClRuntimeConfig::from_current_dir().override_from_env();
        settings.compilation.cache = true;
        CubeClRuntimeConfig::try_set(settings)
    };
    if is_ours {
        recover_store();
        trim_kernels();
    }
}

/// Each rebuild of a program leaves its kernels behind, and CubeCL never removes any.
fn trim_kernels() {
    const COMPILERS: [&str; 4] = ["cuda", "hip", "metal", "vulkan"];
    if fs::metadata(cubecl::environment::path()).is_ok_and(|file| file.len() > MOST_KERNEL_BYTES) {
        let mut kernels = cubecl::environment::namespaces();
        kernels.retain(|it| it.namespace.split(['/', '-']).next().is_some_and(|name| COMPILERS.contains(&name)));
        if kernels.iter().map(|it| it.bytes).sum::<u64>() > MOST_KERNEL_BYTES {
            log::info!("emptying the cache of compiled kernels, which has passed {} MiB", MOST_KERNEL_BYTES >> 20);
            let open = |name: String| {
                Store::<String, String>::new(
                    StoreOptions::new().storage(Namespace::from(name)).cache(CacheOption::Lazy),
                )
            };
            kernels.into_iter().for_each(|it| open(it.namespace).purge());
        }
    }
}

/// CubeCL's file as it is written, where its own type cannot tell `false` from silence.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Written {
    #[serde(default)]
    compilation: Compilation,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Compilation {
    cache: Option<bool>,
}

impl RuntimeConfig for Written {
    fn storage() -> &'static Mutex<Option<Arc<Self>>> {
        static STORAGE: Mutex<Option<Arc<Written>>> = Mutex::new(None);
        &STORAGE
    }

    fn file_names() -> &'static [&'static str] {
        CubeClRuntimeConfig::file_names()
    }

    fn section_file_names() -> &'static [(&'static str, &'static str)] {
        CubeClRuntimeConfig::section_file_names()
    }
}
