#!/usr/bin/env bash
# Builds the tests and benchmarks for CUDA and Vulkan, and packs each program for a machine with no Rust.
set -euo pipefail
export BURN_TILE_CUDA_COMPILER=cpp
source "$(dirname "$0")/../env.sh"

archives=${1:-$cache/bundle}
limit=$((60 << 20))
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
folder=$scratch/burn-tile-gpu
mkdir -p "$folder/lib" "$archives"

cp "$root/scripts/dev/cublas.py" "$folder/"
cp "$root/scripts/dev/run-bundle.sh" "$folder/run.sh"
# Compute images often have a GPU's Vulkan driver and no loader.
loader=$cache/loader/libvulkan.so.1
[[ -e $loader ]] || loader=$(/sbin/ldconfig -p | awk '/libvulkan.so.1 /{print $NF; exit}')
cp -L "$loader" "$folder/lib/"

executables=$(cargo build "${package[@]}" --tests --bench compare --message-format json-render-diagnostics |
    grep -oP '"executable":"\K[^"]+')
while read -r executable; do
    name=$(basename "${executable%-*}")
    name=${name/burn_tile/unit}
    strip -o "$folder/$name" "$executable"
    tar -C "$scratch" -c burn-tile-gpu | xz -T0 --x86 --lzma2=preset=1 >"$archives/$name.tar.xz"
    rm "$folder/$name"
    size=$(stat -c %s "$archives/$name.tar.xz")
    echo "$archives/$name.tar.xz: $((size >> 20)) MiB"
    ((size < limit)) || { echo "error: that is past $((limit >> 20)) MiB" >&2; exit 1; }
done <<<"$executables"
