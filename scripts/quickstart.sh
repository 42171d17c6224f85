#!/usr/bin/env bash
# Runs the README's program.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec cargo run "${package[@]}" --example quickstart
