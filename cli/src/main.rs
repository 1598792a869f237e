//! The `putlane` command.

mod bench;
mod doctor;
mod launchers;
mod nccl_conf;
mod nccl_library;
mod palette;
mod probe;
mod report;
mod run;
mod site;
mod step_aside;
mod tree;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Speeds up NCCL jobs between containers and over plain Ethernet.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Says what will be faster on this machine, and how to fix what is missing or slow
    Doctor(doctor::Options),
    /// Runs a program with putlane's libraries loaded
    Run(run::Options),
    /// Sums up what a job did, from the statistics in its PUTLANE_STATS_DIR
    Report(report::Options),
    /// Measures putlane beside what you would have without it, on verified data
    Bench(Box<bench::Options>),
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
    // The first reading answers for the subcommands of `bench`, and the second takes their flags.
    Command::command().mut_subcommand("bench", bench::with_questions).get_matches();
    let outcome = match Command::parse_from(bench::as_flags(std::env::args_os().collect())) {
        Command::Report(options) => report::main(&options),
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
