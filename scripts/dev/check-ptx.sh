#!/usr/bin/env bash
# Compiles the H100's plans with NVRTC and checks their PTX. It needs no GPU.
set -euo pipefail
source "$(dirname "$0")/../env.sh"

nvrtc=$cache/nvrtc
if [[ ! -f $nvrtc/nvidia/cu13/lib/libnvrtc.so.13 ]]; then
    python3 -m pip install -q --target "$nvrtc" nvidia-cuda-{nvrtc,runtime,cccl,crt}'==13.0.*'
fi
sources=$(mktemp -d)
trap 'rm -rf "$sources"' EXIT
BURN_TILE_TEST_CUDA_SOURCES=$sources "$root/scripts/test.sh" --lib every_h100_pick_compiles_to_cuda
python3 "$root/scripts/dev/check_ptx.py" "$nvrtc/nvidia/cu13" "$sources"
