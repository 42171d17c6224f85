#!/usr/bin/env bash
# Builds the tests and benchmarks for CUDA and Vulkan, and packs them for a machine with no Rust.
set -euo pipefail
source "$(dirname "$0")/../env.sh"

archive=${1:-$cache/burn-tile-gpu.tar.xz}
limit=$((60 << 20))
folder=$(mktemp -d)/burn-tile-gpu
trap 'rm -rf "$(dirname "$folder")"' EXIT
mkdir -p "$folder/lib"

# DOCS_RS stops CubeCL from downloading LLVM, which its C++ compiler never calls. GNU ld can leave
# those symbols out, whereas Rust's default linker leaves them for the loader to fail on.
build() {
    local name=$1 executable
    shift
    executable=$(DOCS_RS=1 CUDARC_CUDA_VERSION=${CUDARC_CUDA_VERSION:-13000} CARGO_TARGET_DIR=$CARGO_TARGET_DIR-cuda \
        cargo rustc --locked --manifest-path "$root/Cargo.toml" --features cuda-cpp "$@" \
        --message-format json-render-diagnostics \
        -- -C link-arg=-fuse-ld=bfd -C link-arg=-Wl,--unresolved-symbols=ignore-all |
        grep -oP '"executable":"\K[^"]+')
    strip -o "$folder/$name" "$executable"
}
build compare --bench compare --profile dev
build suite --test suite
build unit --lib --profile test

cp "$root/scripts/dev/cublas.py" "$folder/"
cp "$root/scripts/dev/run-bundle.sh" "$folder/run.sh"
# Compute images often have a GPU's Vulkan driver and no loader.
loader=$cache/loader/libvulkan.so.1
[[ -e $loader ]] || loader=$(/sbin/ldconfig -p | awk '/libvulkan.so.1 /{print $NF; exit}')
cp -L "$loader" "$folder/lib/"

tar -C "$(dirname "$folder")" -c burn-tile-gpu | xz -T0 -3 >"$archive"
size=$(stat -c %s "$archive")
echo "$archive: $((size >> 20)) MiB"
((size < limit)) || { echo "error: the bundle is past $((limit >> 20)) MiB" >&2; exit 1; }
