"""Writes a plan's program. Its variants differ only where ringfeed is named.

A program prints a line of JSON for each thing that happens, and waits for a line after each epoch,
so that two jobs take turns.
"""

import re
import textwrap
from typing import NamedTuple

from .plan import BATCH_SIZE, SAMPLES


class Variant(NamedTuple):
    name: str
    uses_tables: bool = False
    """Whether it has the plan's `cache` and `share`."""
    pool_sizes: tuple[int, ...] = ()
    """Those that "auto" is made to take in turn."""
    number: int | None = None
    """Of workers, for the loader that "auto" must equal."""


_MODULES = (
    "argparse collections copy cv2 dataclasses functools h5py json logging multiprocessing os "
    "pickle random ringfeed ringfeed.torch sys threading torch types zlib"
)
_IMPORTS = {rf"(?<![\w.]){each}\.": f"import {each}" for each in _MODULES.split()} | {
    r"\bnp\.": "import numpy as np",
    r"\bPath\(": "from pathlib import Path",
    r"\bImage\.": "from PIL import Image",
    r"\bget_worker_info\(": "from torch.utils.data import get_worker_info",
    r"\blib\.": "import lib",
}
_CONSTANTS = """
ROOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "data")
JOB = int(sys.argv[1]) if sys.argv[1:] else 0"""
# Not through a file or an object of Python's, which a cache would rightly take for a change.
_MADE = """os.write(1, b'{"made": 1}\\n')"""
_BUILT = """
def built(container):
    os.write(1, b'{"built": 1}\\n')
    return container"""
_SAY = """
def say(**record):
    os.write(1, json.dumps(record).encode() + b"\\n")"""
_LOOP = f"""
class Loop:
    def __init__(self, dataset, shuffle):
        self.dataset, self.shuffle, self.rng = dataset, shuffle, random.Random(0)

    def __iter__(self):
        order = list(range(len(self.dataset)))
        if self.shuffle:
            self.rng.shuffle(order)
        for first in range(0, len(order), {BATCH_SIZE}):
            yield [self.dataset[each] for each in order[first : first + {BATCH_SIZE}]]"""
_SKIPPING = """
for _ in range(10_000):
    try:
        sample = self.base[index]
        break
    except Exception:
        index = (index + 1) % len(self)
else:
    raise RuntimeError("every sample is bad")"""


def files_of(plan, variant):
    """By name. `prepare.py`, if there is one, is to be run first, and then `train.py`."""
    writer = _Writer(plan, variant)
    helpers, dataset, script = writer.helpers(), writer.dataset(), writer.script()
    importing = ["import lib  # Its settings must hold whether or not a variant uses it."]
    files = {
        "script": {"train.py": _own(helpers + dataset + script)},
        "helpers": {
            "lib.py": _own(helpers),
            "train.py": _own(importing + dataset + script, writer.classes),
        },
        "dataset": {"lib.py": _own(helpers + dataset), "train.py": script},
    }[plan.layout]
    if preparations := [each.prepare for each in plan.parts if each.prepare]:
        files["prepare.py"] = preparations
    return {name: _module(blocks) for name, blocks in files.items()}


def _own(blocks, names=r"\w+"):
    """For a module that has these names itself."""
    return [re.sub(rf"\blib\.({names})\b", r"\1", each) for each in blocks]


def _module(blocks):
    body = "\n\n\n".join(each.strip("\n") for each in [_CONSTANTS, *blocks] if each)
    imports = [line for pattern, line in _IMPORTS.items() if re.search(pattern, body)]
    return "\n".join(imports) + "\n\n" + body + "\n"


def _block(head, *lines):
    body = "\n".join(each.strip("\n") for each in lines if each) or "pass"
    return head + "\n" + textwrap.indent(body, "    ")


def _class(name, *members):
    return _block(f"class {name}:", "\n\n".join(each.strip("\n") for each in members if each))


def _fields(parts):
    for part in parts:
        *statements, value = part.value.strip("\n").split("\n")
        yield from statements
        yield f'sample["{part.name}"] = {value}'


class _Writer:
    classes = "Samples|Augmented|decode|start_worker"

    def __init__(self, plan, variant):
        self.plan, self.variant = plan, variant
        self.cache = plan.cache if variant.uses_tables else None
        self.share = plan.share if variant.uses_tables else None
        self.name = 'name="samples"' if plan.is_named else ""
        self.wrapped = plan.outer if plan.has_wrapper else []
        self.unwrapped = [each for each in plan.parts if each not in self.wrapped]

    def cached(self, source, *forms):
        if self.cache not in forms:
            return source
        return f"ringfeed.cache({source}{self.name and ', '}{self.name})"

    def filled(self, part, code):
        shared = {
            "container": r"ringfeed.share(\1)",
            "make": rf'ringfeed.share(name="{part.name}", make=lambda: lib.built(\1))',
        }.get(self.share, r"\1")
        code = re.sub(r"SHARED\((.*)\)", shared, code)
        return re.sub(r"CACHED\((.*)\)", r"ringfeed.cache(\1)" if self.cache else r"\1", code)

    def helpers(self):
        tops = [self.filled(each, each.top) for each in self.plan.parts]
        return [*tops, _BUILT if self.plan.share == "make" else ""]

    def dataset(self):
        plan = self.plan
        load = [_MADE, 'sample = {"index": index}', *_fields(plan.inner), "return sample"]
        blocks = []
        if plan.cache == "function":
            decorator = f"@ringfeed.cache({self.name})\n" if self.cache else ""
            blocks.append(decorator + _block("def decode(index):", *load))
        blocks.append(self.samples_class(load))
        if plan.has_wrapper:
            blocks.append(self.wrapper_class())
        if any(each.worker_init for each in plan.parts):
            blocks.append(self.worker_init_fn())
        return blocks

    def samples_class(self, load):
        plan = self.plan
        reader = {
            "partial": "functools.partial(Samples.load, self)",
            "lambda": "lambda index: self.load(index)",
        }.get(plan.cache)
        call = "decode" if plan.cache == "function" else "self.reader" if reader else "self.load"
        return _class(
            "Samples",
            *(each.members for each in self.unwrapped),
            _block(
                "def __init__(self):",
                *(self.filled(each, each.init) for each in self.unwrapped),
                reader and f"self.reader = {self.cached(reader, plan.cache)}",
                self.cache == "method" and f"self.load = {self.cached('self.load', 'method')}",
            ),
            _block("def __len__(self):", f"return {SAMPLES}"),
            plan.cache != "function" and _block("def load(self, index):", *load),
            _block(
                "def __getitem__(self, index):",
                f"sample = {call}(index)",
                *_fields([] if plan.has_wrapper else plan.outer),
                "return sample",
            ),
            plan.cache == "batches"
            and _block("def __getitems__(self, indices):", "return [self[n] for n in indices]"),
        )

    def wrapper_class(self):
        return _class(
            "Augmented",
            *(each.members for each in self.wrapped),
            _block(
                "def __init__(self, base):",
                "self.base = base",
                *(self.filled(each, each.init) for each in self.wrapped),
            ),
            _block("def __len__(self):", "return len(self.base)"),
            _block(
                "def __getitem__(self, index):",
                _SKIPPING if self.plan.skips_bad_samples else "sample = self.base[index]",
                *_fields(self.wrapped),
                "return sample",
            ),
        )

    def worker_init_fn(self):
        base = "top.base" if self.plan.has_wrapper else "top"
        owners = {None: f"[{base}]", "subset": f"[{base}.dataset]"}.get(
            self.plan.combination, f"{base}.datasets"
        )
        lines = []
        for part in self.plan.parts:
            if "owner" in part.worker_init:
                head = f"for owner in {'[top]' if part in self.wrapped else owners}:"
                lines.append(_block(head, part.worker_init))
            else:
                lines.append(part.worker_init)
        top = any("owner" in each for each in lines) and "top = get_worker_info().dataset"
        return _block("def start_worker(worker):", top, *lines)

    def script(self):
        plan = self.plan
        main = _block(
            'if __name__ == "__main__":',
            "random.seed(1)\nnp.random.seed(2)",
            plan.uses_torch and "torch.manual_seed(3)",
            *self.building(),
            *self.loader(),
            *self.training(),
        )
        return [_SAY, _LOOP if plan.loader == "loop" else "", main]

    def building(self):
        plan = self.plan
        yield "samples = lib.Samples()"
        if self.share == "dataset":
            yield "ringfeed.share(samples, quiet=True)"
        concat = "torch.utils.data.ConcatDataset([{}, samples])"
        combined = {
            None: "samples",
            "subset": f"torch.utils.data.Subset(samples, range({SAMPLES})[::-1])",
            "concat": concat.format("lib.Samples()"),
            "copy": concat.format("copy.copy(samples)"),
        }[plan.combination]
        yield f"dataset = whole = {self.cached(combined, 'dataset', 'batches')}"
        if plan.has_wrapper:
            yield "dataset = lib.Augmented(whole)"
        for part in plan.parts if self.share else []:
            if "SHARED" in part.init and f"self.{part.name} =" in part.init:
                owner = "dataset" if part in self.wrapped else "samples"
                yield f'say(container=["{part.name}", type({owner}.{part.name}) in (list, dict)])'

    def loader(self):
        plan, number = self.plan, self.variant.number
        if plan.loader == "loop":
            yield f"loader = Loop(dataset, shuffle={plan.shuffles})"
            return
        kind = "torch.utils.data.DataLoader"
        if plan.loader == "ringfeed.Loader":
            kind = "ringfeed.Loader"
        elif plan.loader == "ringfeed.torch" and number is None:
            kind = "ringfeed.torch.DataLoader"
        if plan.loader == "install" and number is None:
            yield 'ringfeed.torch.install(num_workers="auto")'
        workers = 2 if plan.loader == "install" else number or plan.workers
        options = ["dataset", str(BATCH_SIZE), f"shuffle={plan.shuffles}", "collate_fn=list"]
        options.append(f"num_workers={workers!r}")
        if workers != 0:
            options.append(f"persistent_workers={plan.is_persistent}")
            options.append(f'multiprocessing_context="{plan.start_method}"')
        if any(each.worker_init for each in plan.parts):
            options.append("worker_init_fn=lib.start_worker")
        if plan.repeats_epoch:
            options.append("generator=torch.Generator()")
        yield _block(f"loader = {kind}(", *(f"{each}," for each in options)) + "\n)"

    def training(self):
        plan, saving = self.plan, ""
        checkpoint = 'Path(ROOT, "checkpoint")'
        yield "first = 0"
        if plan.saves_at and self.variant.number is None:
            yield _block(
                f"if {checkpoint}.exists():",
                f"first, state = pickle.loads({checkpoint}.read_bytes())",
                "loader.load_state_dict(state)",
            )
            saving = _block(
                f"if (epoch, step) == {plan.saves_at} and not {checkpoint}.exists():",
                f"{checkpoint}.write_bytes(pickle.dumps((epoch, loader.state_dict())))",
            )
        yield _block(
            f"for epoch in range(first, {plan.epochs}):",
            *(self.event(each) for each in plan.events if each.step is None),
            plan.repeats_epoch and "loader.generator.manual_seed(0)",
            _block(
                "for step, batch in enumerate(loader):",
                "say(batch=batch)",
                *(self.event(each) for each in plan.events if each.step is not None),
                saving,
            ),
            "say(epoch=epoch)",
            "sys.stdin.readline()",
        )
        if plan.is_auto and self.variant.number is None:
            if plan.loader == "install":
                yield 'is_free = ringfeed.torch.report(loader)["epochs"][-1]["auto"]'
                yield 'say(workers="auto" if is_free else loader.num_workers)'
            else:
                yield 'say(workers=loader.state_dict()["num_workers"])'

    def event(self, event):
        code = event.change.code
        if event.part in self.wrapped:
            code = code.replace("lib.Samples", "lib.Augmented").replace("owner", "dataset")
        else:
            code = code.replace("owner", "whole" if self.plan.changes_through_cache else "samples")
        conditions = [f"JOB == {event.job}"] if self.plan.jobs > 1 else []
        conditions.append(f"epoch == {event.epoch}")
        if event.step is not None:
            conditions.append(f"step == {event.step}")
        return _block(f"if {' and '.join(conditions)}:", code)
