#!/usr/bin/env bash
# The RUSTC_WRAPPER of a build with CUDA. Unlike RUSTFLAGS, what it adds makes Cargo rebuild nothing.
# shellcheck disable=SC2086

[[ ${CARGO_PKG_NAME:-} != burn-tile ]] || set -- "$@" $BURN_TILE_LINK
# Cargo gives its RUSTC_WORKSPACE_WRAPPER only to the members of a workspace, and the examples' library is none.
[[ ${CARGO_PKG_NAME:-} != burn-tile-examples ]] || exec ${RUSTC_WORKSPACE_WRAPPER:-} "$@"
exec "$@"
