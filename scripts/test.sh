#!/usr/bin/env bash
# Runs every test. Arguments go to `cargo test`.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cargo build --locked --manifest-path "$root/Cargo.toml" --tests
# Tests spend their time compiling kernels, so lavapipe skips LLVM's optimiser unless a test asks for it.
export GALLIVM_PERF=${GALLIVM_PERF-nopt}
# CubeCL's compiler makes and drops many errors, and under RUST_BACKTRACE would unwind the stack for each. Panics keep theirs.
export RUST_LIB_BACKTRACE=0
# A driver that hangs must fail the run.
exec timeout --foreground 50m cargo test --locked --manifest-path "$root/Cargo.toml" "$@"
