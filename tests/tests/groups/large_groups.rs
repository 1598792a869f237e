//! Groups of many processes. `make test-all` runs them alone, since they would starve any test beside them.

use std::sync::Mutex;

use putlane_platform::lock;
use putlane_tests::capi::Way;
use putlane_tests::needs::{has_descriptors, has_memory};
use putlane_tests::process::Setup;
use putlane_tests::ucc::{Job, NEWEST};

static MACHINE: Mutex<()> = Mutex::new(());

#[test]
#[ignore = "run `make test-all`"]
fn a_c_api_group_of_256_processes_forms_and_puts() {
    let _alone = lock(&MACHINE);
    if has_descriptors() & has_memory(12) {
        let way = Way::named("shm", Setup::default()).unwrap();
        way.with(|setup| setup.set("PUTLANE_STATS", "0")).check("large_group", 256);
    }
}

#[test]
#[ignore = "run `make test-all`"]
fn a_ucc_team_of_96_forms_and_exchanges() {
    let _alone = lock(&MACHINE);
    if let (Some(job), true) = (Job::on(NEWEST), has_memory(12)) {
        Job { ranks: 96, ..job.set("UCX_TLS", "sm,self") }.run("large_team").assert_lanes(&["shm"]);
    }
}
