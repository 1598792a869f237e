//! The UCC shim inside conda-forge's UCC. The scenarios are in `tests/clients/ucc/`.

mod lost_rank;
mod memory;
mod refusals;
mod resources;
mod results;
mod triggered;

use putlane_tests::ucc::{Job, NEWEST};

const FAILURES: &str = "one_rank_refuses unequal_sizes different_orders stale_import unmapped_by_owner \
    unmapped_in_flight timeout abandoned";

fn stock(version: &'static str) -> Option<Job> {
    Job::on(version)
}

fn on_newest(test: impl FnOnce(Job)) {
    if let Some(job) = Job::on(NEWEST) {
        test(job);
    }
}
