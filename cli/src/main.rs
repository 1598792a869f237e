//! The `putlane` command.

mod bench;
mod run;
mod tree;

use std::process::ExitCode;

use clap::Parser;

/// Runs programs over putlane, and measures it.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Times verified transfers beside loopback TCP, or real NCCL beside its Socket transport
    Bench(bench::Options),
    /// Runs a program with putlane's libraries loaded
    Run(run::Options),
    /// One process of a benchmark
    #[command(hide = true)]
    BenchWorker,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Bench(options) => bench::main(&options),
        Command::Run(options) => run::main(&options),
        Command::BenchWorker => bench::worker::main(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("putlane: {error:#}");
        ExitCode::FAILURE
    })
}
