#!/usr/bin/env bash
# The bundle's entry point: run.sh cuda|vulkan [FOLDER]. Logs and tables go to FOLDER as they are made.
set -uo pipefail

export BURN_DEVICE=${1:?usage: run.sh cuda|vulkan [FOLDER]}
here=$(cd "$(dirname "$0")" && pwd)
results=${2:-results}
mkdir -p "$results"
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$here/lib
BURN_TILE_TEST_SKIPS=$(realpath "$results")/$BURN_DEVICE-skips.tsv
BURN_TILE_TEST_STORES=$(mktemp -d)
trap 'rm -rf "$BURN_TILE_TEST_STORES"' EXIT
export BURN_TILE_TEST_SKIPS BURN_TILE_TEST_STORES RUST_LIB_BACKTRACE=0
status=0

# The limits add up to under ten minutes. A step that is cut short keeps what it wrote, and fails the run.
step() {
    local name=$1 seconds=$2
    shift 2
    echo "== $name"
    timeout "$seconds" "$@" 2>&1 | tee -a "$results/$BURN_DEVICE.log"
    case ${PIPESTATUS[0]} in
        0) return ;;
        124) echo "== $name was cut short at $seconds s" ;;
        *) echo "== $name failed" ;;
    esac
    status=1
}

table=$results/$BURN_DEVICE.csv
if [[ $BURN_DEVICE == cuda ]]; then half=bf16 tf32=(); else half=f16 tf32=(--no-tf32); fi
[[ ! -e $here/unit ]] || step "unit tests" 60 "$here/unit"
[[ ! -e $here/suite ]] || step "tests" 240 "$here/suite"
if [[ -e $here/compare ]]; then
    step "products" 240 "$here/compare" products --bare --dtype "f32,$half" --jobs "$(nproc)" --rounds 5 --csv "$table"
    step "cuBLAS" 40 python3 "$here/cublas.py" "$table" --rounds 5 "${tf32[@]}"
fi
exit $status
