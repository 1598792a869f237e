"""One rank of a DDP training loop that prints its losses exactly. Usage: ddp.py RANK RANKS FOLDER"""

import sys

import torch
import torch.distributed as dist


def train(rank: int) -> list[str]:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 16)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda())
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(1 + rank)
    inputs = torch.randn(64, 512).cuda()
    losses = []
    for _ in range(12):
        optimiser.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :16])
        loss.backward()
        optimiser.step()
        losses.append(repr(loss.item()))
    return losses


def main() -> None:
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    # NCCL unloads the plugin with its last communicator, and has to find it again for the second group.
    for group in range(2):
        dist.init_process_group("nccl", f"file://{folder}/group-{group}", rank=rank, world_size=ranks)
        print("losses", *train(rank), flush=True)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
