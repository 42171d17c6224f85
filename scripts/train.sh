#!/usr/bin/env bash
# Runs the training example. Arguments go to it; try --help.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec cargo run "${package[@]}" --example train -- "$@"
