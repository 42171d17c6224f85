use std::process::ExitCode;

/// Prints a failure on one line with all its causes, where returning it from `main` would print several.
pub fn exit_code(outcome: anyhow::Result<()>) -> ExitCode {
    outcome.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
