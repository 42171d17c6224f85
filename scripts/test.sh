#!/usr/bin/env bash
# Runs every test. Arguments go to `cargo test`.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cargo build --locked --manifest-path "$root/Cargo.toml" --tests
# A driver that hangs must fail the run.
exec timeout --foreground 30m cargo test --locked --manifest-path "$root/Cargo.toml" "$@"
