#!/usr/bin/env bash
# Runs every test, and then lists the cases that the device made tests skip. Arguments go to `cargo test`.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cargo build "${package[@]}" --tests

run=$(mktemp -d)
trap 'rm -rf "$run"' EXIT
export BURN_TILE_TEST_SKIPS=$run/skips BURN_TILE_TEST_STORES=$run
touch "$BURN_TILE_TEST_SKIPS"

# Tests spend their time compiling kernels, so lavapipe skips LLVM's optimiser unless a test asks for it.
export GALLIVM_PERF=${GALLIVM_PERF-nopt}
# CubeCL's compiler makes and drops many errors, and under RUST_BACKTRACE would unwind the stack for each. Panics keep theirs.
export RUST_LIB_BACKTRACE=0

# A driver that hangs must fail the run.
cargo_test=(timeout --foreground 50m cargo test "${package[@]}")
status=0
if (($#)); then
    "${cargo_test[@]}" "$@" || status=$?
else
    # The unit tests share one device, whose one thread compiles all their kernels. Alone, they would leave cores idle.
    "${cargo_test[@]}" --lib >"$run/unit.log" 2>&1 &
    unit=$!
    "${cargo_test[@]}" --test '*' || status=$?
    "${cargo_test[@]}" --doc || status=$?
    wait $unit || status=$?
    cat "$run/unit.log"
fi

LC_ALL=C sort -u "$BURN_TILE_TEST_SKIPS" | awk -F '\t' '
    $1 != feature { feature = $1; print "\nThe device has no " feature ", so these tests skipped the cases that need it:" }
    { print "    " $2 }
    END { if (NR == 0) print "The device made no test skip a case." }'
((status == 0)) || echo "error: some tests failed" >&2
exit $status
