"""Training steps of ResNet-50, fed by a loader or by one batch that is on the device already."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from bench.cases import Reading
from bench.isolation import isolated
from bench.loaders.contenders import Contender
from bench.loaders.workloads import Workload

CLASSES = 1000
STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # The width and the number of blocks.
TIME_LIMIT = 120


def _convolution(before: int, after: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)
    )


class _Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            _convolution(before, width, 1),
            nn.ReLU(),
            _convolution(width, width, 3, stride),
            nn.ReLU(),
            _convolution(width, 4 * width, 1),
        )
        keeps_shape = before == 4 * width
        self.shortcut = nn.Identity() if keeps_shape else _convolution(before, 4 * width, 1, stride)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.main(features) + self.shortcut(features))


def resnet50() -> nn.Module:
    """Written out, as a machine with no network may lack torchvision."""
    layers, channels = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, (width, blocks) in enumerate(STAGES):
        for block in range(blocks):
            layers.append(_Bottleneck(channels, width, 2 if stage and not block else 1))
            channels = 4 * width
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)
    )


def resident(device: str, work: Workload, _: int) -> Iterator[Any]:
    """With this the device never waits, so the rest can be no faster."""
    return itertools.repeat([each.to(device) for each in work.load(list(range(work.batch_size)))])


def time_training(contender: Contender, work: Workload, workers: int, device: str) -> Reading:
    def trial() -> Reading:
        torch.set_num_threads(1)
        batches = contender(work, workers)
        model = resnet50().to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

        def train(steps: int) -> float:
            for images, labels in itertools.islice(batches, steps):
                loss = nn.functional.cross_entropy(model(images), labels % CLASSES)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            loss.item()  # It waits for the device.
            return time.perf_counter()

        start = train(work.batches // 2)  # Long enough for the blocks to have been pinned.
        return {"rate": work.batches / (train(work.batches) - start)}

    return isolated(trial, time_limit=TIME_LIMIT)
