//! `putlane run`: what it sets, and what it keeps.

use std::os::unix::process::ExitStatusExt;

use putlane_tests::command::{putlane, set_by_run, succeeds};
use putlane_tests::paths::built;
use putlane_tests::process::{Setup, write_program};
use tempfile::TempDir;

use super::{both_ways, doctor};

#[test]
fn run_keeps_what_the_user_set() {
    let setup = Setup::default().set("NCCL_BUFFSIZE", "123").set("LD_LIBRARY_PATH", "/it's mine");
    let script = "echo $NCCL_NET $NCCL_NET_GDR_LEVEL $NCCL_BUFFSIZE $LD_LIBRARY_PATH";
    let expected = format!("putlane SYS 123 {}:/it's mine\n", built("tree/lib/putlane").display());
    let report = succeeds(setup.clone(), &["run", "--gpu", "--", "sh", "-c", script]);
    report.assert_says(&expected);
    let printed =
        format!("eval \"$('{}' run --gpu --print)\"; {script}", built("tree/bin/putlane").display());
    succeeds(setup, &["run", "sh", "-c", &printed]).assert_says(&expected);
}

#[test]
fn deepspeed_is_given_our_variables_and_then_the_users_own() {
    let home = TempDir::new().unwrap();
    let launcher = home.path().join("deepspeed");
    std::os::unix::fs::symlink("/bin/sh", &launcher).unwrap();
    std::fs::write(home.path().join(".deepspeed_env"), "A=1\r\nNCCL_NET=IB").unwrap();
    let setup = Setup::default().set("HOME", home.path()).set("PUTLANE_ENCRYPT", "on");
    let file = succeeds(setup, &["run", launcher.to_str().unwrap(), "-c", "cat $DS_ENV_FILE"]).text;
    assert!(file.starts_with("LD_PRELOAD=/") && file.contains("\nPUTLANE_ENCRYPT=on\n"), "{file}");
    assert!(file.ends_with("\nA=1\r\nNCCL_NET=IB\n"), "{file}");
}

#[test]
fn run_sets_nothing_by_default_that_would_change_a_job_on_nvlink() {
    let (variables, said) = set_by_run(Setup::default(), &[]);
    let expected = "LD_LIBRARY_PATH LD_PRELOAD NCCL_LL128_C2C NCCL_NET NCCL_NET_PLUGIN NCCL_NET_PLUGIN_REF_COUNT \
         NCCL_P2P_NET_CHUNKSIZE NCCL_SYM_GIN_KERNELS_ENABLE";
    assert_eq!(variables.keys().collect::<Vec<_>>(), expected.split(' ').collect::<Vec<_>>());
    assert_eq!(said, "");
}

#[test]
fn run_makes_nccl_take_gpu_buffers_only_on_request() {
    for (name, value, options, buffers, level) in [
        ("NCCL_NET_GDR_LEVEL", "SYS", &[][..], None, None),
        ("PUTLANE_BUFFERS", "auto", &[], None, None),
        ("PUTLANE_BUFFERS", "host", &[], None, None),
        ("PUTLANE_BUFFERS", " GPU", &[], None, Some("SYS")),
        ("PUTLANE_BUFFERS", "gpu", &["--host"], Some("host"), None),
        ("PUTLANE_BUFFERS", "auto", &["--gpu"], Some("gpu"), Some("SYS")),
    ] {
        let (variables, _) = set_by_run(Setup::default().set(name, value), options);
        let set =
            ["PUTLANE_BUFFERS", "NCCL_NET_GDR_LEVEL"].map(|name| variables.get(name).map(String::as_str));
        assert_eq!(set, [buffers, level], "{name}={value} {options:?}");
    }
}

#[test]
fn the_gpu_preset_keeps_within_the_users_limits_on_channels() {
    let scratch = TempDir::new().unwrap();
    for (name, value, least, for_each_peer) in [
        ("NCCL_MAX_NCHANNELS", "2", Some("2"), "2"),
        ("NCCL_MAX_CTAS", "15", Some("15"), "15"),
        ("NCCL_MAX_NRINGS", "17", Some("16"), "16"),
        ("NCCL_MIN_NCHANNELS", "4", None, "16"),
        ("NCCL_MIN_CTAS", "4", None, "16"),
    ] {
        for setup in both_ways(name, value, &scratch) {
            let (variables, _) = set_by_run(setup, &["--gpu"]);
            assert_eq!(variables.get("NCCL_MIN_NCHANNELS").map(String::as_str), least, "{name}");
            assert_eq!(variables["NCCL_NCHANNELS_PER_NET_PEER"], for_each_peer, "{name}");
        }
    }
}

#[test]
fn another_network_makes_run_step_aside_and_doctor_fail() {
    let scratch = TempDir::new().unwrap();
    for (name, value) in [("NCCL_NET", "IB"), ("NCCL_NET_PLUGIN", "ofi"), ("NCCL_NET_PLUGIN", "none")] {
        for setup in both_ways(name, value, &scratch) {
            let (variables, said) = set_by_run(setup.clone(), &["--gpu"]);
            assert!(
                variables.is_empty() && said.contains(&format!("{name}={value} is set")),
                "{variables:?} {said}"
            );
            let (code, finding) = doctor(setup.set("PATH", "").set("PUTLANE_LANES", "shm"));
            assert_eq!(
                (code, finding("plugin")),
                (Some(1), format!("failed: {name}={value} keeps NCCL from using the plugin"))
            );
        }
    }
}

#[test]
fn run_preloads_the_shims_before_what_is_there() {
    let shims = ["nccl", "ucc", "ompi"]
        .map(|shim| built(&format!("tree/lib/libputlane-{shim}.so")).display().to_string());
    let script = "echo $LD_PRELOAD; grep -o 'libputlane-.*' /proc/$$/maps | sort -u";
    let arguments = ["run", "--ucc", "--ompi", "--", "sh", "-c", script];
    let expected =
        shims.join(":") + ":libm.so.6\nlibputlane-nccl.so\nlibputlane-ompi.so\nlibputlane-ucc.so\n";
    assert_eq!(succeeds(Setup::default().set("LD_PRELOAD", "libm.so.6"), &arguments).text, expected);
}

#[test]
fn the_collectives_shim_follows_its_setting() {
    let is_preloaded = |(setting, network)| {
        let setup = Setup::default().set("PUTLANE_COLLECTIVES", setting).set("NCCL_NET", network);
        set_by_run(setup, &[]).0.contains_key("LD_PRELOAD")
    };
    assert_eq!(
        [("off", ""), ("auto", ""), ("auto", "IB"), ("on", "IB")].map(is_preloaded),
        [false, true, false, true]
    );
}

#[test]
fn an_installation_whose_path_cannot_be_preloaded_runs_without_that_shim() {
    let scratch = TempDir::new().unwrap();
    let tree = scratch.path().join("my tree");
    write_program(&tree.join("bin/putlane"), std::fs::read(built("tree/bin/putlane")).unwrap());
    std::os::unix::fs::symlink(built("tree/lib"), tree.join("lib")).unwrap();
    let report = putlane_tests::capi::run(
        &Setup::default(),
        &tree.join("bin/putlane"),
        "run printenv NCCL_NET LD_PRELOAD",
    );
    report.assert_says("NCCL runs all collectives, because LD_PRELOAD cannot hold");
    assert!(report.text.ends_with("\nputlane\n"), "{}", report.text);
}

#[test]
fn a_misspelt_setting_gets_the_nearest_name() {
    let said = |variables: &[(&str, &str)]| {
        let setup = variables.iter().fold(Setup::default(), |setup, (name, value)| setup.set(name, value));
        succeeds(setup, &["run", "true"]).text
    };
    let expected = "putlane: PUTLANE_STAT is not a setting; did you mean PUTLANE_STATS?\n";
    assert_eq!(said(&[("PUTLANE_STAT", "1")]), expected);
    for name in ["PUTLANE_PORT", "PUTLANE_PORTS", "PUTLANE_TCP_PORTS"] {
        assert!(said(&[(name, "50000-50099")]).contains("is not a setting"), "{name}");
    }
    let of_kubernetes = [
        ("PUTLANE_SERVICE_HOST", "a"),
        ("PUTLANE_SERVICE_PORT_HTTP", "80"),
        ("PUTLANE_PORT", "tcp://a:80"),
        ("PUTLANE_WORKERS_PORT_80_TCP_PORT", "80"),
    ];
    assert_eq!(said(&of_kubernetes), "");
}

#[test]
fn run_ends_as_its_program_ends() {
    let status = |arguments: &[&str]| putlane(Setup::default(), &[&["run", "--"], arguments].concat()).status;
    assert_eq!(status(&["sh", "-c", "exit 7"]).code(), Some(7));
    assert_eq!(status(&["sh", "-c", "kill -TERM $$"]).signal(), Some(libc::SIGTERM));
    assert_eq!(status(&["no-such-program"]).code(), Some(127));
}
