#!/usr/bin/env bash
# Runs a benchmark beside stock Burn. Arguments go to it; try --help.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec cargo bench "${package[@]}" --profile dev --bench compare -- "$@"
