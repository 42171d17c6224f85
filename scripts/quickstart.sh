#!/usr/bin/env bash
# Runs the README's program.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec cargo run --locked --manifest-path "$root/Cargo.toml" --example quickstart
