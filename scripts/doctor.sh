#!/usr/bin/env bash
# Prints a page about the device for a bug report. Arguments go to it; try --help.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec cargo run "${package[@]}" --example doctor -- "$@"
