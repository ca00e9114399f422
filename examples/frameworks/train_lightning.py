"""Lightning: one line switches the loaders that a program has already.

    python train_lightning.py [--resumable] [--devices N] [--folder DIR] [--resume CHECKPOINT]

With --resumable it uses ringfeed's own DataLoader, which goes on in mid-epoch.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from toy_data import Images, image_classifier

import ringfeed.torch


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = image_classifier()
        self.steps: list[tuple[list[int], float]] = []

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.model(batch["image"]), batch["label"])
        self.steps.append((batch["index"].tolist(), loss.item()))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def train(
    folder: Path,
    resume: Path | None = None,
    resumable: bool = False,
    devices: int = 1,
    persistent_workers: bool = False,
    num_workers: int | str = 2,
    **trainer_options: Any,
) -> list[tuple[list[int], float]]:
    """Returns the samples and the loss of each step. An epoch has four."""
    lightning.seed_everything(0, verbose=False)
    options = {"batch_size": 16 // devices, "shuffle": True, "num_workers": num_workers}
    options["persistent_workers"] = persistent_workers
    callbacks: list[lightning.Callback] = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1),
        ModelCheckpoint(folder, "{epoch}", every_n_epochs=1, save_top_k=-1),
    ]
    if resumable:
        loader = ringfeed.torch.DataLoader(Images(), **options)
    else:
        loader = torch.utils.data.DataLoader(Images(), **options)
    trainer = lightning.Trainer(
        max_epochs=3,
        accelerator="cpu",
        devices=devices,
        callbacks=callbacks,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **trainer_options,
    )
    model = Classifier()
    trainer.fit(model, loader, ckpt_path=resume)
    return model.steps


def main(arguments: list[str] | None = None) -> list[tuple[list[int], float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resumable", action="store_true")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="where to keep checkpoints")
    parser.add_argument("--resume", type=Path)
    options = parser.parse_args(arguments)

    ringfeed.torch.install()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        steps = train(folder, options.resume, options.resumable, options.devices)
    print(f"loss {steps[0][1]:.4f} to {steps[-1][1]:.4f}", ringfeed.torch.stats())
    return steps


if __name__ == "__main__":
    main()
