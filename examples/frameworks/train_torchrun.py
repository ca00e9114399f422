"""torchrun: each rank has a DataLoader, and so a channel, of its own. There is nothing to name.

torchrun --nproc-per-node 2 train_torchrun.py
"""

import os
from typing import Any

import torch
import torch.distributed
from torch.utils.data import DistributedSampler
from toy_data import Images, image_classifier

import ringfeed.torch


def make_loader(loader_class: Any = ringfeed.torch.DataLoader, **options: Any) -> Any:
    dataset = Images()
    sampler = DistributedSampler(dataset)
    return loader_class(dataset, batch_size=8, sampler=sampler, num_workers=2, **options)


def train(loader: Any, device: str = "cpu") -> list[tuple[list[int], float]]:
    """Returns the samples and the loss of each step."""
    torch.manual_seed(torch.distributed.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(image_classifier().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    steps = []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps.append((batch["index"].tolist(), loss.item()))
    return steps


def main() -> list[tuple[list[int], float]]:
    device = "cpu"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    torch.distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    loader = make_loader(device=device)
    steps = train(loader, device)
    print(
        f"rank {os.environ['RANK']}: loss {steps[0][1]:.4f} to {steps[-1][1]:.4f}", loader.stats()
    )
    return steps


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
