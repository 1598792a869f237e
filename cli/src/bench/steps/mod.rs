//! `putlane bench --steps`: whole PyTorch steps under each mode of `putlane run`, beside NCCL's Socket.

mod job;
mod report;
mod setups;

use self::report::StepReport;
use self::setups::JobMode;
pub use self::setups::{RankLayout, modes};
use super::mps::Mps;

/// Runs the job in each mode, and times so many steps of each workload.
pub fn measure(modes: &[&JobMode], layout: RankLayout, steps: usize, mps: Option<&Mps>) -> StepReport {
    let mut report = StepReport::new(layout, steps, mps.is_some() || super::mps::is_running());
    for (index, mode) in modes.iter().enumerate() {
        eprintln!("[{}/{}] {}", index + 1, modes.len(), mode.name);
        if let Err(error) = job::run(mode, layout, steps, mps).and_then(|outcome| report.add(outcome)) {
            report.failures.push(format!("{}: {error:#}", mode.name));
        }
    }
    report
}
