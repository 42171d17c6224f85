#!/usr/bin/env bash
# A RUSTC_WRAPPER that compiles the examples' library with clippy. Cargo gives its RUSTC_WORKSPACE_WRAPPER only to the
# members of a workspace, and that library is none.
[[ ${CARGO_PKG_NAME:-} != burn-tile-examples ]] || exec clippy-driver "$@"
exec "$@"
