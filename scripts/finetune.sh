#!/usr/bin/env bash
# Trains LoRA adapters for a chat model. Arguments go to the example; try --help.
set -euo pipefail
source "$(dirname "$0")/env.sh"
exec cargo run "${package[@]}" --example finetune -- "$@"
