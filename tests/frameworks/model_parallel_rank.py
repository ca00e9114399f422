"""One rank of the model-parallel example."""

import json
import os
import sys
from pathlib import Path

import train_model_parallel as example

if __name__ == "__main__":
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(example.main()))
