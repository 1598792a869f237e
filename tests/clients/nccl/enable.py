"""One rank that enables putlane from Python, after importing PyTorch. Usage: enable.py RANK RANKS FOLDER"""

import sys

import torch
import torch.distributed as dist

import putlane


def main() -> None:
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    assert putlane.enable()
    for group in range(2):
        dist.init_process_group("nccl", f"file://{folder}/group-{group}", rank=rank, world_size=ranks)
        numbers = torch.arange(1 << 18, device="cuda")
        total = numbers + rank
        dist.all_reduce(total)
        assert torch.equal(total, numbers * ranks + sum(range(ranks)))
        assert putlane.enable(), "asking again for the same is never too late"
        # Without PyTorch's word for it, as in a JAX program, NCCL's own files must give it away.
        hidden = sys.modules.pop("torch.distributed")
        try:
            putlane.enable("gpu")
        except putlane.TooLateError:
            print("it was too late")
        sys.modules["torch.distributed"] = hidden
        dist.destroy_process_group()
    print("every word was right")


if __name__ == "__main__":
    main()
