"""One rank of DDP on a transformer of GPT-2's size. Rank 0 prints the median step. Usage: step.py RANK RANKS FOLDER"""

import statistics
import sys
import time

import torch
import torch.distributed as dist

WORDS, WIDTH, LAYERS, HEADS = 50304, 768, 12, 12
BATCH, TOKENS = 4, 1024
WARM_UP, STEPS = 4, 11


def make_model() -> torch.nn.Module:
    layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True)
    embedding, head = torch.nn.Embedding(WORDS, WIDTH), torch.nn.Linear(WIDTH, WORDS, bias=False)
    embedding.weight = head.weight
    return torch.nn.Sequential(embedding, torch.nn.TransformerEncoder(layer, LAYERS), head)


def main() -> None:
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    dist.init_process_group("nccl", f"file://{folder}/group", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = torch.nn.parallel.DistributedDataParallel(make_model())
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    torch.manual_seed(1 + rank)
    tokens = torch.randint(WORDS, (BATCH, TOKENS + 1), device="cuda")
    seconds = []
    for _ in range(WARM_UP + STEPS):
        began = time.perf_counter()
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(
                model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
            )
        loss.backward()
        optimiser.step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    # A wrong byte in any gradient would have parted the replicas.
    total = torch.stack([weights.detach().double().sum() for weights in model.parameters()])
    totals = [torch.empty_like(total) for _ in range(ranks)]
    dist.all_gather(totals, total)
    if not all(torch.equal(other, total) for other in totals):
        sys.exit("the replicas differ")
    if rank == 0:
        print(f"{statistics.median(seconds[WARM_UP:]) * 1e3:.0f} ms, loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
