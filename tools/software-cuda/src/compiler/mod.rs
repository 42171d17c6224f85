//! Compiles CUDA C++ with the real NVRTC. That takes longer than running most kernels, so the PTX is kept on disk.

mod nvrtc;

use std::ffi::{CStr, CString, c_int};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io, process, thread};

pub use self::nvrtc::version;
use crate::settings::SETTINGS;

#[derive(Default)]
pub struct Compilation {
    /// An `nvrtcResult`, in which 0 is success.
    pub status: c_int,
    pub ptx: CString,
    pub log: CString,
}

pub fn compile(source: &CStr, options: &[&CStr]) -> Compilation {
    cached(SETTINGS.ptx_cache.as_deref(), source, options, nvrtc::compile)
}

/// The key leaves out the versions of NVRTC and its headers, so each toolkit needs a folder of its own.
fn cached(
    folder: Option<&Path>,
    source: &CStr,
    options: &[&CStr],
    compile: impl FnOnce(&CStr, &[&CStr]) -> Compilation,
) -> Compilation {
    let Some(folder) = folder else { return compile(source, options) };
    let [high, low] = [0, 1].map(|salt| {
        let mut hasher = DefaultHasher::new();
        (salt, source, options).hash(&mut hasher);
        hasher.finish()
    });
    let path = folder.join(format!("{high:016x}{low:016x}.ptx"));
    if let Some(ptx) = fs::read(&path).ok().and_then(|bytes| CString::new(bytes).ok()) {
        return Compilation { ptx, ..Compilation::default() };
    }
    let compilation = compile(source, options);
    if compilation.status == 0
        && let Err(error) = keep(folder, &path, &compilation.ptx)
    {
        eprintln!("software CUDA cannot write {}: {error}", path.display());
    }
    compilation
}

/// Other processes share the folder, and must never see half of a file.
fn keep(folder: &Path, path: &Path, ptx: &CStr) -> io::Result<()> {
    let draft = path.with_extension(format!("{}-{:?}", process::id(), thread::current().id()));
    fs::create_dir_all(folder)?;
    fs::write(&draft, ptx.to_bytes())?;
    fs::rename(draft, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_success_with_the_same_source_and_options_is_reused() {
        let folder = std::env::temp_dir().join(format!("software-cuda-cache-{}", process::id()));
        let ptx = |source, option, status, fresh: &CStr| {
            let compile = |_: &CStr, _: &[&CStr]| Compilation { status, ptx: fresh.into(), log: CString::default() };
            cached(Some(&folder), source, &[option], compile).ptx.into_string().unwrap()
        };
        assert_eq!(ptx(c"a", c"sm_80", 6, c"failed"), "failed");
        assert_eq!(ptx(c"a", c"sm_80", 0, c"first"), "first");
        assert_eq!(ptx(c"a", c"sm_80", 0, c"again"), "first");
        assert_eq!(ptx(c"a", c"sm_90", 0, c"other card"), "other card");
        assert_eq!(ptx(c"b", c"sm_80", 0, c"other source"), "other source");
        fs::remove_dir_all(folder).unwrap();
    }
}
