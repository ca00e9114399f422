"""Small made-up datasets, so that the examples download nothing."""

from typing import Any

import torch
from torch.utils.data import Dataset

CLASSES = 4
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(59))]


class Images(Dataset):
    """Each has a bright band whose place is its class, and new noise whenever it is read."""

    SAMPLE_BYTES = 3 * 32 * 32 * 4

    def __init__(self, count: int = 64) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        label = index % CLASSES
        image = torch.rand(3, 32, 32) / 2
        image[:, 8 * label : 8 * label + 8] += 0.5
        return {"index": index, "image": image, "label": label}


def image_classifier() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 4, stride=4),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
        torch.nn.Linear(4 * 8 * 8, CLASSES),
    )


def sentences(count: int = 48) -> list[dict[str, Any]]:
    """Token ids of varying lengths."""
    return [
        {"input_ids": [5 + (n % 2) * 20 + k % 20 for k in range(3 + n * 7 % 23)], "labels": n % 2}
        for n in range(count)
    ]
