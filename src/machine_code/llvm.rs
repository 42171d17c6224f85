//! CubeCL's default compiler for CUDA, linked to a shared LLVM. The script builds it without its C++ parts, which need
//! LLVM's headers, so those are here in terms of the C interface.

use std::ffi::{CStr, CString, c_char};

use cubecl::Compiler;
use cubecl::ir::nvidia::SmArch;
use cubecl::prelude::{DeviceProperties, KernelDefinition};
use cubecl_llvm::nvptx::ptx_version::PtxVersion;
use cubecl_llvm::shared::lowered_features::{GpuTarget, restrict_features};
use cubecl_llvm::{LlvmTarget, PlironArtifact, PlironCompiler, PlironOptions};
use llvm_sys::core::{
    LLVMCreateMemoryBufferWithMemoryRangeCopy, LLVMGetFirstFunction, LLVMGetModuleContext, LLVMGetNextFunction,
    LLVMIsDeclaration, LLVMSetLinkage,
};
use llvm_sys::prelude::LLVMModuleRef;
use llvm_sys::{LLVMLinkage, bit_reader, linker, support};

pub fn restrict(properties: &mut DeviceProperties) {
    restrict_features(properties, GpuTarget::Nvptx);
}

pub fn compile(kernel: KernelDefinition) -> (String, usize) {
    let (sm_arch, ptx_version) = (Some(SmArch::new(90, true)), PtxVersion::for_driver(13_000));
    let options = PlironOptions { sm_arch, ptx_version, grid_constants: true, ..Default::default() };
    let PlironArtifact::NvptxCode(module) =
        PlironCompiler { target: LlvmTarget::Nvptx }.compile(kernel, &options).unwrap()
    else {
        panic!("the target is NVPTX")
    };
    (module.ptx.iter().take_while(|it| **it != 0).map(|it| char::from(*it as u8)).collect(), module.shared_memory_size)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cubecl_set_llvm_option(name: *const c_char, value: *const c_char) -> bool {
    // SAFETY: CubeCL passes two C strings, and the arguments outlive the call.
    unsafe {
        let [name, value] = [name, value].map(|it| CStr::from_ptr(it).to_string_lossy());
        let option = CString::new(format!("-{name}={value}")).unwrap();
        support::LLVMParseCommandLineOptions(2, [c"".as_ptr(), option.as_ptr()].as_ptr(), c"".as_ptr());
    }
    true
}

/// Links libdevice. The linker takes a `linkonce` function only if it is called.
#[unsafe(no_mangle)]
unsafe extern "C" fn cubecl_link_device_bitcode(
    kernel: LLVMModuleRef,
    bitcode: *const c_char,
    len: usize,
) -> *mut c_char {
    // SAFETY: CubeCL passes a live module and `len` bytes, and the library is used only once it has parsed.
    unsafe {
        let (buffer, mut library) =
            (LLVMCreateMemoryBufferWithMemoryRangeCopy(bitcode, len, c"".as_ptr()), std::ptr::null_mut());
        assert_eq!(bit_reader::LLVMParseBitcodeInContext2(LLVMGetModuleContext(kernel), buffer, &mut library), 0);
        let mut function = LLVMGetFirstFunction(library);
        while !function.is_null() {
            if LLVMIsDeclaration(function) == 0 {
                LLVMSetLinkage(function, LLVMLinkage::LLVMLinkOnceODRLinkage);
            }
            function = LLVMGetNextFunction(function);
        }
        assert_eq!(linker::LLVMLinkModules2(kernel, library), 0);
    }
    std::ptr::null_mut()
}

/// The linker asks for these, and compiling for NVPTX calls none of them.
macro_rules! never_called {
    ($($name:ident),+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            unreachable!(stringify!($name))
        }
    )+};
}

never_called!(
    cubecl_free_message,
    LLVM_InitializeNativeTarget,
    LLVM_InitializeNativeAsmParser,
    LLVM_InitializeNativeAsmPrinter,
    LLVM_InitializeNativeDisassembler
);
