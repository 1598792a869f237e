//! Runs `putlane bench` between two network namespaces: over a link with a round trip of 1 ms, and over one that caps
//! each flow. Its arguments go to the connecting side.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use putlane_tests::machines::Machines;
use putlane_tests::paths::built;
use tempfile::TempDir;

const ONE_WAY: Duration = Duration::from_micros(500);
/// Not every kernel has netem, so a relay holds the packets of two TUN interfaces back. Long packets keep it cheap.
const DELAYED: &str = r#"
for m in a b; do r tuntap add $m-eth0 mode tun; done
ip netns exec r "$RELAY" relay >/run/attached &
until [ -s /run/attached ]; do sleep 0.1; done
for m in a b; do r link set $m-eth0 netns $m name eth0; $m link set eth0 mtu 65000 up; done
subnet eth0 10.1.0"#;
/// Each of the sender's ports has a class of its own, at 1 Gb/s.
const CAPPED: &str = r#"
direct eth0 10.1.0
for m in a b; do
    tc -n $m qdisc add dev eth0 root handle 1: htb
    ip netns exec $m sh -c 'echo 40000 40255 >/proc/sys/net/ipv4/ip_local_port_range'
    for port in $(seq 40000 40255); do
        printf 'class add dev eth0 parent 1: classid 1:%x htb rate 1gbit burst 256k cburst 256k quantum 65536\n' $port
        printf 'filter add dev eth0 parent 1: protocol ip prio 1 u32 match ip sport %d 0xffff flowid 1:%x\n' $port $port
    done | tc -n $m -batch -
done"#;

fn attach(name: &str) -> File {
    let file =
        File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun").unwrap();
    // SAFETY: a zeroed request is valid, and the kernel only reads and writes that.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
        assert_eq!(libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request), 0);
    }
    file
}

/// It ends with the shell that holds the namespaces.
fn relay() {
    let ends = ["a-eth0", "b-eth0"].map(attach);
    println!("attached");
    let (mut packet, mut held) = (vec![0; 1 << 16], VecDeque::<(Instant, usize, Vec<u8>)>::new());
    // SAFETY: it takes only numbers. The first makes sleeps exact, and the second ties this process to its parent.
    unsafe { (libc::prctl(libc::PR_SET_TIMERSLACK, 1), libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL)) };
    loop {
        let wait =
            held.front().map_or(Duration::from_millis(500), |(due, ..)| due.duration_since(Instant::now()));
        let mut polled =
            ends.each_ref().map(|end| libc::pollfd { fd: end.as_raw_fd(), events: libc::POLLIN, revents: 0 });
        let wait = libc::timespec { tv_sec: 0, tv_nsec: wait.subsec_nanos().into() };
        // SAFETY: both structures are live locals.
        unsafe { libc::ppoll(polled.as_mut_ptr(), 2, &wait, std::ptr::null()) };
        for (from, mut end) in ends.iter().enumerate() {
            while let Ok(len) = end.read(&mut packet) {
                held.push_back((Instant::now() + ONE_WAY, 1 - from, packet[..len].into()));
            }
        }
        let now = Instant::now();
        for (_, to, packet) in held.drain(..held.partition_point(|(due, ..)| *due <= now)) {
            // An interface that is not up yet drops it, as a real link would.
            let _ = (&ends[to]).write(&packet);
        }
    }
}

fn bench(title: &str, layout: &str, arguments: &[String]) {
    println!("\n{title}");
    let (machines, scratch) = (Machines::new(layout).unwrap(), TempDir::new().unwrap());
    let side = |machine, role| {
        let setup = machines.on(machine).set("PUTLANE_STATS", "0");
        let mut command = setup.command(&built("tree/bin/putlane"), &scratch);
        command.args(["bench", role, "10.1.0.1:7000"]);
        command
    };
    let mut listening = side("a", "--listen").stdout(Stdio::null()).spawn().unwrap();
    let measured = side("b", "--connect").args(arguments).status().unwrap();
    assert!(listening.wait().unwrap().success() && measured.success());
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if arguments == ["relay"] {
        return relay();
    }
    let program = std::env::current_exe().unwrap().display().to_string();
    bench("A round trip of 1 ms", &DELAYED.replace("$RELAY", &program), &arguments);
    bench("Each flow capped at 1 Gb/s", CAPPED, &arguments);
}
