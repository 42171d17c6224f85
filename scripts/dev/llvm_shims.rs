//! The parts of CubeCL's LLVM compiler that it writes in C++, in terms of LLVM's C interface. With these it links to a
//! shared LLVM, which comes without the headers that they need.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;

type Handle = *mut c_void;

const LINK_ONCE_ODR: c_int = 3;

unsafe extern "C" {
    fn LLVMParseCommandLineOptions(count: c_int, arguments: *const *const c_char, overview: *const c_char);
    fn LLVMCreateMemoryBufferWithMemoryRangeCopy(bytes: *const c_char, len: usize, name: *const c_char) -> Handle;
    fn LLVMGetModuleContext(module: Handle) -> Handle;
    fn LLVMParseBitcodeInContext2(context: Handle, buffer: Handle, module: *mut Handle) -> c_int;
    fn LLVMGetFirstFunction(module: Handle) -> Handle;
    fn LLVMGetNextFunction(function: Handle) -> Handle;
    fn LLVMIsDeclaration(function: Handle) -> c_int;
    fn LLVMSetLinkage(function: Handle, linkage: c_int);
    fn LLVMLinkModules2(target: Handle, source: Handle) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cubecl_set_llvm_option(name: *const c_char, value: *const c_char) -> bool {
    // SAFETY: CubeCL passes two C strings, and the arguments outlive the call.
    unsafe {
        let [name, value] = [name, value].map(|it| CStr::from_ptr(it).to_string_lossy());
        let option = CString::new(format!("-{name}={value}")).unwrap();
        LLVMParseCommandLineOptions(2, [c"".as_ptr(), option.as_ptr()].as_ptr(), c"".as_ptr());
    }
    true
}

/// Links libdevice. The linker takes a `linkonce` function only if it is called.
#[unsafe(no_mangle)]
unsafe extern "C" fn cubecl_link_device_bitcode(kernel: Handle, bitcode: *const c_char, len: usize) -> *mut c_char {
    // SAFETY: CubeCL passes a live module and `len` bytes, and the library is used only once it has parsed.
    unsafe {
        let (buffer, mut library) = (LLVMCreateMemoryBufferWithMemoryRangeCopy(bitcode, len, c"".as_ptr()), null_mut());
        assert_eq!(LLVMParseBitcodeInContext2(LLVMGetModuleContext(kernel), buffer, &mut library), 0);
        let mut function = LLVMGetFirstFunction(library);
        while !function.is_null() {
            if LLVMIsDeclaration(function) == 0 {
                LLVMSetLinkage(function, LINK_ONCE_ODR);
            }
            function = LLVMGetNextFunction(function);
        }
        assert_eq!(LLVMLinkModules2(kernel, library), 0);
    }
    null_mut()
}
