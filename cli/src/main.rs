//! The `putlane` command.

mod bench;
mod doctor;
mod launcher;
mod nccl_settings;
mod run;
mod site;
mod tree;

use std::process::ExitCode;

use clap::Parser;

/// Runs programs over putlane, and measures it.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Times verified transfers beside loopback TCP, or real NCCL beside its Socket transport
    Bench(Box<bench::Options>),
    /// Finds what this machine has, tries each lane, and says how to fix what is missing or slow
    Doctor(doctor::Options),
    /// Runs a program with putlane's libraries loaded
    Run(run::Options),
    /// One process of a benchmark
    #[command(hide = true)]
    BenchWorker(bench::worker::Options),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Bench(options) => bench::main(&options),
        Command::Doctor(options) => doctor::main(&options),
        Command::Run(options) => run::main(&options),
        Command::BenchWorker(options) => bench::worker::main(&options),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("putlane: {error:#}");
        ExitCode::FAILURE
    })
}
