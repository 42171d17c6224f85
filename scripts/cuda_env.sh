# shellcheck shell=bash disable=SC2154
# Sourced by env.sh for a build with CUDA. It links without the LLVM that CubeCL would download.

# DOCS_RS stops that download. The C++ compiler never calls LLVM, so its symbols can be left out. GNU ld does that,
# whereas Rust's default linker leaves them for the loader to fail on.
export DOCS_RS=1 CUDARC_CUDA_VERSION=${CUDARC_CUDA_VERSION:-13000}
export BURN_TILE_LINK="-Clink-arg=-fuse-ld=bfd -Clink-arg=-Wl,--unresolved-symbols=ignore-all"

if [[ $BURN_TILE_CUDA_COMPILER == llvm ]]; then
    llvm=${BURN_TILE_LIBLLVM:-$cache/lavapipe/lib/libLLVM.so.23.1}
    [[ -f $llvm ]] || { echo "error: $llvm is missing. Set BURN_TILE_LIBLLVM to the shared library of LLVM 23." >&2 && exit 1; }
    rustc --edition 2024 --crate-type cdylib -Clink-arg="$llvm" -o "$cache/libllvm_shims.so" "$root/scripts/dev/llvm_shims.rs"
    BURN_TILE_LINK="-Clink-arg=$cache/libllvm_shims.so -Clink-arg=$llvm -Clink-arg=-Wl,-rpath,$(dirname "$llvm") $BURN_TILE_LINK"
fi
export RUSTC_WRAPPER=$root/scripts/dev/rustc-wrapper.sh RUSTDOCFLAGS="${RUSTDOCFLAGS:-} $BURN_TILE_LINK"

# Only running needs the toolkit. If Cargo saw the variable, each change to it would rebuild `cudarc` and all of Burn.
if [[ -n ${CUDA_PATH:-} ]]; then
    host=$(rustc --print host-tuple | tr a-z- A-Z_)
    export BURN_TILE_CUDA_PATH=$CUDA_PATH "CARGO_TARGET_${host}_RUNNER=$root/scripts/dev/cuda-runner.sh"
    unset CUDA_PATH
fi
