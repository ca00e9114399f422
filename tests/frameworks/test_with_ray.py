"""ringfeed.ray, on a cluster of two nodes. Functions that Ray ships are local, to go by value."""

import itertools
import os
import signal
import time

import numpy as np
import pytest

import ringfeed

ray = pytest.importorskip("ray", reason="Ray is not installed")
pytest.importorskip("ray.data", reason="Ray's `data` extra is not installed")

from local_cluster import two_nodes  # noqa: E402

import ringfeed.ray  # noqa: E402

pytestmark = pytest.mark.timeout(600)

ROWS = 400
WIDTH = 1024


@pytest.fixture(scope="module")
def dataset():
    def widen(batch):
        node = ray.get_runtime_context().get_node_id()
        x = np.repeat(batch["id"][:, None], WIDTH, axis=1).astype("float32")
        return {"id": batch["id"], "x": x, "node": np.array([node] * len(x))}

    with two_nodes():
        yield ray.data.range(ROWS, override_num_blocks=4).map_batches(widen)


def spied(dataset):
    """A shard whose batches also say where the feeder is."""

    class Spied:
        def iter_batches(self, fail_at=None, **options):
            where = os.getpid(), ray.get_runtime_context().get_node_id()
            for number, batch in enumerate(dataset.iter_batches(**options)):
                if number == fail_at:
                    raise KeyError("no such column")
                yield {**batch, "feeder": where}

    return Spied()


def rows_of(batches):
    return sorted(row for batch in batches for row in batch["id"].tolist())


def await_exit(pid):
    give_up = time.monotonic() + 60
    while os.path.exists(f"/proc/{pid}/fd/0"):
        assert time.monotonic() < give_up, "the feeder is still running"
        time.sleep(0.05)


def test_every_row_arrives_once_and_a_lost_feeder_is_an_error(dataset):
    here = ray.get_runtime_context().get_node_id()
    with ringfeed.ray.iter_batches(spied(dataset), batch_size=16) as batches:
        epoch = list(batches)
        assert rows_of(epoch) == list(range(ROWS))
        assert all((batch["x"] == batch["id"][:, None]).all() for batch in epoch)
        assert batches.stats()["ring_bytes"] >= ROWS * WIDTH * 4
        ((pid, node),) = {batch["feeder"] for batch in epoch}
        assert pid != os.getpid() and node == here
        assert here not in {made_on for batch in epoch for made_on in batch["node"]}

        iterator = iter(batches)
        assert next(iterator)["feeder"][0] == pid
        os.kill(pid, signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(ringfeed.SenderDied, match="feeder on node .* was lost"):
                list(iterator)


@pytest.mark.slow
def test_an_abandoned_epoch_leaves_nothing_in_the_next(dataset):
    (shard,) = dataset.streaming_split(1)
    batches = ringfeed.ray.iter_batches(spied(shard), batch_size=16)
    abandoned = iter(batches)
    pid, _ = next(abandoned)["feeder"]
    assert rows_of(batches) == list(range(ROWS))
    with pytest.raises(ringfeed.Stopped, match="a later iter"):
        next(abandoned)
    assert len(list(itertools.islice(batches, 2))) == 2
    assert rows_of(batches) == list(range(ROWS))

    os.kill(pid, signal.SIGKILL)
    await_exit(pid)
    with pytest.raises(ringfeed.SenderDied, match="was lost"):
        iter(batches)
    epoch = list(batches)
    assert rows_of(epoch) == list(range(ROWS))
    batches.close()
    await_exit(epoch[0]["feeder"][0])


@pytest.mark.slow
def test_an_error_in_the_feeder_follows_its_batches_and_dropping_ends_it(dataset):
    iterator = iter(ringfeed.ray.iter_batches(spied(dataset), batch_size=16, fail_at=2))
    assert len(list(itertools.islice(iterator, 2))) == 2
    with pytest.raises(KeyError, match="no such column"):
        next(iterator)

    iterator = iter(ringfeed.ray.iter_batches(spied(dataset), batch_size=16))
    pid, _ = next(iterator)["feeder"]
    del iterator
    await_exit(pid)


@pytest.mark.slow
def test_bad_arguments_are_named(dataset):
    with pytest.raises(TypeError, match="get_dataset_shard"):
        ringfeed.ray.iter_batches(None)
    with pytest.raises(ValueError, match="depth is -1"):
        ringfeed.ray.iter_batches(dataset, depth=-1)
    with pytest.raises(ringfeed.Error, match="raise start_timeout"):
        iter(ringfeed.ray.iter_batches(dataset, start_timeout=0))


@pytest.mark.slow
def test_torch_batches_are_those_of_ray_also_through_a_drain(dataset):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    fixed = dataset.select_columns(["id", "x"]).repartition(1).materialize()
    options = {"batch_size": 48, "drop_last": True, "dtypes": torch.float64}
    with ringfeed.ray.iter_torch_batches(fixed, device="host", **options) as batches:
        expected = list(fixed.iter_torch_batches(**options))
        torch.testing.assert_close(list(batches), expected, rtol=0, atol=0)
        assert batches.stats()["device_bytes"] >= 8 * 48 * WIDTH * 8
    with pytest.raises(ValueError, match="pinned in the feeder"):
        ringfeed.ray.iter_torch_batches(fixed, device="cpu", pin_memory=True)


@pytest.mark.slow
@pytest.mark.usefixtures("dataset")
def test_the_ray_train_example(tmp_path):
    pytest.importorskip("torch", reason="torch is not installed")
    import train_ray

    reports = train_ray.train(str(tmp_path))
    for epoch in range(2):
        rows = [row for report in reports for row in report["epochs"][epoch]["rows"]]
        assert sorted(rows) == list(range(train_ray.ROWS))
    for report in reports:
        assert report["ring_bytes"] >= train_ray.ROWS * train_ray.FEATURES * 4
        assert report["epochs"][1]["loss"] < report["epochs"][0]["loss"]
