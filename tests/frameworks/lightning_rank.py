"""One rank of the Lightning example under torchrun: stock, unbroken, and from each checkpoint."""

import json
import os
import sys
from pathlib import Path

from train_lightning import train

import ringfeed.torch

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    runs = {
        "stock": train(folder / "stock", devices=2),
        "unbroken": train(folder, resumable=True, devices=2),
        "ring_bytes": ringfeed.torch.stats()["ring_bytes"],
    }
    for name in sys.argv[2:]:
        runs[name] = train(folder / "again", folder / f"{name}.ckpt", True, devices=2)
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(runs))
