//! `putlane bench --steps`: whole PyTorch steps under each mode of `putlane run`, beside NCCL's Socket.

mod job;
mod report;
mod setups;

use self::report::Report;
use self::setups::Mode;
pub use self::setups::{Layout, modes};
use super::mps::Mps;

/// Runs the job in each mode, and times so many steps of each workload.
pub fn measure(modes: &[&Mode], layout: Layout, steps: usize, mps: Option<&Mps>) -> Report {
    let mut report = Report::new(layout, steps, mps.is_some() || super::mps::is_running());
    for (index, mode) in modes.iter().enumerate() {
        eprintln!("[{}/{}] {}", index + 1, modes.len(), mode.name);
        if let Err(error) = job::run(mode, layout, steps, mps).and_then(|outcome| report.add(outcome)) {
            report.failures.push(format!("{}: {error:#}", mode.name));
        }
    }
    report
}
