"""Accelerate: `prepare` and `skip_first_batches` build new loaders, and those are switched too.

    python train_accelerate.py [FOLDER [STEP]]

It keeps a checkpoint of each step in FOLDER, and resumes from that of STEP.
"""

import sys
import tempfile

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from toy_data import Images, image_classifier

import ringfeed.torch


def train(folder: str, step: int = 0, dispatch_batches: bool = False) -> list[float]:
    set_seed(0)
    config = DataLoaderConfiguration(dispatch_batches=dispatch_batches, use_seedable_sampler=True)
    accelerator = Accelerator(cpu=True, dataloader_config=config)
    model = image_classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loader = torch.utils.data.DataLoader(Images(), batch_size=16, shuffle=True, num_workers=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if step:
        accelerator.load_state(f"{folder}/{step}")

    losses = []
    for epoch in range(step // len(loader), 2):
        loader.set_epoch(epoch)
        done = step % len(loader)
        for batch in accelerator.skip_first_batches(loader, done) if done else loader:
            loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            losses.append(loss.item())
            step += 1
            accelerator.save_state(f"{folder}/{step}")
    return losses


def main(folder: str | None = None, step: str = "0") -> list[float]:
    ringfeed.torch.install()
    with tempfile.TemporaryDirectory() as scratch:
        losses = train(folder or scratch, int(step))
    print(f"loss {losses[0]:.4f} to {losses[-1]:.4f}", ringfeed.torch.stats())
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
