"""Ray Train: a Ray Data pipeline on one node feeds two trainers on another.

python train_ray.py
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import ray.data
import ray.train
import ray.train.torch
import torch
from local_cluster import two_nodes

import ringfeed.ray

ROWS = 512
FEATURES = 256


def featurise(batch: dict[str, Any]) -> dict[str, Any]:
    x = np.sin(np.outer(batch["id"], np.arange(FEATURES))).astype("float32")
    return {"id": batch["id"], "x": x, "y": x[:, :4].sum(axis=1, keepdims=True)}


def train_loop(config: dict[str, Any]) -> None:
    shard = ray.train.get_dataset_shard("train")
    batches = ringfeed.ray.iter_torch_batches(shard, batch_size=32)
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(torch.nn.Linear(FEATURES, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    epochs = []
    for _ in range(2):
        rows, losses = [], []
        for batch in batches:
            loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rows += batch["id"].tolist()
            losses.append(loss.item())
        epochs.append({"rows": rows, "loss": sum(losses) / len(losses)})
    report = {"epochs": epochs, "ring_bytes": batches.stats()["ring_bytes"]}
    torch.save(report, Path(config["folder"], f"{ray.train.get_context().get_world_rank()}.pt"))


def train(folder: str) -> list[dict[str, Any]]:
    """Returns each rank's report."""
    ray.train.torch.TorchTrainer(
        train_loop,
        train_loop_config={"folder": folder},
        datasets={"train": ray.data.range(ROWS, override_num_blocks=8).map_batches(featurise)},
        scaling_config=ray.train.ScalingConfig(
            num_workers=2, resources_per_worker={"CPU": 0, "trainer": 1}
        ),
        run_config=ray.train.RunConfig(storage_path=folder),
    ).fit()
    return [torch.load(Path(folder, f"{rank}.pt")) for rank in range(2)]


if __name__ == "__main__":
    with two_nodes(), tempfile.TemporaryDirectory() as folder:
        for rank, report in enumerate(train(folder)):
            losses = [round(epoch["loss"], 4) for epoch in report["epochs"]]
            print(f"rank {rank}: losses {losses}, {report['ring_bytes']} bytes through ringfeed")
