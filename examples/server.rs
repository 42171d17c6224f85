//! Runs the server of `common/src/server.rs`, whose clients' models run on tile kernels.

use std::process::ExitCode;

use burn_tile_examples::{exit_code, server};
use clap::Parser;

fn main() -> ExitCode {
    exit_code(server::run(&server::Arguments::parse()))
}
