#!/usr/bin/env bash
# Trains a model from outside the checkout: on the crate from `cargo package`, and from a git URL of the last commit.
set -euo pipefail
source "$(dirname "$0")/../env.sh"
source "$root/scripts/dev/adding.sh"

outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
cargo package --locked --manifest-path "$root/Cargo.toml" --no-verify --allow-dirty --target-dir "$outside/target"
tar -C "$outside" -xf "$outside"/target/package/burn-tile-*.crate

adopt() {
    local program=$outside/$1
    shift
    cargo new --quiet --vcs none "$program"
    cp "$root/examples/quickstart.rs" "$program/src/main.rs"
    (
        cd "$program"
        add_as_readme "$@" --no-default-features
        cargo tree --edges normal --prefix none >dependencies
        if grep -E '^(wgpu|cubecl-(wgpu|cuda|hip)|burn-(remote|train|store)|hf-hub|tokenizers|plotters|clap) ' dependencies; then
            echo "error: those are forced on a user who turns default features off" >&2
            exit 1
        fi
        cargo add --quiet burn-tile "$@" --default-features
        # Both programs build in one folder, so the second compiles only this crate and itself.
        CARGO_PROFILE_DEV_DEBUG=false cargo run --quiet --target-dir "$CARGO_TARGET_DIR-outside" >output
        grep -E '^step 20: loss 0\.000' output
        grep -E '^burn-tile: [1-9][0-9]+ calls on tile kernels' output
    )
}
adopt from-package --path "$outside"/burn-tile-*/
adopt from-git --git "file://$root"
echo passed
