"""timm: `create_loader`, with its augmentations, fast collation and prefetcher.

    python train_timm.py [FOLDER [EPOCH]]

It keeps a checkpoint of each epoch in FOLDER, and resumes from that of EPOCH.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import timm
import timm.data
import timm.models
import timm.utils
import torch
from torchvision.transforms.functional import to_pil_image
from toy_data import CLASSES, Images

import ringfeed.torch


def write_images(root: Path) -> None:
    for index in range(32):
        sample = Images()[index]
        path = root / str(sample["label"]) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        to_pil_image(sample["image"]).save(path)


def train(folder: str, resume: int | None = None, **loader_options: Any) -> list[float]:
    timm.utils.random_seed(0)
    write_images(Path(folder, "images"))
    loader = timm.data.create_loader(
        timm.data.ImageDataset(f"{folder}/images"),
        input_size=(3, 48, 48),
        batch_size=8,
        is_training=True,
        auto_augment="rand-m5",
        re_prob=0.25,
        num_workers=2,
        device=torch.device("cpu"),
        **loader_options,
    )
    model = timm.create_model("test_resnet", num_classes=CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    first = 0
    if resume is not None:
        first = timm.models.resume_checkpoint(model, f"{folder}/{resume}.pt", optimizer)

    losses = []
    for epoch in range(first, 2):
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        state = {"state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({"version": 2, "epoch": epoch, **state}, f"{folder}/{epoch}.pt")
    return losses


def main(folder: str | None = None, resume: str | None = None) -> list[float]:
    ringfeed.torch.install()
    with tempfile.TemporaryDirectory() as scratch:
        losses = train(folder or scratch, None if resume is None else int(resume))
    print(f"loss {losses[0]:.4f} to {losses[-1]:.4f}", ringfeed.torch.stats())
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
