"""Sends a vector between GPU buffers with mpi4py, which loads libmpi outside the global scope."""

import ctypes
import random

from mpi4py import MPI

ROWS, ROW, STRIDE = 4096, 8, 24
SPAN = ROWS * STRIDE


def call(name: str, *arguments: object) -> None:
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def main() -> None:
    world = MPI.COMM_WORLD
    context, data, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(SPAN)
    sent, mine = (random.Random(seed).randbytes(SPAN) for seed in (0, world.rank))
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(data), size)
    call("cuMemcpy", data, mine, size)

    vector = MPI.BYTE.Create_vector(ROWS, ROW, STRIDE).Commit()
    message = [MPI.memory.fromaddress(data.value, SPAN), 1, vector]
    if world.rank == 0:
        world.Send(message, 1)
    else:
        world.Recv(message, 0)

    received = ctypes.create_string_buffer(SPAN)
    call("cuMemcpy", received, data, size)
    assert received.raw == bytes((sent if at % STRIDE < ROW else mine)[at] for at in range(SPAN))
    print("mpi4py passed")


main()
