"""Times each interface beside its best peer in the same run, and prints the ratios, worst first.

`make bench-all` builds what it needs, and runs it under MPS. The benchmarks that it starts verify their own data.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

PUTLANE = "build/tree/bin/putlane"
RUN = [PUTLANE, "run", "--"]
SOCKET = ["NCCL_NET=Socket", "NCCL_NET_PLUGIN=none"]
SOCKETS = {"socket": SOCKET, "socket-tuned": [*SOCKET, "NCCL_SOCKET_NTHREADS=2", "NCCL_NSOCKS_PERTHREAD=2"]}
LANES = {"cuda": [], "cuda-staged": ["PUTLANE_LANES=cuda-staged,shm"], "tcp": ["PUTLANE_LANES=tcp"]}
COLLECTIVES = "all-reduce,reduce-scatter,all-gather,broadcast"


class Row(NamedTuple):
    """Times are in microseconds."""

    work: str
    lane: str
    size: int
    ours: float
    peers: Mapping[str, float]


class Plan(NamedTuple):
    """What one part is run with. `programs` is the folder of those that were built for `nccl`."""

    ranks: int
    sizes: Sequence[int]
    token: int
    nccl: str
    programs: str


def output_of(*command: object) -> str:
    """A word with an equals sign before the program's name sets a variable."""
    words = ["env", *map(str, command)]
    ended = subprocess.run(words, capture_output=True, text=True, timeout=300, check=False)
    if ended.returncode != 0:
        raise RuntimeError(f"{' '.join(words)} failed:\n{ended.stdout}{ended.stderr}")
    return ended.stdout


def nccl_rows(
    plan: Plan, ours: Sequence[str], peers: Sequence[str], *options: str, start: str = ""
) -> Iterator[Row]:
    with tempfile.NamedTemporaryFile() as file:
        cases = [f"--case={case}" for case in [*peers, *ours]]
        chosen = [
            f"--ranks={plan.ranks}",
            f"--sizes={','.join(map(str, plan.sizes))}",
            f"--nccl-library={plan.nccl}",
        ]
        output_of(
            *start.split(),
            PUTLANE,
            "bench",
            "nccl",
            "--batches=3",
            f"--json={file.name}",
            *chosen,
            *cases,
            *options,
        )
        figures = {case["name"]: case["figures"] for case in json.load(file)["cases"]}
    for case in ours:
        for index, figure in enumerate(figures[case]):
            times = {peer: figures[peer][index]["microseconds"] for peer in peers}
            yield Row(figure["operation"], case, figure["bytes"], figure["microseconds"], times)


def plugin(plan: Plan) -> Iterator[Row]:
    lanes = ["shm", "tcp", "cuda", "cuda-staged"]
    return nccl_rows(plan, lanes, list(SOCKETS), f"--operations={COLLECTIVES},send-recv")


def plugin_without_mps(plan: Plan) -> Iterator[Row]:
    """The ranks take turns on the GPU, so only long messages say anything about us."""
    elsewhere = "CUDA_MPS_PIPE_DIRECTORY=/nonexistent"
    return nccl_rows(
        plan._replace(sizes=plan.sizes[-1:]), ["shm"], list(SOCKETS), "--no-mps", start=elsewhere
    )


def collectives(plan: Plan) -> Iterator[Row]:
    """Between containers, and where the GPUs may map each other."""
    options = ["--graph", f"--operations={COLLECTIVES}"]
    yield from nccl_rows(plan, ["kernels"], list(SOCKETS), *options)
    # With more channels, the blocks of four ranks do not fit on one GPU.
    short = plan._replace(sizes=plan.sizes[:2])
    yield from nccl_rows(short, ["kernels-gpu"], ["nccl-p2p"], *options, start="NCCL_MAX_NCHANNELS=24")


def windows(plan: Plan) -> Iterator[Row]:
    """GIN and NCCL's host calls, beside its send and receive."""
    cases = [(mode, "send", size) for mode in ("gin", "put-signal") for size in plan.sizes]
    cases += [("gin-all-to-all", "all-to-all", size) for size in plan.sizes[:3]] + [
        ("gin-experts", "experts", plan.token)
    ]

    def job(side: int, on_a_node: int, start: Sequence[str]) -> dict[tuple[str, int], float]:
        modes = " ".join(dict.fromkeys(f"{case[side]}:{case[2]}" for case in cases))
        text = output_of(
            "tests/scripts/windows-job",
            f"{plan.programs}/windows_bench",
            plan.ranks,
            on_a_node,
            modes,
            *start,
        )
        return {(mode, int(size)): float(took) for mode, size, took in map(str.split, text.splitlines())}

    peers = {name: job(1, plan.ranks, start) for name, start in SOCKETS.items()}
    layouts = [(lane, plan.ranks, LANES[lane]) for lane in ("cuda", "cuda-staged")] + [
        ("two nodes", plan.ranks // 2, [])
    ]
    for lane, on_a_node, settings in layouts:
        ours = job(0, on_a_node, [*settings, *RUN])
        for mode, theirs, size in cases:
            yield Row(
                mode,
                lane,
                size,
                ours[mode, size],
                {name: times[theirs, size] for name, times in peers.items()},
            )


def c_api(plan: Plan) -> Iterator[Row]:
    """The Jacobi solver's exchange of rows between GPUs."""

    def exchange(size: int, settings: Sequence[str], *options: str) -> float:
        grid = ["-np", plan.ranks, "-nx", size // 4, "-ny", 64, "-niter", 500, "-csv"]
        return float(
            output_of(*settings, f"{plan.programs}/jacobi-gpu", *grid, *options)
            .splitlines()[-1]
            .split(",")[7]
        )

    for size in plan.sizes[1:3]:
        peers = {name: exchange(size, settings, "-nccl") for name, settings in SOCKETS.items()}
        for lane, settings in LANES.items():
            yield Row("halo exchange", lane, size, exchange(size, settings), peers)


def rust_api(plan: Plan) -> Iterator[Row]:
    for lane in ("shm", "tcp"):
        text = output_of(f"PUTLANE_LANES={lane}", "build/bench/bench-api", plan.ranks, *plan.sizes)
        for count, size, ours, theirs in map(str.split, text.splitlines()):
            yield Row(
                "put" if count == "1" else f"{count} puts",
                lane,
                int(size),
                float(ours),
                {"plain TCP": float(theirs)},
            )


def ucc(plan: Plan) -> Iterator[Row]:
    text = output_of(
        f"SIZES={' '.join(map(str, plan.sizes))}",
        "tests/scripts/ucc-bench",
        plan.ranks,
        "malloc",
        "shareable",
    )
    for memory, size, stock, ours in re.findall(r"^(\w+) +alltoall +(\d+) +(\S+) +(\S+)", text, re.MULTILINE):
        yield Row(f"alltoall, {memory}", "shm", int(size), float(ours), {"libucc": float(stock)})


def open_mpi(plan: Plan) -> Iterator[Row]:
    chosen = [f"SIZES={' '.join(map(str, plan.sizes))}", f"RANKS={plan.ranks}"]
    text = output_of(*chosen, "build/bench/bench-ompi", "collectives", "debian")
    for call, size, ours, by_hand in re.findall(r"ranks, (\w+) (\d+): shim (\S+) us; by_hand (\S+) us", text):
        yield Row(call, "cuda", int(size), float(ours), {"by hand": float(by_hand)})


PARTS: dict[str, Callable[[Plan], Iterator[Row]]] = {
    part.__name__.replace("_", "-"): part
    for part in (plugin, plugin_without_mps, collectives, windows, c_api, rust_api, ucc, open_mpi)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nccl", help="libnccl.so.2, of release 2.30.7 or later")
    parser.add_argument("--seed", type=int, default=random.randrange(1000), help="draws the sizes")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4], choices=[2, 4])
    parser.add_argument("--only", nargs="+", default=list(PARTS), choices=PARTS)
    options = parser.parse_args()
    nccl, draw = Path(options.nccl).absolute(), random.Random(options.seed)
    os.chdir(Path(__file__).parents[2])
    os.environ.update(NCCL_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo", NCCL_IB_DISABLE="1", PUTLANE_QUIET="1")
    spans = [
        (16, 1 << 10),
        (4 << 10, 64 << 10),
        (256 << 10, 2 << 20),
        (8 << 20, 16 << 20),
        (12 << 10, 16 << 10),
    ]
    *sizes, token = (draw.randrange(least, most, 16) for least, most in spans)
    lines: list[tuple[float, str]] = []
    failures = 0
    for name, ranks in ((name, ranks) for name in options.only for ranks in options.ranks):
        began = time.monotonic()
        try:
            rows = list(PARTS[name](Plan(ranks, sizes, token, str(nccl), f"build/gpu/for{nccl}")))
            if not rows:
                raise RuntimeError("it measured nothing")
        except (RuntimeError, subprocess.TimeoutExpired) as cause:
            print(f"FAILED {name}, {ranks} ranks: {cause}", file=sys.stderr)
            failures += 1
            continue
        print(f"{name}, {ranks} ranks: {time.monotonic() - began:.0f} s", file=sys.stderr)
        for work, lane, size, ours, peers in rows:
            best, theirs = min(peers.items(), key=lambda peer: peer[1])
            cells = f"{name:19}{work:21}{ranks:6} {lane:12}{size:9}{ours:10.1f}{theirs:10.1f} {best}"
            lines.append((theirs / ours, cells))
    print(f"Seed {options.seed}. Times are in microseconds.")
    print(
        f"{'speed':>7} {'interface':19}{'work':21}{'ranks':>6} {'lane':12}{'bytes':>9}{'ours':>10}{'theirs':>10} best peer"
    )
    for ratio, cells in sorted(lines):
        print(f"{ratio:6.2f}x {cells}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
