//! `putlane bench steps`: whole PyTorch steps under each mode of `putlane run`, beside NCCL's Socket.

mod job;
mod plan;
mod report;
mod setups;

pub use self::plan::{StepPlan, Workload};
use self::report::StepReport;
use self::setups::JobMode;
pub use self::setups::{RankLayout, modes, modes_on_link};
use super::link::CappedLink;
use super::mps::Mps;

/// Runs the job in each mode. Each gets processes of its own, which run every workload.
pub fn measure(
    modes: &[JobMode],
    plan: StepPlan,
    link: Option<&CappedLink>,
    mps: Option<&Mps>,
) -> StepReport {
    let mut report = StepReport::new(plan.clone(), mps.is_some() || super::mps::is_running());
    for (index, mode) in modes.iter().enumerate() {
        eprintln!("[{}/{}] {}", index + 1, modes.len(), mode.name);
        if let Err(error) = job::run(mode, &plan, link, mps).and_then(|outcome| report.add(outcome)) {
            report.failures.push(format!("{}: {error:#}", mode.name));
        }
    }
    report
}
