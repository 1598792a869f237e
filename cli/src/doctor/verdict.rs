//! What the findings mean for a user's jobs.

use std::fs;
use std::path::Path;

use putlane_core::gpu::gpu_pair::Distance;
use putlane_core::nccl::collectives::may_use_p2p;
use putlane_platform::cuda::{self, pair};
use putlane_platform::devices::{Device, Port};
use putlane_platform::settings::{Settings, variable};
use serde::Serialize;

use super::finding::{Finding, State};
use crate::site::COMPARE;
use crate::step_aside::{self, Reason};

/// The fastest link on which compression was measured to gain, in Mb/s.
const FASTEST_COMPRESSED: u32 = 25_000;
/// With fewer, a process gets no threads to compress on.
const AMPLE_CORES: usize = 4;

/// How NCCL reaches other machines under `putlane run`.
enum Wire {
    Nowhere,
    /// Our `tcp`, with the card's Mb/s if it states them.
    Ethernet(Option<u32>),
    Rdma,
    /// Whatever the site has chosen.
    Foreign,
}

/// What decides the verdict, besides the findings.
struct Machine {
    gpus: usize,
    has_p2p: bool,
    has_mps: bool,
    takes_collectives: bool,
    wire: Wire,
    cores: usize,
    /// Whether this is a container that has been given no directory to share with others.
    is_isolated: bool,
}

#[derive(Default, Serialize)]
pub struct Verdict {
    pub faster: Vec<String>,
    pub left_alone: Vec<String>,
    pub next_step: String,
}

impl Machine {
    fn examine(devices: &[Device], reason: Option<Reason>) -> Self {
        let driver = cuda::driver::get().ok();
        let gpus = driver.and_then(|driver| driver.count_gpus().ok()).unwrap_or(0);
        let limit = Distance::limit(&variable("NCCL_P2P_DISABLE"), &variable("NCCL_P2P_LEVEL"));
        let reaches =
            |driver, other| may_use_p2p(pair::peer_distance(driver, 0, other), limit, gpus as usize);
        // The kernel gives the first namespace this number, and every container engine makes another.
        let is_container =
            fs::read_link("/proc/self/ns/pid").is_ok_and(|name| name != Path::new("pid:[4026531836]"));
        let setting = Settings::from_env().ok().and_then(|settings| settings.collectives);
        Self {
            gpus: gpus as usize,
            has_p2p: driver.is_some_and(|driver| (1..gpus).all(|other| reaches(driver, other))),
            has_mps: driver.is_some_and(|driver| driver.runs_under_mps(0)),
            takes_collectives: step_aside::leaves_room_for_collectives(reason.as_ref(), setting),
            wire: match (reason, devices.first()) {
                (Some(Reason::Rdma(_)), _) => Wire::Rdma,
                (Some(_), _) => Wire::Foreign,
                (None, Some(device)) if device.port == Port::Ip => Wire::Ethernet(device.speed),
                (None, Some(device)) if device.port != Port::Local => Wire::Rdma,
                (None, _) => Wire::Nowhere,
            },
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            is_isolated: is_container && variable("PUTLANE_DIR").is_empty(),
        }
    }
}

impl Verdict {
    /// `obstacle` is the finding that keeps `putlane run` from working, if one does, and `reason` is why it would step aside.
    pub fn of(
        findings: &[Finding],
        obstacle: Option<&Finding>,
        devices: &[Device],
        reason: Option<Reason>,
    ) -> Self {
        if let Some(finding) = obstacle {
            return Self {
                faster: Vec::new(),
                left_alone: vec!["everything, for now".into()],
                next_step: mending(finding),
            };
        }
        let (machine, mut verdict) = (Machine::examine(devices, reason), Self::default());
        verdict.judge_nccl(&machine);
        let has = |subject| findings.iter().any(|each| each.subject == subject && each.state == State::Ok);
        if has("UCC") {
            verdict.faster.push("UCC's collectives on mapped memory, with `putlane run --ucc`".into());
        }
        if has("Open MPI") && machine.gpus > 0 {
            verdict.faster.push(
                "Open MPI's collectives of GPU buffers on this machine, with `putlane run --ompi`".into(),
            );
        }
        let failure =
            findings.iter().find(|each| each.state == State::Failed && is_on_the_default_path(each));
        verdict.next_step = failure.map_or_else(|| next_step(&machine), mending);
        verdict
    }

    fn judge_nccl(&mut self, machine: &Machine) {
        let mut judge = |gains: bool, line: &str| {
            if gains { &mut self.faster } else { &mut self.left_alone }.push(line.into());
        };
        match machine {
            Machine { gpus: 0, .. } => return judge(false, "NCCL jobs, since no GPU is visible"),
            Machine { gpus: 1, .. } => {}
            Machine { has_p2p: true, .. } => {
                judge(false, "NCCL among this machine's GPUs, which have peer access")
            }
            Machine { takes_collectives: false, .. } => judge(false, "NCCL among this machine's GPUs"),
            _ => {
                judge(
                    true,
                    "NCCL's collectives of up to 1 MiB among this machine's GPUs, which have no peer access",
                );
                judge(false, "longer collectives and send/recv among them");
            }
        }
        if machine.takes_collectives || matches!(machine.wire, Wire::Ethernet(_) | Wire::Nowhere) {
            judge(true, "NCCL between containers on this machine that share a directory");
        }
        match machine.wire {
            Wire::Nowhere => {}
            Wire::Ethernet(Some(speed)) if speed > FASTEST_COMPRESSED => judge(
                true,
                "NCCL's long messages to other machines, unless Socket is tuned; this link outruns compression",
            ),
            Wire::Ethernet(_) => {
                judge(true, "NCCL's long messages to other machines, compressed while the wire is the limit")
            }
            Wire::Rdma => judge(false, "NCCL between machines, which has an RDMA card"),
            Wire::Foreign => judge(false, "NCCL between machines, which has the site's network"),
        }
    }
}

/// UCX and the lanes of GPU buffers serve only those who ask for them.
fn is_on_the_default_path(finding: &Finding) -> bool {
    !["UCX", "lane ucx", "lane cuda", "lane cuda-staged"].contains(&finding.subject.as_str())
}

fn mending(Finding { subject, fix, .. }: &Finding) -> String {
    format!("see \"{subject}\" above: {}", fix.unwrap_or_default())
}

fn next_step(machine: &Machine) -> String {
    match machine {
        Machine { gpus: 0, .. } => "run this where the job will run, with its GPUs; `putlane bench` needs none".into(),
        Machine { is_isolated: true, wire: Wire::Ethernet(_) | Wire::Nowhere, .. } => {
            "if several containers share a machine, mount one directory in all and name it in PUTLANE_DIR".into()
        }
        Machine { wire: Wire::Rdma, .. } => COMPARE.into(),
        Machine { wire: Wire::Ethernet(_), cores: ..AMPLE_CORES, .. } => {
            format!("give each rank {AMPLE_CORES} cores or more, on which long messages are copied and compressed")
        }
        Machine { gpus: 1, has_mps: false, .. } => {
            "put `putlane run --` before your command; if ranks share this GPU, first start `nvidia-cuda-mps-control -d`".into()
        }
        _ => "put `putlane run --` before your command; `putlane bench steps` shows what that gains".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORKSTATION: Machine = Machine {
        gpus: 2,
        has_p2p: false,
        has_mps: false,
        takes_collectives: true,
        wire: Wire::Ethernet(Some(10_000)),
        cores: 16,
        is_isolated: false,
    };

    #[test]
    fn each_machine_hears_its_own_gains_and_step() {
        for (machine, faster, left_alone, step) in [
            (WORKSTATION, "up to 1 MiB", "longer collectives", "put `putlane run --`"),
            (Machine { has_p2p: true, cores: 2, ..WORKSTATION }, "compressed", "peer access", "4 cores"),
            (Machine { wire: Wire::Rdma, ..WORKSTATION }, "containers", "RDMA card", "compare the two"),
            (
                Machine { wire: Wire::Ethernet(Some(100_000)), ..WORKSTATION },
                "outruns",
                "send/recv",
                "bench steps",
            ),
            (Machine { is_isolated: true, ..WORKSTATION }, "containers", "send/recv", "PUTLANE_DIR"),
        ] {
            let mut verdict = Verdict::default();
            verdict.judge_nccl(&machine);
            assert!(verdict.faster.concat().contains(faster), "{faster}");
            assert!(verdict.left_alone.concat().contains(left_alone), "{left_alone}");
            assert!(next_step(&machine).contains(step), "{step}");
        }
    }

    #[test]
    fn nothing_is_promised_without_a_gpu_or_beside_the_sites_network() {
        for machine in [
            Machine { gpus: 0, ..WORKSTATION },
            Machine { wire: Wire::Foreign, takes_collectives: false, ..WORKSTATION },
        ] {
            let mut verdict = Verdict::default();
            verdict.judge_nccl(&machine);
            assert_eq!(verdict.faster, [""; 0]);
        }
    }
}
