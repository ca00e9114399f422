"""JAX, with no PyTorch: `ringfeed.Loader` delivers each batch to the device.

    python train_jax.py [--workers N] [--stop STEP] [--checkpoint FILE]

It resumes from FILE if that exists, and writes it when it stops.
"""

import argparse
import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np

import ringfeed

FEATURES = 1024
CLASSES = 4


class Points:
    """Each lies near its class's centre, with new noise whenever it is read."""

    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> dict[str, Any]:
        label = index % CLASSES
        point = np.random.normal(np.arange(FEATURES) % CLASSES == label)
        return {"point": point.astype("float32"), "label": np.int32(label)}


def train(workers: int, stop: int, checkpoint: Path | None) -> dict[str, Any]:
    import jax  # Here, so that the workers, which import this file, do without it.

    def loss_of(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
        scores = jax.nn.log_softmax(batch["point"] @ weights)
        return -(scores * jax.nn.one_hot(batch["label"], CLASSES)).sum(axis=1).mean()

    @jax.jit
    def update(weights: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        loss, gradient = jax.value_and_grad(loss_of)(weights, batch)
        return weights - 0.005 * gradient, loss

    loader = ringfeed.Loader(
        Points(),
        batch_size=16,
        shuffle=True,
        num_workers=workers,
        device="cuda:0" if jax.default_backend() == "gpu" else "host",
        multiprocessing_context="spawn",  # JAX runs threads, which makes fork unsafe.
        persistent_workers=True,
    )
    weights, losses = np.zeros((FEATURES, CLASSES), "float32"), []
    if checkpoint and checkpoint.exists():
        weights, losses, state = pickle.loads(checkpoint.read_bytes())
        loader.load_state_dict(state)

    with loader:
        while len(losses) < stop:
            for batch in loader:
                batch = {name: tensor.jax() for name, tensor in batch.items()}
                weights, loss = update(weights, batch)
                losses.append(float(loss))
                if len(losses) == stop:
                    break
        if checkpoint:
            checkpoint.write_bytes(pickle.dumps((np.asarray(weights), losses, loader.state_dict())))
    return {"losses": losses, **loader.stats()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--stop", type=int, default=12)
    parser.add_argument("--checkpoint", type=Path)
    print(json.dumps(train(**vars(parser.parse_args()))))
