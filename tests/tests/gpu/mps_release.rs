//! What must hold in every release of NCCL. `make gpu-test` runs this once for each of `NCCL_LIBRARIES`.

use std::path::PathBuf;

use putlane_tests::nccl::{
    assert_exact, minor_release, on_lane, on_release, only_named, ranks_with, through_putlane_run,
    with_gpu_buffers, without_mps,
};
use putlane_tests::needs::{has_gpu, may_unshare};
use putlane_tests::paths::built;
use putlane_tests::process::{Report, Setup, assert_success, isolated};
use putlane_tests::rdma::with_made_up_adapters;
use tempfile::TempDir;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Runs tests/clients/nccl/nccl_check.cu on the release under test, with each choice of protocol in the log.
fn attempt(setups: &[Setup], largest: u64, modes: &str) -> Vec<Report> {
    let library = std::env::var("TEST_NCCL").unwrap_or_default();
    let prepare = |setup: &Setup| {
        on_release(setup.clone()).set("NCCL_DEBUG", "INFO").by_default("NCCL_DEBUG_SUBSYS", "TUNING")
    };
    let (setups, arguments): (Vec<_>, _) =
        (setups.iter().map(prepare).collect(), format!("{largest} {modes}"));
    let reports =
        ranks_with(&setups, &built("gpu/nccl_check"), &[], &arguments.split(' ').collect::<Vec<_>>());
    reports[0].assert_says(&format!("NCCL is {library}"));
    reports
}

fn run_each(setups: &[Setup], largest: u64, modes: &str) -> Vec<Report> {
    let reports = attempt(setups, largest, modes);
    assert_success(&reports);
    reports
}

fn run(setup: Setup, largest: u64, modes: &str) -> Vec<Report> {
    run_each(&[setup.clone(), setup], largest, modes)
}

fn launched(setup: Setup) -> Setup {
    through_putlane_run(setup, &[])
}

/// The size, the algorithm and the protocol of each such collective, as NCCL logs them on rank 0.
fn choices(log: &str, collective: &str) -> Vec<(u64, String, String)> {
    let choice = |line: &str| {
        let (bytes, rest) = line.split_once(&format!(" {collective}: "))?.1.split_once(" Bytes -> Algo ")?;
        let (algorithm, rest) = rest.split_once(" proto ")?;
        let protocol = rest.split(' ').next()?;
        Some((bytes.parse().ok()?, algorithm.to_ascii_uppercase(), protocol.to_ascii_uppercase()))
    };
    let choices: Vec<_> = log.lines().filter_map(choice).collect();
    assert!(!choices.is_empty(), "NCCL logged no choice for {collective}:\n{log}");
    choices
}

#[track_caller]
fn assert_chose(log: &str, expected: impl Fn(u64) -> &'static str) {
    for (bytes, _, protocol) in choices(log, "AllReduce") {
        assert_eq!(protocol, expected(bytes), "for {bytes} bytes:\n{log}");
    }
}

/// The protocol that our tuner chooses for two ranks.
fn steered(bytes: u64) -> &'static str {
    if bytes <= 32 * KIB { "LL" } else { "SIMPLE" }
}

macro_rules! on_gpu {
    ($($name:ident: $body:expr;)*) => {
        $(#[test]
        fn $name() {
            if has_gpu() {
                $body;
            }
        })*
    };
}

on_gpu! {
    shm_is_exact_and_steered: is_exact_and_steered(launched(on_lane("shm")), "shm");
    tcp_is_exact_and_steered: is_exact_and_steered(launched(on_lane("tcp")), "tcp");
    ucx_is_exact_and_steered: is_exact_and_steered(launched(on_lane("ucx")), "ucx");
    cuda_is_exact_and_steered: is_exact_and_steered(launched(on_lane("cuda")), "cuda");
    cuda_staged_is_exact_and_steered: is_exact_and_steered(launched(on_lane("cuda-staged")), "cuda-staged");
    the_default_is_exact_and_steered: is_exact_and_steered(launched(Setup::default()), "shm");
    trees_and_chains_of_four_ranks_leave_ll_early: four_ranks_are_steered();
    the_default_without_a_shared_directory_takes_tcp: without_a_directory();
    the_gpu_preset_is_exact_and_steered: is_exact_and_steered(through_putlane_run(Setup::default(), &["--gpu"]), "cuda");
    later_communicators_may_allow_ll128: later_communicators();
    the_plugin_is_found_again_with_nothing_but_nccls_variables: is_found();
    disabled_it_leaves_the_job_to_socket: is_disabled();
    nccl_conf_may_allow_ll128: nccl_conf();
    ll128_alone_is_refused: is_refused_at_once(on_lane("shm").set("NCCL_PROTO", "LL128"), "no protocol but LL128");
    ll128_under_another_tuner_is_refused:
        is_refused_at_once(on_lane("cuda").set("NCCL_PROTO", "^LL").set("NCCL_TUNER_PLUGIN", "none"), "a tuner other than");
    ll128_stays_off_on_grace: grace();
    ports_beside_the_gpu_are_fused_and_carry_no_ll128: beside_two_ports();
    ip_interfaces_are_not_fused: with_two_interfaces();
    two_ranks_that_disagree_on_the_tuner_are_told: one_rank_has_the_tuner_off(2, 2 * MIB);
    four_ranks_that_would_choose_different_algorithms_are_told: one_rank_has_the_tuner_off(4, 400_000);
    a_communicator_on_another_network_keeps_its_ll128: another_network();
    one_node_keeps_its_ll128: one_node();
}

fn is_exact_and_steered(setup: Setup, lane: &str) {
    let reports = run(setup, 32 * MIB, "collectives split all-reduce");
    assert_exact(&reports, lane);
    assert_chose(&reports[0].text, steered);
}

fn four_ranks_are_steered() {
    let reports = run_each(&vec![launched(on_lane("tcp")); 4], 24 * KIB, "collectives");
    assert_exact(&reports, "tcp");
    let log = &reports[0].text;
    for (bytes, algorithm, protocol) in choices(log, "AllReduce") {
        assert!(bytes <= 8 * KIB || algorithm != "TREE" || protocol != "LL", "for {bytes} bytes:\n{log}");
    }
    for (bytes, _, protocol) in choices(log, "Broadcast") {
        assert_eq!(protocol, if bytes <= 16 * KIB { "LL" } else { "SIMPLE" }, "for {bytes} bytes:\n{log}");
    }
}

fn without_a_directory() {
    let setup = launched(Setup::default()).set("NCCL_DEBUG_SUBSYS", "INIT,NET,TUNING");
    let reports = run_each(&[setup.clone().set("PUTLANE_DIR", "/proc"), setup], MIB, "all-reduce");
    assert_exact(&reports, "tcp");
    for report in reports {
        report.assert_says("via NET/putlane/0");
        assert!(!report.text.contains("GDRDMA"), "it must have host buffers:\n{}", report.text);
        report.assert_says("shares no directory with us");
    }
}

/// As behind a launcher that passes on only `NCCL_*`, or a job's script that sets its own library path.
fn is_found() {
    let (program, own) = (built("tree/bin/putlane"), std::env::var("LD_LIBRARY_PATH").unwrap_or_default());
    let setup = Setup::default().set("PUTLANE_COLLECTIVES", "off").wrapped(&[
        program.to_str().unwrap(),
        "run",
        "env",
        &format!("LD_LIBRARY_PATH={own}"),
    ]);
    let reports = run(setup, MIB, "all-reduce afresh all-reduce");
    assert_exact(&reports, "shm");
    assert_eq!(reports[0].text.matches(" lane=shm ").count(), 2, "{}", reports[0].text);
    assert_chose(&reports[0].text, steered);
}

fn is_disabled() {
    for setup in [launched(Setup::default()), only_named(Setup::default())] {
        let reports = run(setup.set("PUTLANE_DISABLE", "1"), MIB, "all-reduce afresh all-reduce");
        reports[0].assert_says("PUTLANE_DISABLE is on");
        reports[0].assert_lanes(&[]);
    }
}

/// Values that let NCCL use LL128, and whether they leave it LL.
const ALLOWING_LL128: [(&str, bool); 3] =
    [("^LL", false), ("Simple,LL128", false), ("LL,LL128,Simple", true)];

fn steered_with(has_ll: bool) -> impl Fn(u64) -> &'static str {
    move |bytes| if has_ll { steered(bytes) } else { "SIMPLE" }
}

fn later_communicators() {
    let modes = ALLOWING_LL128.map(|(value, _)| format!("NCCL_PROTO={value} collectives")).join(" ");
    let reports = run(launched(on_lane("cuda")), 4 * MIB, &format!("all-reduce {modes}"));
    assert_exact(&reports, "cuda");
    let logs: Vec<_> = reports[0].text.split("a new communicator").skip(1).collect();
    assert_eq!(logs.len(), ALLOWING_LL128.len());
    for (log, (_, has_ll)) in logs.into_iter().zip(ALLOWING_LL128) {
        assert_chose(log, steered_with(has_ll));
    }
}

fn nccl_conf() {
    let scratch = TempDir::new().unwrap();
    for (value, has_ll) in ALLOWING_LL128 {
        let file = scratch.path().join("nccl.conf");
        std::fs::write(&file, format!("# The site's settings\nNCCL_PROTO={value}\n")).unwrap();
        let reports = run(launched(on_lane("shm")).set("NCCL_CONF_FILE", file), 4 * MIB, "collectives");
        assert_exact(&reports, "shm");
        assert_chose(&reports[0].text, steered_with(has_ll));
    }
}

/// Every rank must get an error, with no byte sent. A kernel that is left spinning could hold up MPS.
fn refusals(setups: &[Setup], bytes: u64, words: &str) -> Vec<Report> {
    let setups: Vec<_> = setups.iter().cloned().map(without_mps).collect();
    let reports = run_each(&setups, bytes, "refused");
    reports[0].assert_says(words);
    reports.iter().for_each(|report| report.assert_lanes(&[]));
    reports
}

fn is_refused_at_once(setup: Setup, words: &str) {
    for report in refusals(&vec![launched(setup); 2], 2 * MIB, words) {
        report.assert_says("refused at once");
    }
}

/// A rank with no connection to rank 0 is left waiting inside NCCL, as after any failed connect, for its launcher.
fn one_rank_has_the_tuner_off(ranks: usize, bytes: u64) {
    let mut setups = vec![without_mps(launched(on_lane("shm"))); ranks];
    setups[0] = setups[0].clone().set("PUTLANE_TUNER", "off");
    let reports = attempt(&setups, bytes, "refused");
    let is_told = |report: &Report| {
        ["refused at once", "two ranks disagree on PUTLANE_TUNER"]
            .iter()
            .all(|words| report.text.contains(words))
    };
    assert!(is_told(&reports[0]) && reports[1..].iter().any(is_told), "{}", reports[0].text);
}

/// Has NCCL write this machine's topology, and returns the file and its text.
fn own_topology(scratch: &TempDir) -> (PathBuf, String) {
    let file = scratch.path().join("topology.xml");
    run(launched(on_lane("shm")).set("NCCL_TOPO_DUMP_FILE", &file), 8, "all-reduce");
    (file.clone(), std::fs::read_to_string(&file).unwrap())
}

/// This machine's topology, with a card of two ports on the GPU's PCI switch.
fn topology_with_a_card(scratch: &TempDir) -> PathBuf {
    const LINK: &str = r#"vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16""#;
    let (file, own) = own_topology(scratch);
    let gpu = own.find("<gpu ").expect(&own);
    let (start, end) = (own[..gpu].rfind("<pci ").unwrap(), gpu + own[gpu..].find("</pci>").unwrap());
    let ports = r#"<nic><net name="mlx5_0:1"/><net name="mlx5_1:1"/></nic>"#;
    let card = format!(r#"<pci busid="00fe:01:00.0" class="0x020000" {LINK}>{ports}</pci>"#);
    let switch =
        format!(r#"<pci busid="00fe:00:00.0" class="0x060400" {LINK}>{card}{}</pci>"#, &own[start..end]);
    std::fs::write(&file, [&own[..start], &switch, &own[end..]].concat()).unwrap();
    file
}

/// The ports exist only in sysfs, so the data takes another lane.
fn beside_two_ports() {
    let (scratch, true) = (TempDir::new().unwrap(), may_unshare()) else { return };
    std::fs::write(scratch.path().join("vendor"), "0x15b3").unwrap();
    let card = scratch.path().to_str().unwrap();
    let ports = with_made_up_adapters(&[["mlx5_0", "Ethernet", card], ["mlx5_1", "Ethernet", card]]);
    let ports = ports
        .set("NCCL_TOPO_FILE", topology_with_a_card(&scratch))
        .set("NCCL_DEBUG_SUBSYS", "INIT,NET,TUNING");
    let beside = |setup: Setup| through_putlane_run(setup, &["--rdma"]).within(&ports);
    // This shows that the topology does make NCCL choose LL128.
    refusals(
        &vec![beside(with_gpu_buffers().set("NCCL_TUNER_PLUGIN", "none")); 2],
        4 * MIB,
        "NCCL chose LL128",
    );
    for (setup, lane) in
        [(with_gpu_buffers(), "cuda"), (Setup::default().set("PUTLANE_LANES", "ucx,tcp"), "tcp")]
    {
        let reports = run(beside(setup), 4 * MIB, "all-reduce split NCCL_PROTO=^LL all-reduce");
        assert_exact(&reports, lane);
        reports[0].assert_says("via NET/putlane/2");
        assert!(
            choices(&reports[0].text, "AllReduce").iter().all(|(.., protocol)| protocol != "LL128"),
            "{}",
            reports[0].text
        );
    }
}

/// NCCL asks to fuse them, and must go on after the refusal.
fn with_two_interfaces() {
    // GPU machines have Python more often than `ip`. The two requests bring an interface up, and give it an address.
    const SCRIPT: &str = "import fcntl, os, socket, struct, sys
with socket.socket() as any:
    fcntl.ioctl(any, 0x8914, struct.pack('16sH22x', b'lo', 1))
    fcntl.ioctl(any, 0x8916, struct.pack('16sH2x4B16x', b'lo:1', socket.AF_INET, 127, 0, 0, 2))
os.execv(sys.argv[1], sys.argv[1:])";
    if may_unshare() {
        isolated(
            &Setup::default().wrapped(&["unshare", "--map-root-user", "--net", "python3", "-c", SCRIPT]),
            || {
                let reports =
                    run(launched(on_lane("tcp")).set("NCCL_DEBUG_SUBSYS", "INIT,NET"), MIB, "all-reduce");
                assert_exact(&reports, "tcp");
                reports[0].assert_says("only RDMA ports are fused");
            },
        );
    }
}

/// This machine's topology, with the GPU joined to the CPU as on Grace Hopper.
fn grace_topology(scratch: &TempDir) -> PathBuf {
    let (file, own) = own_topology(scratch);
    let (before, rest) = own.split_once("<gpu ").expect(&own);
    let (attributes, after) = rest.split_once('>').unwrap();
    let end = if attributes.ends_with('/') { "</gpu>" } else { "" };
    let attributes = attributes.trim_end_matches('/');
    let link = r#"<c2c bw="44712" count="10"/>"#;
    std::fs::write(&file, format!("{before}<gpu {attributes}>\n{link}\n{end}{after}")).unwrap();
    file
}

fn grace() {
    let scratch = TempDir::new().unwrap();
    let grace = Setup::default().set("NCCL_TOPO_FILE", grace_topology(&scratch));
    let no_tuner = grace.clone().set("NCCL_TUNER_PLUGIN", "none");
    // This also shows that the topology does make NCCL choose LL128.
    refusals(&vec![only_named(no_tuner.clone()); 2], 4 * MIB, "NCCL chose LL128");
    for setup in
        [only_named(grace.clone()), only_named(grace.set("PUTLANE_TUNER", "off")), launched(no_tuner)]
    {
        let reports = run(setup, 4 * MIB, "all-reduce");
        reports[0].assert_says(" lane=");
        assert!(
            choices(&reports[0].text, "AllReduce").iter().all(|(.., protocol)| protocol != "LL128"),
            "{}",
            reports[0].text
        );
    }
}

/// The program names Socket for one communicator, while others use our network. One line of LL128 is safe there.
fn another_network() {
    let keeps_ll128 = |naming: &str| {
        let modes = format!("all-reduce NCCL_PROTO=LL128 {naming} all-reduce");
        let mut reports = run(only_named(Setup::default()), 8, &modes);
        assert_exact(&reports, "shm");
        let (on_ours, on_socket) = reports[0].text.split_once("a new communicator").unwrap();
        assert_chose(on_ours, steered);
        assert_chose(on_socket, |_| "LL128");
        reports.remove(0).text
    };
    if keeps_ll128("NCCL_NET=Socket").contains("NCCL version 2.28.3") {
        // This release does not show a plugin that `config.netName` has chosen another network.
        let setup = without_mps(only_named(Setup::default()));
        run(setup, 8, "NCCL_PROTO=LL128 on-socket refused")[0].assert_says("no protocol but LL128");
    } else {
        keeps_ll128("on-socket");
    }
}

/// NCCL lets two ranks of one node share a GPU from 2.30. Before that, one rank must do.
fn one_node() {
    let setup = launched(Setup::default()).set("NCCL_PROTO", "LL128").set("NCCL_HOSTID", "one-node");
    let alone = run_each(std::slice::from_ref(&setup), 4 * MIB, "all-reduce");
    if minor_release(&alone[0].text) >= 30 {
        let reports = run(setup.set("NCCL_MULTI_RANK_GPU_ENABLE", "1"), 4 * MIB, "all-reduce");
        assert_chose(&reports[0].text, |_| "LL128");
        reports[0].assert_lanes(&[]);
    }
}
