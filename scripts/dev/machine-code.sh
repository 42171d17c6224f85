#!/usr/bin/env bash
# Shows a GPU's machine code for any launch, with no GPU. `--help` lists the options.
set -euo pipefail
source "$(dirname "$0")/../env.sh" >&2

if [[ ! -x $cache/cuda/nvidia/cu13/bin/cuobjdump ]]; then
    python3 -m pip install -q --upgrade --target "$cache/cuda" \
        nvidia-cuda-{nvrtc,runtime,cccl,crt,nvcc}'==13.0.*' nvidia-cuda-{nvdisasm,cuobjdump}
fi
export BURN_TILE_CACHE=$cache
PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$root/scripts/dev exec python3 -m machine_code "$@"
