#!/usr/bin/env bash
# Type-checks the library with each backend's feature alone, and with `remote`. Arguments replace the list.
# Then it builds the docs, where a warning is an error.
set -euo pipefail
source "$(dirname "$0")/../env.sh"

features=("$@")
((${#features[@]})) || features=(wgpu "wgpu,remote" vulkan metal cuda cuda-cpp rocm)
status=0
for feature in "${features[@]}"; do
    # DOCS_RS stops CubeCL from downloading LLVM, which a type check does not link.
    if DOCS_RS=1 CUDARC_CUDA_VERSION=${CUDARC_CUDA_VERSION:-13000} cargo check --locked --quiet \
        --manifest-path "$root/Cargo.toml" --target-dir "$CARGO_TARGET_DIR-check" \
        --no-default-features --features "$feature"; then
        echo "$feature: passed"
    else
        echo "$feature: FAILED"
        status=1
    fi
done
RUSTDOCFLAGS=-Dwarnings cargo doc --locked --quiet --no-deps --manifest-path "$root/Cargo.toml" \
    --target-dir "$CARGO_TARGET_DIR-check" --no-default-features --features wgpu,remote
echo "rustdoc: passed"
exit $status
