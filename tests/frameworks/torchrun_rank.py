"""One rank of the torchrun example, then the same with torch's loader, then a look at drains."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed
import train_torchrun as example

import ringfeed.torch


def drain_cpus():
    """The CPUs that each rank's drain may run on, while all are running."""
    iterator = iter(example.make_loader(device="host"))
    next(iterator)
    threads = Path("/proc/self/task").iterdir()
    (drain,) = (each for each in threads if (each / "comm").read_text() == "ringfeed-drain\n")
    ranks = [None, None]
    torch.distributed.all_gather_object(ranks, sorted(os.sched_getaffinity(int(drain.name))))
    return ranks


if __name__ == "__main__":
    report = {"steps": example.main(), "ring_bytes": ringfeed.torch.stats()["ring_bytes"]}
    report["stock"] = example.train(example.make_loader(torch.utils.data.DataLoader))
    # Another program's drain may hold one of a small machine's CPUs for a while.
    for _ in range(20 if len(os.sched_getaffinity(0)) > 1 else 1):
        first, second = report["cpus"] = drain_cpus()
        if first != second:
            break
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()
