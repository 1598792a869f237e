"""A rank that sends verified data to the next one: by NCCL where there is a GPU, and otherwise by a stand-in for it.

The argument names the stack that makes the process group: torch, slurm, mpi, deepspeed, accelerate, ray or vllm.
"""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import stand_in
import torch
import torch.distributed as dist

HAS_GPU = torch.cuda.is_available()
BACKEND = "nccl" if HAS_GPU else "gloo"


def be_a_machine() -> None:
    """NCCL refuses two ranks of one machine on one GPU."""
    os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"


def by_nccl(calls: Any) -> None:
    """Takes torch.distributed, or anything with the same three calls."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    numbers, before = torch.arange(stand_in.SIZE // 8, device="cuda"), (rank - 1) % ranks
    total, sink = numbers[:16] + rank, torch.zeros_like(numbers)
    summed = calls.all_reduce(total)
    assert torch.equal(total if summed is None else summed, numbers[:16] * ranks + sum(range(ranks)))
    for sender in range(ranks):
        if sender == rank:
            calls.send(numbers + rank, (rank + 1) % ranks)
        elif sender == before:
            calls.recv(sink, before)
    assert torch.equal(sink, numbers + before)


def await_statistics() -> None:
    """Ray kills its workers, so the statistics' file must have been written by the clock."""
    folder, own = Path(os.environ["PUTLANE_STATS_DIR"]), f"putlane-*-{os.getpid()}-*.json"
    while True:
        links = [link for path in folder.glob(own) for link in json.loads(path.read_text())["sent"]]
        if sum(link["bytes"] for link in links) >= stand_in.SIZE:
            return
        time.sleep(0.1)


def work(calls: Any = dist) -> None:
    if HAS_GPU:
        by_nccl(calls)
    else:
        stand_in.pass_on()
    await_statistics()
    dist.barrier()


def in_ray_worker() -> None:
    be_a_machine()
    work()


def under_ray() -> None:
    import putlane
    import ray
    from ray.train import ScalingConfig
    from ray.train.torch import TorchTrainer

    ray.init(num_cpus=4, include_dashboard=False, runtime_env={"worker_process_setup_hook": putlane.enable})
    share = {"GPU": 0.5} if HAS_GPU else None
    workers = ScalingConfig(num_workers=2, use_gpu=HAS_GPU, resources_per_worker=share)
    TorchTrainer(in_ray_worker, scaling_config=workers).fit()


def main() -> None:
    stack = sys.argv[-1]
    if stack == "ray":
        return under_ray()
    be_a_machine()
    if stack == "vllm":
        from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

        dist.init_process_group("gloo")
        communicator = PyNcclCommunicator(dist.group.WORLD, 0)
        assert communicator.available, "vLLM has found no NCCL that is new enough"
        return work(communicator)
    if stack == "accelerate":
        import accelerate

        accelerate.Accelerator(cpu=not HAS_GPU)
    elif stack == "deepspeed":
        import deepspeed

        deepspeed.init_distributed(BACKEND)
    else:
        names = {
            "slurm": ("SLURM_PROCID", "SLURM_NTASKS"),
            "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        }
        rank, ranks = (int(os.environ[name]) for name in names.get(stack, ("RANK", "WORLD_SIZE")))
        dist.init_process_group(BACKEND, rank=rank, world_size=ranks)
    work()


if __name__ == "__main__":
    main()
