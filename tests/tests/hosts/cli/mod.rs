//! The `putlane` command.

mod bench;
mod capped_link;
mod doctor;
mod finding_the_plugin;
mod mpirun;
mod report;
mod run;
mod stepping_aside;

use putlane_tests::command::putlane;
use putlane_tests::process::{Report, Setup};
use tempfile::TempDir;

/// One setting, in the environment and in a file that Windows has saved.
fn both_ways(name: &str, value: &str, scratch: &TempDir) -> [Setup; 2] {
    let file = scratch.path().join("nccl.conf");
    std::fs::write(&file, format!("#{name}=0\r\n{name}_X=0\r\n{name}={value}\r\n{name}=0\r\n")).unwrap();
    [Setup::default().set(name, value), Setup::default().set("NCCL_CONF_FILE", file)]
}

/// The exit code, and the state and detail of each subject.
fn doctor(setup: Setup) -> (Option<i32>, impl Fn(&str) -> String) {
    let Report { status, text } = putlane(setup, &["doctor", "--json"]);
    let report: serde_json::Value = serde_json::from_str(&text[text.find("{\n").expect(&text)..]).unwrap();
    let finding = move |subject: &str| {
        let finding =
            report["findings"].as_array().unwrap().iter().find(|it| it["subject"] == subject).unwrap();
        assert_eq!(finding["state"] == "ok", finding["fix"].is_null());
        format!("{}: {}", finding["state"].as_str().unwrap(), finding["detail"].as_str().unwrap())
    };
    (status.code(), finding)
}
