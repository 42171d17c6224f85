#!/usr/bin/env bash
# Runs the tests of cuda-tests.txt with CUDA as the default device.
set -euo pipefail
here=$(dirname "$0")
export BURN_DEVICE=cuda
source "$here/../env.sh"

mapfile -t wanted < <(grep '^[a-z]' "$here/cuda-tests.txt")
known=$(cargo test -q "${package[@]}" --lib --test suite -- --list)
for name in "${wanted[@]}"; do
    grep -qxF "$name: test" <<<"$known" || { echo "error: cuda-tests.txt names $name, which is no test" >&2 && exit 1; }
done
exec "$here/../test.sh" --lib --test suite --no-fail-fast -- --exact "${wanted[@]}"
