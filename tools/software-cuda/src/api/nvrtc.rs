//! The calls to NVRTC that CubeCL and burn-tile make, which pass through a cache on their way to the real library.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;

use crate::compiler::{Compilation, compile, version};

const SUCCESS: c_int = 0;
const INVALID_INPUT: c_int = 3;

struct Program {
    source: CString,
    compilation: Compilation,
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcVersion(major: &mut c_int, minor: &mut c_int) -> c_int {
    version(major, minor)
}

/// CubeCL gives its programs neither a name nor headers.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCreateProgram(
    program: &mut MaybeUninit<Box<Program>>,
    source: *const c_char,
    _name: *const c_char,
    headers: c_int,
    _contents: *const *const c_char,
    _header_names: *const *const c_char,
) -> c_int {
    if headers != 0 || source.is_null() {
        return INVALID_INPUT;
    }
    // SAFETY: the source ends with a terminator.
    let source = unsafe { CStr::from_ptr(source) }.into();
    program.write(Box::new(Program { source, compilation: Compilation::default() }));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcDestroyProgram(program: &mut Option<Box<Program>>) -> c_int {
    *program = None;
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCompileProgram(program: &mut Program, count: c_int, options: *const *const c_char) -> c_int {
    // SAFETY: the caller passes `count` options, each with a terminator.
    let options: Vec<_> = (0..count).map(|nth| unsafe { CStr::from_ptr(*options.add(nth as usize)) }).collect();
    program.compilation = compile(&program.source, &options);
    program.compilation.status
}

fn give_size(text: &CStr, size: &mut MaybeUninit<usize>) -> c_int {
    size.write(text.count_bytes() + 1);
    SUCCESS
}

unsafe fn give_text(text: &CStr, buffer: *mut c_char) -> c_int {
    // SAFETY: the caller of the entry point has asked for the size, and made room.
    unsafe { buffer.copy_from_nonoverlapping(text.as_ptr(), text.count_bytes() + 1) };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcGetPTXSize(program: &Program, size: &mut MaybeUninit<usize>) -> c_int {
    give_size(&program.compilation.ptx, size)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetPTX(program: &Program, buffer: *mut c_char) -> c_int {
    // SAFETY: the caller vouches for the buffer.
    unsafe { give_text(&program.compilation.ptx, buffer) }
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcGetProgramLogSize(program: &Program, size: &mut MaybeUninit<usize>) -> c_int {
    give_size(&program.compilation.log, size)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetProgramLog(program: &Program, buffer: *mut c_char) -> c_int {
    // SAFETY: the caller vouches for the buffer.
    unsafe { give_text(&program.compilation.log, buffer) }
}
