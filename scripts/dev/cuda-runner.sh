#!/usr/bin/env bash
# Cargo's runner in a build with CUDA. It gives a program the CUDA_PATH that Cargo must not see.
# Under any runner, rustdoc leaves out the second variable, without which all doctests would share one process.
CUDA_PATH=$BURN_TILE_CUDA_PATH RUSTDOC_DOCTEST_BIN_PATH=$1 exec "$@"
