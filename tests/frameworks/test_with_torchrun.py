import importlib.util
import json
import os
from pathlib import Path

import pytest
from frameworks_rig import torchrun


@pytest.mark.timeout(600)
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
def test_two_ranks_share_the_samples_and_not_their_cpus(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torchrun(Path(__file__).with_name("torchrun_rank.py"), tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for epoch in (slice(0, 4), slice(4, 8)):
        samples = [index for rank in ranks for step, _ in rank["steps"][epoch] for index in step]
        assert sorted(samples) == list(range(64))
    for rank in ranks:
        assert rank["steps"] == rank["stock"]
        assert rank["ring_bytes"] >= 64 * 3 * 32 * 32 * 4
    (first,), (second,) = ranks[0]["cpus"]
    assert first != second or len(os.sched_getaffinity(0)) == 1


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
def test_the_ranks_of_one_model_share_the_batches_of_a_lone_job(tmp_path):
    import train_model_parallel as example

    script = Path(__file__).with_name("model_parallel_rank.py")
    # Forked ranks need not import torch again.
    torchrun("--start-method=fork", "--run-path", script, tmp_path, ranks=4)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    first_epoch = []
    for replica in range(2):
        loader, alone = example.make_loader(replica, 2), []
        for epoch in range(example.EPOCHS):
            loader.sampler.set_epoch(epoch)
            alone += [[each["index"].tolist(), each["image"].sum().item()] for each in loader]
        assert loader.stats()["shared_batches"] == 0
        (steps, taken), (other_steps, other_taken) = ranks[2 * replica : 2 * replica + 2]
        assert [step[:2] for step in steps] == alone
        assert other_steps == steps
        assert taken + other_taken > 0
        assert steps[-1][-1] < steps[0][-1]
        first_epoch += [index for indices, _ in alone[: len(loader)] for index in indices]
    assert sorted(first_epoch) == list(range(256))
