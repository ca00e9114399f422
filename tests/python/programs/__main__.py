"""Checks the programs of these seeds. The files of those that fail, or of a lone seed, are kept."""

import argparse
import collections
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import cheap_forks

from .checks import Fault, check, missing_module
from .plan import TOPICS, plan_of, topic_of


def seeds_in(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def main():
    parser = argparse.ArgumentParser("python -m programs", description=__doc__)
    parser.add_argument("seeds", type=seeds_in, nargs="+", help="like 17, or 0-999")
    parser.add_argument("--topic", default="", help="only those with this in theirs, like auto-own")
    parser.add_argument("--quick", action="store_true", help="none that spawn with torch")
    parser.add_argument("--first", action="store_true", help="stop at the first fault")
    options = parser.parse_args()
    seeds = [n for each in options.seeds for n in each if options.topic in str(topic_of(n))]
    if not seeds:
        parser.error(f"no seed has that topic; they are {', '.join(sorted(map(str, TOPICS)))}")

    root, start = Path(tempfile.mkdtemp(prefix="programs-")), time.monotonic()
    results, faults = collections.Counter(), 0
    cheap_forks.seed_without_stack_traces()
    heap = cheap_forks.Heap()
    for plan in map(plan_of, seeds):
        heap.merge_if_due()
        folder = root / str(plan.seed)
        if module := missing_module(plan):
            results[f"skipped, for want of {module}"] += 1
        elif options.quick and plan.is_slow:
            results["skipped, as slow"] += 1
        else:
            try:
                results["rightly refused" if check(plan, folder) else "right"] += 1
            except Fault as fault:
                print(f"Fault at {fault}", flush=True)
                results[fault.kind] += 1
                faults += 1
                if options.first:
                    break
            else:
                if len(seeds) > 1:
                    shutil.rmtree(folder, ignore_errors=True)  # A name may be going by itself.
    for result, count in results.most_common():
        print(f"{count:6} {result}")
    print(f"{results.total()} programs in {time.monotonic() - start:.1f} s")
    if any(root.iterdir()):
        print(f"Files are kept in {root}")
    else:
        root.rmdir()
    return int(faults > 0)


sys.exit(main())
