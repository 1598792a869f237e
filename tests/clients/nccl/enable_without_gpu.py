"""Checks `putlane.enable` where there is no NCCL."""

import ctypes
import mmap
import os
import tempfile

import putlane


def raises(expected: type[Exception], buffers: str) -> bool:
    before = dict(os.environ)
    try:
        putlane.enable(buffers)  # type: ignore[arg-type]
    except expected:
        return dict(os.environ) == before
    return False


def main() -> None:
    os.environ["NCCL_NET_PLUGIN"] = "ofi"
    assert not putlane.enable() and "NCCL_NET" not in os.environ
    del os.environ["NCCL_NET_PLUGIN"]
    os.environ["PUTLANE_DISABLE"] = "1"
    assert not putlane.enable() and "NCCL_NET" not in os.environ
    del os.environ["PUTLANE_DISABLE"]
    os.environ["PUTLANE_STAGING"] = "3"
    assert raises(ValueError, "auto")
    del os.environ["PUTLANE_STAGING"]
    assert raises(ValueError, "fast")
    # NCCL maps such a file for each communicator.
    with tempfile.NamedTemporaryFile(prefix="nccl-", dir="/dev/shm") as file:
        file.truncate(1)
        with mmap.mmap(file.fileno(), 1):
            assert raises(putlane.TooLateError, "auto")
    assert putlane.enable()
    assert os.environ["NCCL_NET"] == "putlane" and "PUTLANE_BUFFERS" not in os.environ
    # These are the two ways in which NCCL looks for the plugin.
    for name in (os.environ["NCCL_NET_PLUGIN"], "libnccl-net-putlane.so"):
        assert ctypes.CDLL(name).ncclNetPlugin_v11
    assert putlane.enable(rdma=True)
    assert putlane.enable("host") and os.environ["PUTLANE_BUFFERS"] == "host"


if __name__ == "__main__":
    main()
