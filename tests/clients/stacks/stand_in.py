"""Stands in for NCCL where there is no GPU: it finds the plugin as NCCL does, and passes verified data on."""

from __future__ import annotations

import ctypes
import os
import random
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

import torch.distributed as dist

SIZE = 4 << 20
HOST_MEMORY = 1
# The first entries of ncclNetPlugin_v8.
ENTRIES = (
    "name init devices properties listen connect accept register dma_buf deregister send receive flush test"
)


def call(entry: str, *arguments: object) -> None:
    names = ENTRIES.split()
    table = (c_void_p * len(names)).in_dll(ctypes.CDLL(os.environ["NCCL_NET_PLUGIN"]), "ncclNetPlugin_v8")
    function: Callable[..., int] = ctypes.CFUNCTYPE(c_int)(table[names.index(entry)] or 0)
    assert function(*arguments) == 0, entry


def payload(rank: int) -> bytes:
    return random.Random(rank).randbytes(SIZE)


def connect(rank: int, ranks: int) -> tuple[c_void_p, c_void_p]:
    handle, listener, sender, receiver = ctypes.create_string_buffer(128), c_void_p(), c_void_p(), c_void_p()
    call("init", None)
    call("listen", 0, handle, byref(listener))
    handles = [b""] * ranks
    dist.all_gather_object(handles, handle.raw)
    theirs = ctypes.create_string_buffer(handles[(rank + 1) % ranks], 128)
    while not (sender and receiver):
        if not sender:
            call("connect", 0, theirs, byref(sender), byref(c_void_p()))
        if not receiver:
            call("accept", listener, byref(receiver), byref(c_void_p()))
    return sender, receiver


def pass_on() -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sender, receiver = connect(rank, ranks)
    source, sink = ctypes.create_string_buffer(payload(rank), SIZE), ctypes.create_string_buffer(SIZE)
    from_region, to_region, send, receive = c_void_p(), c_void_p(), c_void_p(), c_void_p()
    call("register", sender, source, c_size_t(SIZE), HOST_MEMORY, byref(from_region))
    call("register", receiver, sink, c_size_t(SIZE), HOST_MEMORY, byref(to_region))
    sinks, is_sent, is_received = c_void_p(ctypes.addressof(sink)), c_int(), c_int()
    while not (is_sent and is_received):
        if not send:
            call("send", sender, source, SIZE, 0, from_region, byref(send))
        elif not is_sent:
            call("test", send, byref(is_sent), None)
        if not receive:
            call(
                "receive",
                receiver,
                1,
                byref(sinks),
                byref(c_int(SIZE)),
                byref(c_int(0)),
                byref(to_region),
                byref(receive),
            )
        elif not is_received:
            call("test", receive, byref(is_received), None)
    assert sink.raw == payload((rank - 1) % ranks)
    assert "libputlane-nccl.so" in Path("/proc/self/maps").read_text(), "collectives would not be taken"
