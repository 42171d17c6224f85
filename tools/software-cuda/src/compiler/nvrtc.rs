//! NVIDIA's NVRTC, which is loaded when the first kernel misses the cache.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::{mem, process};

use super::Compilation;

/// Programs try the name without a version first, and that one is this library's.
const LIBRARY: &CStr = c"libnvrtc.so.13";
const RTLD_NOW: c_int = 2;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

type Program = *mut c_void;
type Texts = *const *const c_char;

/// The two functions that give one of a program's texts.
struct Getter {
    size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    text: unsafe extern "C" fn(Program, *mut u8) -> c_int,
}

struct Nvrtc {
    version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    ptx: Getter,
    log: Getter,
}

/// `F` must be the function's type.
unsafe fn function<F>(name: &CStr) -> F {
    // SAFETY: both names end with a terminator, and the caller vouches for the type.
    unsafe {
        let library = dlopen(LIBRARY.as_ptr(), RTLD_NOW);
        let address = if library.is_null() { library } else { dlsym(library, name.as_ptr()) };
        if address.is_null() {
            eprintln!("error: software CUDA finds no {LIBRARY:?} with {name:?} on LD_LIBRARY_PATH");
            process::abort();
        }
        mem::transmute_copy(&address)
    }
}

// SAFETY: the types are those of `nvrtc.h`.
static NVRTC: LazyLock<Nvrtc> = LazyLock::new(|| unsafe {
    Nvrtc {
        version: function(c"nvrtcVersion"),
        create: function(c"nvrtcCreateProgram"),
        compile: function(c"nvrtcCompileProgram"),
        destroy: function(c"nvrtcDestroyProgram"),
        ptx: Getter { size: function(c"nvrtcGetPTXSize"), text: function(c"nvrtcGetPTX") },
        log: Getter { size: function(c"nvrtcGetProgramLogSize"), text: function(c"nvrtcGetProgramLog") },
    }
});

impl Getter {
    /// A text that the program lacks is empty.
    unsafe fn get(&self, program: Program) -> CString {
        let mut size = 0;
        // SAFETY: the caller vouches for the program, and the buffer has the size that NVRTC asks for.
        let bytes = unsafe {
            (self.size)(program, &mut size);
            let mut bytes = vec![0; size + 1];
            (self.text)(program, bytes.as_mut_ptr());
            bytes
        };
        CStr::from_bytes_until_nul(&bytes).unwrap_or_default().into()
    }
}

/// Gives an `nvrtcResult`.
pub fn version(major: &mut c_int, minor: &mut c_int) -> c_int {
    // SAFETY: it writes those two numbers and nothing else.
    unsafe { (NVRTC.version)(major, minor) }
}

pub fn compile(source: &CStr, options: &[&CStr]) -> Compilation {
    let (mut program, options) = (null_mut(), options.iter().map(|option| option.as_ptr()).collect::<Vec<_>>());
    // SAFETY: every text ends with a terminator, and the program is used only between its creation and its end.
    unsafe {
        let status = (NVRTC.create)(&mut program, source.as_ptr(), null(), 0, null(), null());
        if status != 0 {
            return Compilation { status, ..Compilation::default() };
        }
        let status = (NVRTC.compile)(program, options.len() as c_int, options.as_ptr());
        let compilation = Compilation { status, ptx: NVRTC.ptx.get(program), log: NVRTC.log.get(program) };
        (NVRTC.destroy)(&mut program);
        compilation
    }
}
