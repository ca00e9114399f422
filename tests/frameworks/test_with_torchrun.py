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
