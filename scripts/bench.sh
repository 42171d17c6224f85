#!/usr/bin/env bash
# Runs a benchmark beside stock Burn. Arguments go to it; try --help.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec cargo bench --locked --manifest-path "$root/Cargo.toml" --profile dev --bench compare -- "$@"
