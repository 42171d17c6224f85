#!/usr/bin/env bash
# Takes a model through burn-onnx, and runs it beside stock Burn. Arguments go to the example; try --help.
set -euo pipefail
source "$(dirname "$0")/env.sh" >&2
cargo build "${package[@]}" --example onnx
# The example calls Cargo itself. Under the variables that `cargo run` sets, that call would compile Burn again.
BURN_TILE_CACHE=$cache exec "$CARGO_TARGET_DIR/debug/examples/onnx" "$@"
