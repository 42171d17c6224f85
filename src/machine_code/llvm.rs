//! CubeCL's default compiler for CUDA, linked to a shared LLVM. The script builds it without its C++ parts, which need
//! LLVM's headers, so the shims stand for those.

#[path = "../../scripts/dev/llvm_shims.rs"]
mod shims;

use cubecl::Compiler;
use cubecl::ir::nvidia::SmArch;
use cubecl::prelude::{DeviceProperties, KernelDefinition};
use cubecl_llvm::nvptx::ptx_version::PtxVersion;
use cubecl_llvm::shared::lowered_features::{GpuTarget, restrict_features};
use cubecl_llvm::{LlvmTarget, PlironArtifact, PlironCompiler, PlironOptions};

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
