"""torchrun: each model is split over two ranks, which need the same batches and make them once.

    torchrun --nproc-per-node 4 train_model_parallel.py

Ranks 0 and 1 hold one replica of the model, and ranks 2 and 3 the next. The sampler's rank is that
of the replica, so a replica's ranks share their batches, and different replicas get different ones.
"""

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler
from toy_data import CLASSES, Images

import ringfeed.torch

PARTS, EPOCHS, RATE = 2, 2, 0.02


def make_loader(replica: int, replicas: int) -> ringfeed.torch.DataLoader:
    dataset = Images(256)
    return ringfeed.torch.DataLoader(
        dataset,
        batch_size=8,
        sampler=DistributedSampler(dataset, num_replicas=replicas, rank=replica),
        num_workers="auto",
        shared=True,
        generator=torch.Generator().manual_seed(0),
    )


def train(loader: ringfeed.torch.DataLoader) -> list[tuple[list[int], float, float]]:
    """Returns the samples, the sum of their pixels and the loss of each step."""
    ranks = torch.arange(dist.get_world_size()).view(-1, PARTS)
    same_replica, _ = dist.new_subgroups_by_enumeration(ranks.tolist())
    same_part, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist())
    torch.manual_seed(dist.get_rank() % PARTS)
    # Each part has its own hidden units, and the model's output is the sum of the parts' outputs.
    part = torch.nn.Sequential(
        torch.nn.Flatten(),
        torch.nn.Linear(3 * 32 * 32, 16),
        torch.nn.Tanh(),
        torch.nn.Linear(16, CLASSES),
    )
    steps = []
    for epoch in range(EPOCHS):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            output = part(batch["image"])
            dist.all_reduce(output.data, group=same_replica)
            loss = torch.nn.functional.cross_entropy(output, batch["label"])
            part.zero_grad()
            loss.backward()
            for weights in part.parameters():
                dist.all_reduce(weights.grad, group=same_part)
                weights.data -= RATE * weights.grad / len(ranks)
            steps.append((batch["index"].tolist(), batch["image"].sum().item(), loss.item()))
    return steps


def main() -> tuple[list[tuple[list[int], float, float]], int]:
    """Returns the steps, and how many batches came from the replica's other rank."""
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    if size % PARTS:
        raise SystemExit(f"The number of ranks must be a multiple of {PARTS}.")
    loader = make_loader(rank // PARTS, size // PARTS)
    steps, taken = train(loader), loader.stats()["shared_batches"]
    print(
        f"rank {rank}: loss {steps[0][-1]:.4f} to {steps[-1][-1]:.4f}, "
        f"{taken} of {len(steps)} batches from the other rank"
    )
    dist.destroy_process_group()
    return steps, taken


if __name__ == "__main__":
    main()
