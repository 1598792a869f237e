"""One rank of a program that reaches NCCL in one of the ways that preloading alone would miss.

It opens NCCL itself as vLLM and JAX do, or enables putlane. Usage: opened.py ctypes|jax|enable RANK RANKS FOLDER PORT
"""

from __future__ import annotations

import ctypes
import sys
import time
from pathlib import Path

COUNT = 5001


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


def by_ctypes(rank: int, ranks: int, folder: Path) -> None:
    import torch

    nccl, path, comm = ctypes.CDLL("libnccl.so.2"), folder / "id", ctypes.c_void_p()
    numbers = torch.arange(COUNT, device="cuda")
    if rank == 0:
        made = UniqueId()
        assert nccl.ncclGetUniqueId(ctypes.byref(made)) == 0
        (folder / "draft").write_bytes(bytes(made))
        (folder / "draft").rename(path)
    while not path.exists():
        time.sleep(0.01)
    assert (
        nccl.ncclCommInitRank(ctypes.byref(comm), ranks, UniqueId.from_buffer_copy(path.read_bytes()), rank)
        == 0
    )
    total, int64, add = numbers + rank, 4, 0
    address = ctypes.c_void_p(total.data_ptr())
    assert nccl.ncclAllReduce(address, address, ctypes.c_size_t(COUNT), int64, add, comm, None) == 0
    assert torch.equal(total, numbers * ranks + sum(range(ranks)))
    assert nccl.ncclCommDestroy(comm) == 0


def by_jax(rank: int, ranks: int, port: str) -> None:
    import jax

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, ranks, rank, local_device_ids=[0], coordinator_bind_address=address)
    numbers = jax.numpy.arange(COUNT)[None]
    collectives = jax.pmap(
        lambda own: (jax.lax.psum(own, "ranks"), jax.lax.all_gather(own, "ranks")), "ranks"
    )
    for step in range(5):
        total, everyone = (jax.device_get(result)[0] for result in collectives(numbers + rank * step))
        assert (total == numbers[0] * ranks + step * sum(range(ranks))).all()
        assert all((everyone[other] == numbers[0] + other * step).all() for other in range(ranks))


def by_enabling(rank: int, ranks: int, folder: Path) -> None:
    import putlane

    assert putlane.enable()
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl", f"file://{folder}/group", rank=rank, world_size=ranks)
    total = torch.full([COUNT], rank, device="cuda")
    dist.all_reduce(total)
    assert (total == sum(range(ranks))).all()
    dist.destroy_process_group()


def main() -> None:
    kind, rank, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    if kind == "jax":
        by_jax(rank, ranks, sys.argv[5])
    else:
        {"ctypes": by_ctypes, "enable": by_enabling}[kind](rank, ranks, Path(sys.argv[4]))
    print("every word was right")


if __name__ == "__main__":
    main()
