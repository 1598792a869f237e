//! `putlane run` leaves NCCL a network that may be better than ours, and `PUTLANE_DISABLE` turns it off.

use std::os::unix::fs::symlink;

use putlane_tests::command::{set_by_run, succeeds};
use putlane_tests::needs::may_unshare;
use putlane_tests::paths::built;
use putlane_tests::process::Setup;
use putlane_tests::rdma::with_made_up_adapters;
use tempfile::TempDir;

use super::{both_ways, doctor};

/// A folder for the library path, in which the site's plugin has each of these names.
fn libraries(names: &[&str]) -> TempDir {
    let folder = TempDir::new().unwrap();
    names.iter().for_each(|name| symlink(built("doubles/site_plugin.so"), folder.path().join(name)).unwrap());
    folder
}

#[track_caller]
fn steps_aside(setup: Setup, options: &[&str], cause: &str) {
    let (variables, said) = set_by_run(setup, options);
    // Within one machine, our kernels beat an RDMA card.
    let expected = cause.starts_with("mlx5").then_some("LD_PRELOAD");
    assert!(variables.keys().eq(expected), "{variables:?}");
    let is_one_line =
        said.starts_with("putlane: NCCL keeps its own network, because") && !said.contains('\n');
    assert!(is_one_line && said.contains(cause), "{said}");
}

#[track_caller]
fn takes_over(setup: Setup, options: &[&str]) {
    let (variables, said) = set_by_run(setup, options);
    assert!(
        variables.contains_key("NCCL_NET_PLUGIN_REF_COUNT") && !said.contains("its own network"),
        "{said}"
    );
}

#[test]
fn an_rdma_card_is_left_to_nccl_if_nccl_would_use_it() {
    if !may_unshare() {
        return;
    }
    let (verbs, scratch) = (libraries(&["libibverbs.so.1"]), TempDir::new().unwrap());
    let beside = |adapter, link| {
        with_made_up_adapters(&[[adapter, link, "/nowhere"]]).library_path(verbs.path().into())
    };
    let card = beside("mlx5_0", "InfiniBand");
    let private = card.clone().set("PUTLANE_ENCRYPT", "on");
    takes_over(private.clone(), &[]);
    steps_aside(private.set("NCCL_NET", "IB"), &[], "PUTLANE_ENCRYPT=on does not encrypt that network");
    steps_aside(card.clone(), &[], "mlx5_0:1; `putlane run --rdma`");
    steps_aside(beside("mlx5_0", "Ethernet"), &["--gpu"], "mlx5_0:1");
    steps_aside(card.clone().set("NCCL_IB_DISABLE", "true"), &[], "mlx5_0:1");
    takes_over(card.clone(), &["--rdma"]);
    takes_over(card.clone().set("NCCL_NET", "putlane"), &[]);
    takes_over(card.clone().set("NCCL_IB_DISABLE", "2"), &[]);
    takes_over(beside("other_0", "InfiniBand"), &[]);
    for setup in both_ways("NCCL_IB_HCA", "^mlx5", &scratch) {
        takes_over(setup.within(&card), &[]);
    }
    for name in ["libibverbs.so", "libibverbs.so.1"] {
        std::fs::write(scratch.path().join(name), "this does not load").unwrap();
    }
    takes_over(Setup::default().library_path(scratch.path().into()).within(&card), &[]);
}

#[test]
fn a_sites_plugin_is_kept_if_it_has_devices() {
    let folder = libraries(&["libnccl-net.so"]);
    let with =
        |devices| Setup::default().library_path(folder.path().into()).set("FAKE_SITE_DEVICES", devices);
    steps_aside(with("4"), &[], "libnccl-net.so has devices");
    steps_aside(with("4"), &["--rdma"], "libnccl-net.so has devices");
    steps_aside(with("crash"), &[], "did not say whether it has devices");
    takes_over(with("0"), &[]);
    takes_over(with("4").set("NCCL_NET_PLUGIN", "putlane"), &[]);
    takes_over(Setup::default().library_path(built("tree/lib/putlane")), &[]);
    let (code, finding) = doctor(with("4").set("PATH", "").set("PUTLANE_LANES", "shm"));
    assert!(code == Some(0) && finding("plugin").contains("has devices"), "{}", finding("plugin"));
}

#[test]
fn a_login_node_does_not_choose_the_network_of_other_machines() {
    // This hides a real GPU too.
    let login = Setup::default().set("CUDA_VISIBLE_DEVICES", "");
    for launcher in ["mpirun", "/opt/bin/mpiexec.hydra", "deepspeed", "srun", "sbatch"] {
        steps_aside(login.clone(), &[launcher], "this machine has no GPU");
        takes_over(Setup::default().fake_gpu(), &[launcher]);
    }
    takes_over(login.clone(), &["torchrun"]);
    takes_over(login.clone(), &["--rdma", "srun"]);
    takes_over(login.clone().set("PUTLANE_ENCRYPT", "on"), &["srun"]);
    for (name, needs_path) in [("NCCL_NET", false), ("NCCL_NET_PLUGIN", true)] {
        let (variables, _) = set_by_run(login.clone().set(name, "putlane"), &["mpirun"]);
        let passed_on = Vec::from_iter(variables["OMPI_MCA_mca_base_env_list_internal"].split(';'));
        assert!(passed_on.contains(&"NCCL_NET") && passed_on.contains(&"NCCL_NET_PLUGIN"), "{passed_on:?}");
        assert_eq!(passed_on.contains(&"LD_LIBRARY_PATH"), needs_path);
    }
}

#[test]
fn an_env_plugin_keeps_us_out() {
    let (unnamed, named) = (libraries(&["libnccl-env.so"]), libraries(&["libnccl-env-site.so"]));
    let [unnamed, named] =
        [&unnamed, &named].map(|folder| Setup::default().library_path(folder.path().into()));
    steps_aside(unnamed.clone(), &[], "an env plugin");
    steps_aside(named.clone().set("NCCL_ENV_PLUGIN", "site"), &[], "an env plugin");
    takes_over(unnamed.set("NCCL_ENV_PLUGIN", "None"), &[]);
    takes_over(named.set("NCCL_ENV_PLUGIN", "missing"), &[]);
}

#[test]
fn disabled_it_sets_nothing_whatever_else_is_set() {
    let scratch = TempDir::new().unwrap();
    for setup in both_ways("PUTLANE_DISABLE", "1", &scratch) {
        steps_aside(setup.set("PUTLANE_STAGING", "3"), &["--gpu", "--ucc", "--ompi"], "PUTLANE_DISABLE");
    }
    let program = built("tree/bin/putlane");
    let inner =
        ["env", "PUTLANE_DISABLE=on", program.to_str().unwrap(), "run", "sh", "-c", "echo ${NCCL_NET-gone}"];
    succeeds(Setup::default(), &[&["run"], &inner[..]].concat()).assert_says("\ngone\n");
    let (code, finding) = doctor(Setup::default().set("PATH", "").set("PUTLANE_DISABLE", "1"));
    assert!(code == Some(1) && finding("plugin").starts_with("failed: PUTLANE_DISABLE"));
}
