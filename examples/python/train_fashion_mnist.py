"""Trains a small network on Fashion-MNIST with torch's loader and with ringfeed's.

The two reach the same loss, bit for bit, random flips included.
"""

import argparse
import gzip
import random
import sys
import time
from pathlib import Path

import torch
from torch import nn

import ringfeed.torch


class FashionMnist(torch.utils.data.Dataset):
    def __init__(self, folder: Path, samples: int) -> None:
        def read(name: str, header: int) -> torch.Tensor:
            data = gzip.decompress((folder / f"train-{name}-ubyte.gz").read_bytes())
            return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

        self.images = read("images-idx3", 16).view(-1, 28, 28)[:samples] / 255
        self.labels = read("labels-idx1", 8).tolist()[:samples]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = self.images[index]
        return image.flip(1) if random.random() < 0.5 else image, self.labels[index]


def train(name: str, loader: torch.utils.data.DataLoader, epochs: int) -> float:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    start, steps = time.perf_counter(), 0
    for _ in range(epochs):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps += 1
    seconds = time.perf_counter() - start
    print(
        f"{name:9} {seconds:5.1f} s {steps / seconds:6.0f} steps/s   loss {loss.item()!r}",
        flush=True,
    )
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--samples", type=int, default=60_000)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    try:
        dataset = FashionMnist(options.data, options.samples)
    except OSError as error:
        sys.exit(f"{error}; install Debian's dataset-fashion-mnist, or give --data")

    torch.set_num_threads(1)
    classes = {"torch": torch.utils.data.DataLoader, "ringfeed": ringfeed.torch.DataLoader}
    losses = {
        train(name, make(dataset, 64, shuffle=True, num_workers=options.workers), options.epochs)
        for name, make in classes.items()
    }
    if len(losses) != 1:
        sys.exit("The losses differ.")
    moved = ringfeed.torch.stats()["ring_bytes"]
    print(f"The losses are equal. {moved:,} bytes went through the ring.")


if __name__ == "__main__":
    main()
