"""What only a real GPU can show. `make gpu-check` runs these."""

import os

import numpy as np
import pytest
import torch
from helpers import PATIENCE
from torch_helpers import Samples, image

import ringfeed
from ringfeed.torch import DataLoader

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("RINGFEED_REQUIRE_GPU" not in os.environ, reason="`make gpu-check` runs it"),
]
SIZE = 1 << 20


def feed(count):
    """Yields DeviceTensors filled with 0, 1, 2..., from a pool so small that it reuses them."""
    with ringfeed.Receiver(device="cuda:0") as rx, ringfeed.Sender(rx.handle) as tx:
        for number in range(count):
            tx.send(np.full(SIZE, number, np.float32))
            yield rx.receive(PATIENCE)


@pytest.mark.parametrize("own_stream", [False, True])
def test_torch_kernels_that_are_queued_keep_their_buffer(own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else torch.cuda.default_stream()):
        means = []
        for tensor in map(torch.from_dlpack, feed(20)):
            torch.cuda._sleep(50_000_000)
            means.append(tensor.mean())
        assert [mean.item() for mean in means] == list(range(20))


def test_cupy_and_jax():
    cupy, jax = pytest.importorskip("cupy"), pytest.importorskip("jax")
    assert [float(cupy.from_dlpack(each).mean()) for each in feed(9)] == list(range(9))
    arrays = [each.jax() for each in feed(9)]
    assert [float(each.mean()) for each in arrays] == list(range(9))
    assert arrays[0].devices() == {jax.devices("gpu")[0]}


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_delivers_to_the_gpu_with_no_staging_copy(workers):
    loader = DataLoader(Samples(64, image), 8, num_workers=workers, device="cuda")
    batches = list(loader)
    assert all(tensor.is_cuda for batch in batches for tensor in batch)
    assert torch.cat([pixels.mean((1, 2, 3)) for pixels, _ in batches]).tolist() == list(range(64))
    assert loader.stats()["copied_bytes"] <= 64 * 8


def test_pinned_batches_survive_a_late_copy():
    moved = []
    for pixels, _ in DataLoader(Samples(256, image), 8, num_workers=2, pin_memory=True):
        assert pixels.is_pinned()
        torch.cuda._sleep(20_000_000)
        moved.append(pixels.to("cuda", non_blocking=True))
    assert torch.cat(moved).mean((1, 2, 3)).tolist() == list(range(256))


def test_an_outfeed_waits_for_the_kernels_that_write_its_tensors():
    with ringfeed.Receiver() as rx, ringfeed.Outfeed(rx.handle, "cuda:0") as out:
        with torch.cuda.stream(torch.cuda.Stream()):
            weights = torch.zeros(2, SIZE, device="cuda")
            torch.cuda._sleep(200_000_000)
            out.send({"weights": weights.add_(3), "transposed": weights.T})
        got = rx.receive(PATIENCE)
    assert (got["weights"].min(), got["transposed"].shape) == (3, (SIZE, 2))
