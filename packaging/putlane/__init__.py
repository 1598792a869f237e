"""Makes NCCL use putlane in a process that `putlane run` cannot start, such as a notebook or a Ray actor."""

from __future__ import annotations

import ctypes
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Literal

from ._command import PROGRAM, TREE, main

__all__ = ["TooLateError", "enable", "main"]

_FLAGS = {"auto": [], "host": ["--host"], "gpu": ["--gpu"]}
_COLLECTIVES = "libputlane-nccl.so"


class TooLateError(RuntimeError):
    """NCCL has already chosen its network in this process."""


def enable(buffers: Literal["auto", "host", "gpu"] = "auto", *, rdma: bool = False) -> bool:
    """Does what `putlane run` does, for this process and those that it starts.

    Call it on every rank, before the first process group or communicator is made.
    "host", "gpu" and `rdma` stand for `--host`, `--gpu` and `--rdma`. It returns False where `putlane run` leaves NCCL
    its own network. Collectives run as putlane's kernels only if NCCL has not been loaded yet, so call it before
    importing PyTorch; one line says so if that is too late. It raises TooLateError if NCCL is already running without these settings, and
    ValueError for a bad setting.
    """
    settings = _settings_of_run(buffers, rdma)
    # The loader read these when the process started, so they count only for children.
    changes = [name for name, value in settings.items() if os.environ.get(name) != value]
    if set(changes) - {"LD_LIBRARY_PATH", "LD_PRELOAD"} and _nccl_has_started():
        raise TooLateError(
            "NCCL has already chosen its network. Call putlane.enable() before init_process_group; "
            "in a notebook, restart the kernel first"
        )
    # With its own network, NCCL is given nothing but the preloaded library.
    has_network = bool(set(settings) - {"LD_PRELOAD"})
    if has_network:
        # Where the settings give the plugin's name and not its path, NCCL's search now finds the loaded file.
        ctypes.CDLL(str(TREE / "lib" / "libnccl-net-putlane.so"))
    if "LD_PRELOAD" in settings:
        _load_collectives()
    os.environ.update(settings)
    return has_network


def _load_collectives() -> None:
    """Stands in front of NCCL for the libraries that are loaded from now on."""
    if _is_loaded(_COLLECTIVES):
        return
    if _is_loaded("libnccl.so.2"):
        reason = "it was loaded first; call putlane.enable() before importing PyTorch, or use `putlane run`"
    elif "jax" in sys.modules:
        reason = "JAX opens it by a way that only `putlane run` reaches"
    else:
        ctypes.CDLL(str(TREE / "lib" / _COLLECTIVES), ctypes.RTLD_GLOBAL)
        return
    print(f"putlane: NCCL runs all collectives in this process, because {reason}", file=sys.stderr)


def _is_loaded(soname: str) -> bool:
    try:
        ctypes.CDLL(soname, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _settings_of_run(buffers: str, rdma: bool) -> dict[str, str]:
    if buffers not in _FLAGS:
        raise ValueError(f"buffers takes 'auto', 'host' or 'gpu', not {buffers!r}")
    flags = _FLAGS[buffers] + (["--rdma"] if rdma else [])
    run = subprocess.run([str(PROGRAM), "run", *flags, "--print"], capture_output=True, check=False)
    if run.returncode != 0:
        raise ValueError(os.fsdecode(run.stderr).strip())
    print(os.fsdecode(run.stderr), end="", file=sys.stderr)
    assignments = (word.partition("=") for word in shlex.split(os.fsdecode(run.stdout)))
    return {name: value for name, sign, value in assignments if sign}


def _nccl_has_started() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        # PyTorch may not have made its communicator yet, but other ranks may have made theirs.
        if "nccl" in str(distributed.get_backend_config()):
            return True
    # Whoever makes a communicator, NCCL maps files of this name for it.
    return b"/dev/shm/nccl-" in Path("/proc/self/maps").read_bytes()
