#!/usr/bin/env bash
# Runs every test, and then lists the cases that the device made tests skip. Arguments go to `cargo test`.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cargo build --locked --manifest-path "$root/Cargo.toml" --tests

run=$(mktemp -d)
trap 'rm -rf "$run"' EXIT
export BURN_TILE_TEST_SKIPS=$run/skips
touch "$BURN_TILE_TEST_SKIPS"

# Tests spend their time compiling kernels, so lavapipe skips LLVM's optimiser unless a test asks for it.
export GALLIVM_PERF=${GALLIVM_PERF-nopt}
# CubeCL's compiler makes and drops many errors, and under RUST_BACKTRACE would unwind the stack for each. Panics keep theirs.
export RUST_LIB_BACKTRACE=0

status=0
# A driver that hangs must fail the run.
timeout --foreground 50m cargo test --locked --manifest-path "$root/Cargo.toml" "$@" || status=$?

LC_ALL=C sort -u "$BURN_TILE_TEST_SKIPS" | awk -F '\t' '
    $1 != feature { feature = $1; print "\nThe device has no " feature ", so these tests skipped the cases that need it:" }
    { print "    " $2 }
    END { if (NR == 0) print "The device made no test skip a case." }'
exit $status
