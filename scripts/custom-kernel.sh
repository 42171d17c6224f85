#!/usr/bin/env bash
# Runs the example of a kernel of your own.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec cargo run "${package[@]}" --example custom_kernel
