//! Prints one page about a device, to paste into a bug report. It fails if any value is wrong.

use std::process::ExitCode;

use burn_tile_examples::doctor::{Arguments, examine};
use burn_tile_examples::exit_code;
use clap::Parser;

fn main() -> ExitCode {
    env_logger::init();
    exit_code(examine(&Arguments::parse(), &mut std::io::stdout(), burn_tile::ops::matmul))
}
