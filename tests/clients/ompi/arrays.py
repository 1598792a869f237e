"""Passes CuPy's and PyTorch's GPU arrays to mpi4py, on two ranks."""

from collections.abc import Callable
from typing import Any

import cupy
import torch
from mpi4py import MPI

LEN = 1 << 20


def check(multiples_of: Callable[[int], Any], synchronise: Callable[[], None]) -> None:
    world = MPI.COMM_WORLD
    peer = 1 - world.rank
    sent = multiples_of(world.rank + 2)
    summed, summed_later, received = (multiples_of(0) for _ in range(3))
    synchronise()

    world.Allreduce(sent, summed)
    request = world.Iallreduce(sent, summed_later)
    world.Sendrecv(sent, peer, recvbuf=received, source=peer)
    request.Wait()

    for actual, factor in ((summed, 5), (summed_later, 5), (received, peer + 2)):
        assert bool((actual == multiples_of(factor)).all())


check(lambda factor: factor * cupy.arange(LEN, dtype=cupy.float32), cupy.cuda.runtime.deviceSynchronize)
check(lambda factor: factor * torch.arange(LEN, dtype=torch.float32, device="cuda"), torch.cuda.synchronize)
print("arrays passed")
