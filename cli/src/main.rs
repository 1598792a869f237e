//! The `putlane` command.

mod bench;
mod doctor;
mod launcher;
mod mpirun;
mod nccl_conf;
mod nccl_library;
mod probe;
mod run;
mod site;
mod step_aside;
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
    /// Answers a question about another library
    #[command(hide = true)]
    Probe(probe::Options),
}

fn main() -> ExitCode {
    // SAFETY: it is called first, before any thread is started.
    let adopt_nccl_conf = || unsafe { nccl_conf::adopt() };
    let outcome = match Command::parse() {
        Command::Bench(options) => bench::main(&options),
        Command::Doctor(options) => {
            adopt_nccl_conf();
            doctor::main(&options)
        }
        Command::Run(options) => run::main(&options, &adopt_nccl_conf()),
        Command::Probe(options) => probe::main(&options),
        Command::BenchWorker(options) => bench::worker::main(&options),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("putlane: {error:#}");
        ExitCode::FAILURE
    })
}
