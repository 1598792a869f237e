"""One rank of `putlane bench --steps`, which writes its figures to FOLDER/RANK.json."""

from __future__ import annotations

import argparse
import gc
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

WORDS, WIDTH, LAYERS, HEADS = 50304, 768, 12, 12
BATCH, TOKENS = 4, 1024
# The all-to-all routes this many tokens from each rank, in each of its layers.
ROUTED_TOKENS, ROUTED_LAYERS = 8192, 4
SMALL_COUNT, SMALL_BYTES = 64, 256 << 10
# Decoding has Llama 3 8B's shape. Its layers take turns among a few sets of weights, each larger than any GPU's cache.
DECODED_WIDTH, DECODED_INNER, DECODED_LAYERS, DECODED_WEIGHTS, DECODED_BATCH = 4096, 14336, 32, 2, 8
MIB = 1 << 20

Figure = dict[str, "float | None"]


@dataclass(frozen=True)
class Plan:
    warm_up: int
    steps: int
    # The rank's card, if it is on a capped link.
    card: str | None

    def bytes_sent(self) -> int:
        """What the card has sent so far, by the kernel's count."""
        rows = (line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
        return sum(int(counts.split()[8]) for name, counts in rows if name.strip() == self.card)


def require(is_right: bool, complaint: str) -> None:
    if not is_right:
        sys.exit(complaint)


def time_steps(step: Callable[[], object], plan: Plan) -> Figure:
    """The median step, and the cores that threads other than this one keep busy meanwhile."""
    for _ in range(plan.warm_up):
        step()
    torch.cuda.synchronize()
    sent_before = plan.bytes_sent()
    seconds, cpu_before = [], time.process_time() - time.thread_time()
    for _ in range(plan.steps):
        began = time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    cores = (time.process_time() - time.thread_time() - cpu_before) / sum(seconds)
    sent = (plan.bytes_sent() - sent_before) / plan.steps if plan.card else None
    return {
        "milliseconds": statistics.median(seconds) * 1e3,
        "cores": cores,
        "loss": None,
        "card_bytes": sent,
    }


def make_model() -> torch.nn.Sequential:
    """A transformer of GPT-2's size, the same on every rank.

    It has GPT-2's GELU and tied embedding. ReLU's dead units, and the words that a batch lacks, would otherwise
    have gradients of zero, which would flatter compression.
    """
    torch.manual_seed(0)
    with torch.device("cuda"):
        layers = [
            torch.nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, dropout=0.0, activation="gelu", batch_first=True
            )
            for _ in range(LAYERS)
        ]
        embedding, head = torch.nn.Embedding(WORDS, WIDTH), torch.nn.Linear(WIDTH, WORDS, bias=False)
    embedding.weight = head.weight
    return torch.nn.Sequential(embedding, *layers, head)


def train(model: torch.nn.Module, plan: Plan) -> Figure:
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    torch.manual_seed(1 + dist.get_rank())
    tokens = torch.randint(WORDS, (BATCH, TOKENS + 1), device="cuda")
    losses = []

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            scores = model(tokens[:, :-1]).flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(scores, tokens[:, 1:].flatten())
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())

    figure = time_steps(step, plan)
    require(losses[-1] < losses[0], "the model did not learn")
    return {**figure, "loss": losses[-1].item()}


def fingerprint(model: torch.nn.Module) -> torch.Tensor:
    """A hash of each parameter's bits: the sum of its 16-bit parts, each times a random number of its own."""
    torch.manual_seed(0)
    parts = (weights.detach().view(torch.int16).long() for weights in model.parameters())
    return torch.stack([(bits * torch.randint_like(bits, 1, 1 << 30)).sum() for bits in parts])


def ddp(parameters: torch.dtype, plan: Plan) -> Figure:
    # The replicas start equal, and broadcasting them would cost a slow link as much as a step.
    model = torch.nn.parallel.DistributedDataParallel(make_model().to(parameters), init_sync=False)
    figure = train(model, plan)
    # A wrong byte in any gradient would have parted the replicas.
    ours = fingerprint(model)
    everyone = [torch.empty_like(ours) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, ours)
    require(all(torch.equal(theirs, ours) for theirs in everyone), "the replicas differ")
    return figure


def fsdp2(reduced: torch.dtype, plan: Plan) -> Figure:
    model, policy = make_model(), MixedPrecisionPolicy(torch.bfloat16, reduced)
    for module in [*list(model)[1:-1], model]:
        fully_shard(module, mp_policy=policy)
    return train(model, plan)


def all_to_all(plan: Plan) -> Figure:
    """Sends tokens to experts and back, as a mixture of experts does. Higher ranks are more popular."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sent = [ROUTED_TOKENS * 2 * (expert + 1) // (ranks * (ranks + 1)) for expert in range(ranks)]
    received = [sent[rank]] * ranks
    torch.manual_seed(rank)
    tokens = torch.randint(1 << 30, (sum(sent), WIDTH), dtype=torch.int32, device="cuda")
    routed, current = tokens.new_empty(sum(received), WIDTH), tokens.clone()

    def step() -> None:
        for _ in range(ROUTED_LAYERS):
            dist.all_to_all_single(routed, current, received, sent)
            dist.all_to_all_single(current, routed.add_(rank + 1), sent, received)

    figure = time_steps(step, plan)
    experts = torch.arange(1, ranks + 1).repeat_interleave(torch.tensor(sent)).to(tokens)
    expected = tokens + experts[:, None] * ROUTED_LAYERS * (plan.warm_up + plan.steps)
    require(torch.equal(current, expected), "the all-to-all gave wrong data")
    return figure


def small_all_reduces(plan: Plan) -> Figure:
    """Replays a graph of short all-reduces, as tensor-parallel inference does."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # Random bytes cannot shrink on the way. Their sums wrap around, here as in NCCL.
    torch.manual_seed(0)
    noise = torch.randint(256, (SMALL_COUNT * SMALL_BYTES,), dtype=torch.uint8, device="cuda")
    numbers = noise.view(torch.int32)
    sums, graph = numbers.clone(), torch.cuda.CUDAGraph()
    dist.all_reduce(sums.chunk(SMALL_COUNT)[0])
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        torch.add(numbers.add_(1), rank, out=sums)
        for part in sums.chunk(SMALL_COUNT):
            dist.all_reduce(part)
    figure = time_steps(graph.replay, plan)
    require(torch.equal(sums, numbers * ranks + sum(range(ranks))), "the all-reduces gave wrong data")
    # NCCL does not end a communicator while a graph holds it.
    graph.reset()
    return figure


def decoding(plan: Plan) -> Figure:
    """Replays a graph of one token's products in a tensor-parallel model, with two all-reduces a layer."""
    ranks, width = dist.get_world_size(), DECODED_WIDTH
    torch.manual_seed(0)
    token = torch.randn(DECODED_BATCH, width, dtype=torch.bfloat16, device="cuda")
    torch.manual_seed(1 + dist.get_rank())

    def weights(outputs: int, inputs: int) -> torch.Tensor:
        return token.new_empty(outputs, inputs).normal_(std=0.5 / inputs**0.5)

    # Attention and the gated block each widen the state, and project a part of that back.
    shapes = [(3 * width // 2, width), (2 * DECODED_INNER, DECODED_INNER)] * DECODED_WEIGHTS
    blocks = [(weights(wide // ranks, width), weights(width, kept // ranks)) for wide, kept in shapes]

    def decode(reduce: Callable[[torch.Tensor], object]) -> torch.Tensor:
        state = token
        for index in range(2 * DECODED_LAYERS):
            widening, projection = blocks[index % len(blocks)]
            wide = torch.nn.functional.rms_norm(state, [width]) @ widening.T
            partial = wide[:, : projection.shape[1]] @ projection.T
            reduce(partial)
            state = state + partial
        return state

    def gather_and_add(partial: torch.Tensor) -> None:
        partials = partial.new_empty(ranks, *partial.shape)
        dist.all_gather_into_tensor(partials, partial)
        partial.copy_(partials.float().sum(0))

    expected, graph = decode(gather_and_add).float(), torch.cuda.CUDAGraph()
    decode(dist.all_reduce)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        state = decode(dist.all_reduce)
    figure = time_steps(graph.replay, plan)
    require((state - expected).norm() < 0.05 * expected.norm(), "decoding gave a wrong state")
    graph.reset()
    return figure


def resources() -> tuple[float, int]:
    """The MiB of GPU memory for each rank that PyTorch's allocator does not hold, and this rank's descriptors."""
    torch.cuda.empty_cache()
    held = torch.ones(2, dtype=torch.int64, device="cuda")
    everyone = held.new_empty(dist.get_world_size(), 2)
    held[0] = torch.cuda.memory_reserved()
    dist.all_gather_into_tensor(everyone, held)
    sharing = everyone[torch.cuda.current_device() :: torch.cuda.device_count()]
    reserved, sharers = sharing.cpu().sum(0).tolist()
    free, total = torch.cuda.mem_get_info()
    dist.barrier()
    return (total - free - reserved) / sharers / MIB, len(os.listdir("/proc/self/fd"))


def costs() -> dict[str, float]:
    """What the job holds, and what one more process group adds once it has all-reduced and exchanged."""
    memory, descriptors = resources()
    group, data = dist.new_group(), torch.ones(dist.get_world_size() * 16 * MIB, device="cuda")
    # NCCL connects for an algorithm at its first use, and chooses it by the size.
    for count in (4**power for power in range(13)):
        dist.all_reduce(data[:count], group=group)
    dist.all_to_all_single(torch.empty_like(data), data, group=group)
    del data
    memory_after, descriptors_after = resources()
    return {
        "gpu_mib": memory,
        "group_gpu_mib": memory_after - memory,
        "group_descriptors": descriptors_after - descriptors,
    }


WORKLOADS: dict[str, Callable[[Plan], Figure]] = {
    "ddp": lambda plan: ddp(torch.float32, plan),
    "fsdp2": lambda plan: fsdp2(torch.float32, plan),
    "ddp-bf16": lambda plan: ddp(torch.bfloat16, plan),
    "fsdp2-bf16": lambda plan: fsdp2(torch.bfloat16, plan),
    "all-to-all": all_to_all,
    "small-all-reduces": small_all_reduces,
    "decoding": decoding,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for number in ("rank", "ranks", "warm_up", "steps"):
        parser.add_argument(number, type=int)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--card")
    given = parser.parse_args()
    rank, folder, plan = given.rank, given.folder, Plan(given.warm_up, given.steps, given.card)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    # The ranks meet through a file, which they all see from any network namespace.
    dist.init_process_group("nccl", f"file://{folder}/group", rank=rank, world_size=given.ranks)
    # This makes the communicator here, and not in the middle of the first backward pass.
    dist.all_reduce(torch.ones(1, device="cuda"))
    figures = []
    for name in given.workloads:
        figures.append(WORKLOADS[name](plan))
        # Ranks may share a GPU, which has no room for the models of every workload.
        gc.collect()
        torch.cuda.empty_cache()
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    runs_on = f"PyTorch {torch.__version__} with NCCL {nccl} on {torch.cuda.get_device_name()}"
    (folder / f"{rank}.json").write_text(
        json.dumps({"runs_on": runs_on, "figures": figures, "costs": None if plan.card else costs()})
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
