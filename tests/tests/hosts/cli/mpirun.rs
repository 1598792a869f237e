//! `putlane run --ompi` before Open MPI's launcher.

use putlane_tests::command::{putlane, set_by_run};
use putlane_tests::machines::Machines;
use putlane_tests::ompi::{Job, staged};
use putlane_tests::on_each_host;
use putlane_tests::paths::built;
use putlane_tests::process::{Setup, assert_success};
use tempfile::TempDir;

fn stock(host: &'static str) -> Option<Job> {
    Job::stock(host).map(|job| job.fake_gpu().on_shared_memory("ob1"))
}

on_each_host! {
    ranks_on_another_machine_get_the_shim: debian v5_0;
    spawned_processes_get_the_shim: debian v5_0;
}

fn ranks_on_another_machine_get_the_shim(stock: Job) {
    let Some(machines) = Machines::new("direct eth0 10.1.0") else { return };
    let folder = TempDir::new().unwrap();
    // It stands in for ssh, which passes on no variable. The driver and Open MPI are installed there.
    let login = folder.path().join("login");
    let script = "#!/bin/sh\nwhile [ \"${1#-}\" != \"$1\" ]; do shift; done; shift\n\
        exec ip netns exec b unshare --uts env -i PATH=\"$PATH\" HOME=\"$TMPDIR\" TMPDIR=\"$TMPDIR\" \
        LD_LIBRARY_PATH=\"$LD_LIBRARY_PATH\" sh -c \"hostname b; $*\"\n";
    std::fs::write(&login, script).unwrap();
    let wrapper = built("tree/bin/putlane");
    let place = machines.on("a");
    let job = stock
        .within(&Setup::default().wrapped(&[wrapper.to_str().unwrap(), "run", "--ompi", "--"]).within(&place))
        .set("PUTLANE_DIR", folder.path())
        .set("OTHER", "1")
        .ob1("self,tcp")
        .mca("btl_tcp_if_include", "eth0")
        .mca("oob_tcp_if_include", "eth0")
        .launched_with(&["--mca", "plm_rsh_agent", &format!("sh {}", login.display())])
        .launched_with(&["-x", "OTHER", "-H", "10.1.0.1,10.1.0.2"]);
    // The statistics show that a setting has come along too.
    let report = job.passes("allreduce");
    assert_eq!(report.text.matches("putlane: staged MPI_Allreduce").count(), 2, "{}", report.text);
}

/// Only the first process has it, as under `mpirun -x` of 5.0 or under `mpirun putlane run`.
fn spawned_processes_get_the_shim(stock: Job) {
    let preload = format!("LD_PRELOAD={}", built("tree/lib/libputlane-ompi.so").display());
    let client = built(&format!("ompi/{}/calls", stock.host));
    let job = stock.ranks(1).ob1("self,tcp").program("/usr/bin/env".as_ref());
    let report = job.attempt(&[&preload, client.to_str().unwrap(), "spawned"]);
    assert_success(std::slice::from_ref(&report));
    assert_eq!(staged(&report)["MPI_Allreduce"], 4, "{}", report.text);
}

#[test]
fn a_list_of_the_users_own_is_left_alone_with_one_line() {
    const OURS: &str = "OMPI_MCA_mca_base_env_list_internal";
    let home = TempDir::new().unwrap();
    std::fs::create_dir(home.path().join(".openmpi")).unwrap();
    std::fs::write(home.path().join(".openmpi/mca-params.conf"), "mca_base_env_list = A\n").unwrap();
    let plain = Setup::default().fake_gpu();
    let list = &set_by_run(plain.clone(), &["mpirun"]).0[OURS];
    assert!(list.contains("LD_PRELOAD") && list.contains("NCCL_NET_PLUGIN"), "{list}");
    for (setup, words) in [
        (plain.clone().set("OMPI_MCA_mca_base_env_list", "A"), &["--ompi", "mpirun"][..]),
        (plain.clone().set("HOME", home.path()), &["--ompi", "mpiexec"]),
        (plain, &["--ompi", "--", "mpirun", "--mca", "mca_base_env_list", "A"]),
    ] {
        let (variables, said) = set_by_run(setup, words);
        assert!(!variables.contains_key(OURS) && said.contains("use `mpirun ... putlane run"), "{said}");
    }
}

#[test]
fn julia_hears_that_mpi_takes_gpu_buffers_unless_the_user_says_otherwise() {
    let answer =
        |setup| putlane(setup, &["run", "--ompi", "--", "sh", "-c", "echo $JULIA_MPI_HAS_CUDA"]).text;
    let [unset, own, off] = [("OTHER", "1"), ("JULIA_MPI_HAS_CUDA", "false"), ("PUTLANE_OMPI", "off")]
        .map(|(name, value)| answer(Setup::default().set(name, value)));
    assert_eq!([unset, own, off], ["true\n", "false\n", "\n"]);
}
