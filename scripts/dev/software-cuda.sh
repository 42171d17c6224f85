#!/usr/bin/env bash
# Runs a command on the software CUDA driver, and fails if the driver finds a fault. See docs/software-cuda.md.
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: software-cuda.sh [--card NAME] [--cards 1|2] [--compiler cpp|llvm] [--keep-going] [--trace] COMMAND...
       software-cuda.sh --validate [FILTER]
       software-cuda.sh --check

  --card        h100 (the default), a100, rtx4090, rtx5090 or t4
  --cards       how many such cards there are
  --compiler    CubeCL's compiler: cpp (NVRTC, the default) or llvm
  --keep-going  report a hazard in shared memory and let the kernel go on
  --trace       print each launch, with the time that the host took over it
  --validate    hold the driver to Triton's kernels and to planted faults
  --check       run rustfmt, clippy and the unit tests on the driver itself
TEXT
}
refuse() {
    echo "error: $1" >&2
    usage >&2
    exit 2
}

root=$(cd "$(dirname "$0")/../.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/burn-tile
home=$cache/software-cuda
card=h100 cards=1 compiler=${BURN_TILE_CUDA_COMPILER:-cpp} mode=run

while [[ ${1:-} == -* ]]; do
    case $1 in
        --card | --cards | --compiler)
            (($# > 1)) || refuse "$1 needs a value."
            printf -v "${1#--}" %s "$2"
            shift
            ;;
        --keep-going) export SOFTWARE_CUDA_KEEP_GOING=1 ;;
        --trace) export SOFTWARE_CUDA_TRACE=1 ;;
        --validate | --check) mode=${1#--} ;;
        -h | --help) usage && exit ;;
        *) refuse "$1 is no option." ;;
    esac
    shift
done
[[ $card =~ ^(h100|a100|rtx4090|rtx5090|t4)$ ]] || refuse "there is no card \`$card\`."
[[ $cards == [12] ]] || refuse "there can be 1 or 2 cards, and not \`$cards\`."
[[ $compiler == cpp || $compiler == llvm ]] || refuse "there is no compiler \`$compiler\`."
[[ $mode != run || $# -gt 0 ]] || refuse "no command was given."

# The caller's wrappers and flags are meant for Burn's build. The interpreter's speed rests on the host's vector unit.
driver_cargo() {
    (cd "$root/tools/software-cuda" && env -u RUSTC_WRAPPER -u RUSTC_WORKSPACE_WRAPPER -u CARGO_ENCODED_RUSTFLAGS \
        RUSTFLAGS=-Ctarget-cpu=native CARGO_TARGET_DIR="$home/target" cargo "$@")
}

if [[ $mode == check ]]; then
    driver_cargo fmt --check
    driver_cargo clippy -q --locked --all-targets -- -Dwarnings
    driver_cargo test -q --locked
    exit
fi

mkdir -p "$home/lib"
export CUDA_PATH=$cache/cuda/nvidia/cu13
(
    flock 9
    driver_cargo build -q --locked --release
    # The three names lead to one file, which is loaded once, so NCCL sees the driver's streams.
    for name in cuda nccl nvrtc; do
        [[ -e $home/lib/lib$name.so ]] || ln -sf ../target/release/libsoftware_cuda.so "$home/lib/lib$name.so"
    done
    if [[ $mode == validate ]]; then
        [[ -d $home/python/triton ]] || python3 -m pip install -q --upgrade --target "$home/python" \
            'triton==3.9.*' numpy
    elif [[ ! -x $CUDA_PATH/bin/cuobjdump || ! -d $CUDA_PATH/nvvm/libdevice ]]; then
        # machine-code.sh shares this install. The package of nvcc brings libdevice, which the LLVM compiler links.
        python3 -m pip install -q --upgrade --target "$cache/cuda" \
            nvidia-cuda-{nvrtc,runtime,cccl,crt,nvcc}'==13.0.*' nvidia-cuda-{nvdisasm,cuobjdump}
    fi
) 9>"$home/lock" >&2
export LD_LIBRARY_PATH=$home/lib:$CUDA_PATH/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

if [[ $mode == validate ]]; then
    export TRITON_CACHE_DIR=$home/triton PYTHONPATH=$root/scripts/dev:$home/python PYTHONPYCACHEPREFIX=$home/bytecode
    TRITON_DEFAULT_FP_FUSION=1 exec python3 -m software_cuda "$@"
fi

# The names of pip's records hold the versions of NVRTC and its headers.
toolkit=$(cd "$cache/cuda" && echo ./*.dist-info | cksum | cut -d ' ' -f 1)
findings=$(mktemp)
trap 'rm -f "$findings"' EXIT
export SOFTWARE_CUDA_CARD=$card SOFTWARE_CUDA_CARDS=$cards SOFTWARE_CUDA_FINDINGS=$findings
export SOFTWARE_CUDA_PTX_CACHE=${SOFTWARE_CUDA_PTX_CACHE-$home/ptx/$toolkit}
export BURN_DEVICE=cuda BURN_TILE_CUDA_COMPILER=$compiler

status=0
"$@" || status=$?
if [[ -s $findings ]]; then
    echo "error: the software CUDA driver found faults, $(grep -c '^software CUDA' "$findings") in all:" >&2
    head -n 40 "$findings" >&2
    ((status != 0)) || status=1
fi
exit $status
