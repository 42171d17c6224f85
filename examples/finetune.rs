//! Teaches a chat model a file of examples.

use std::process::ExitCode;

use anyhow::Result;
use burn_tile_examples::exit_code;
use burn_tile_examples::finetune::{self, Options};
use clap::Parser;

fn main() -> ExitCode {
    env_logger::init();
    exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    burn_tile::cache_kernels();
    burn_tile::install()?;
    finetune::run(options)?;
    if options.report {
        eprintln!("{}", burn_tile::report());
    }
    Ok(())
}
