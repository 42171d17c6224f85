#!/usr/bin/env bash
# Builds the tests and benchmarks for CUDA and Vulkan, and packs them for a machine with no Rust.
set -euo pipefail
export BURN_TILE_CUDA_COMPILER=cpp
source "$(dirname "$0")/../env.sh"

archive=${1:-$cache/burn-tile-gpu.tar.xz}
limit=$((60 << 20))
folder=$(mktemp -d)/burn-tile-gpu
trap 'rm -rf "$(dirname "$folder")"' EXIT
mkdir -p "$folder/lib"

cargo build "${package[@]}" --tests --bench compare --message-format json-render-diagnostics |
    grep -oP '"executable":"\K[^"]+' | while read -r executable; do
    name=$(basename "${executable%-*}")
    strip -o "$folder/${name/burn_tile/unit}" "$executable"
done

cp "$root/scripts/dev/cublas.py" "$root/scripts/dev/cuda-tests.txt" "$folder/"
cp "$root/scripts/dev/run-bundle.sh" "$folder/run.sh"
# Compute images often have a GPU's Vulkan driver and no loader.
loader=$cache/loader/libvulkan.so.1
[[ -e $loader ]] || loader=$(/sbin/ldconfig -p | awk '/libvulkan.so.1 /{print $NF; exit}')
cp -L "$loader" "$folder/lib/"

tar -C "$(dirname "$folder")" -c burn-tile-gpu | xz -T0 -3 >"$archive"
size=$(stat -c %s "$archive")
echo "$archive: $((size >> 20)) MiB"
((size < limit)) || { echo "error: the bundle is past $((limit >> 20)) MiB" >&2; exit 1; }
