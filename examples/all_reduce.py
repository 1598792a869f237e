"""Two PyTorch process groups in turn, each with a checked all-reduce. Start it with torchrun; one GPU is enough."""

import os

import torch
import torch.distributed as dist


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # NCCL then takes each rank for a machine, as it does containers, and uses its network between them.
    os.environ.setdefault("NCCL_HOSTID", f"rank-{rank}")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    store, _, _ = next(dist.rendezvous("env://"))
    for group in range(2):
        # A second group must not read the keys that the first one left.
        dist.init_process_group(
            "nccl", store=dist.PrefixStore(str(group), store), rank=rank, world_size=ranks
        )
        numbers = torch.arange(1 << 20, device="cuda")
        total = numbers + rank
        dist.all_reduce(total)
        assert torch.equal(total, numbers * ranks + sum(range(ranks)))
        print(f"rank {rank}, group {group}: the sum is right", flush=True)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
