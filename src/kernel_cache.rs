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
        #[cfg(feature = "cuda-cpp")]
        forget_another_toolkits_kernels();
    }
}

/// Each rebuild of a program leaves its kernels behind, and CubeCL never removes any.
fn trim_kernels() {
    const COMPILERS: [&str; 4] = ["cuda", "hip", "metal", "vulkan"];
    if fs::metadata(cubecl::environment::path()).is_ok_and(|file| file.len() > MOST_KERNEL_BYTES) {
        let kernels = kernels_of(&COMPILERS);
        if kernels.iter().map(|it| it.1).sum::<u64>() > MOST_KERNEL_BYTES {
            log::info!("emptying the cache of compiled kernels, which has passed {} MiB", MOST_KERNEL_BYTES >> 20);
            kernels.into_iter().for_each(|it| open(it.0).purge());
        }
    }
}

/// CubeCL keeps NVRTC's PTX before the driver has taken it, and with no version in its key. So the error from a toolkit
/// that is too new for the driver would outlast that toolkit.
#[cfg(feature = "cuda-cpp")]
fn forget_another_toolkits_kernels() {
    use cudarc::nvrtc::sys::{is_culib_present, nvrtcVersion};
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the first call only loads the library, and the second writes two numbers.
    if !unsafe { is_culib_present() && nvrtcVersion(&mut major, &mut minor).result().is_ok() } {
        return;
    }
    let (mut toolkits, key, version) =
        (open("burn-tile/toolkit".into()), "nvrtc".to_string(), format!("{major}.{minor}"));
    if toolkits.remove(&key).as_ref() != Some(&version) {
        log::info!("emptying the cache of CUDA kernels, since NVRTC is now {version}");
        kernels_of(&["cuda"]).into_iter().for_each(|it| open(it.0).purge());
        toolkits.purge_key(&key);
        drop(toolkits.insert(key, version));
    }
}

/// The namespaces that hold the kernels of these compilers, each with its bytes.
fn kernels_of(compilers: &[&str]) -> Vec<(String, u64)> {
    let all = cubecl::environment::namespaces().into_iter().map(|it| (it.namespace, it.bytes));
    all.filter(|it| it.0.split(['/', '-']).next().is_some_and(|name| compilers.contains(&name))).collect()
}

fn open(namespace: String) -> Store<String, String> {
    Store::new(StoreOptions::new().storage(Namespace::from(namespace)).cache(CacheOption::Lazy))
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
