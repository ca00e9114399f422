"""What ringfeed aims at. Each is a ratio within a round."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from bench.native.suite import BETWEEN_PROCESSES
from bench.report.results import Figure, Results, Row

PYTHON_PEERS = (
    "multiprocessing.Queue",
    "torch.multiprocessing",
    "faster-fifo",
    "iceoryx2",
    "SPDL",
    "Ray",
)
LOADER_PEERS = ("SPDL", "nodes, threads", "nodes, processes", "Grain, threads", "Grain, processes")
THREADED_PEERS = ("SPDL", "Grain", "nodes")
JOB_PEERS = ("stock", *THREADED_PEERS)
ALL_PEERS = (*BETWEEN_PROCESSES, "moodycamel")


@dataclass(frozen=True)
class Target:
    table: str
    row: str
    what: str
    ratio: Callable[[Row], Figure]
    least: float = 0
    most: float = float("inf")

    def __str__(self) -> str:
        return f"≥ {self.least:g}" if self.least else f"≤ {self.most:g}"

    def is_met(self, figure: Figure) -> bool:
        return self.least <= figure.median <= self.most


def over(ours: str, *others: str, key: str = "rate") -> Callable[[Row], Figure]:
    return lambda row: row.of(ours, key) / row.best(others, key)


def _throughput() -> Iterator[Target]:
    def target(size: str, ours: str, whose: str, others: tuple[str, ...], least: float) -> Target:
        return Target("throughput", size, f"{ours}, {size} ÷ {whose}", over(ours, *others), least)

    yield target("64 B", "ring", "the bare ring", ("bare ring",), 0.5)
    yield target("64 B", "ring", "the best peer", BETWEEN_PROCESSES, 15)
    yield target("64 B", "channel", "the best peer", BETWEEN_PROCESSES, 4)
    yield target("64 B", "channel, shapes changing", "repeating", ("channel",), 0.5)
    yield target("64 B", "channel, named", "unnamed", ("channel",), 0.9)
    yield target("4 KiB", "ring", "the bare ring", ("bare ring",), 0.9)
    yield target("4 KiB", "channel, in place", "the bare ring", ("bare ring",), 0.85)
    for ours in ("ring", "channel"):
        yield target("4 KiB", ours, "the best peer", BETWEEN_PROCESSES, 4)
    for size in ("1 MiB", "4 MiB", "32 MiB", "256 MiB"):
        yield target(size, "channel", "the best of all", ("bare ring", *ALL_PEERS), 0.95)
    yield target("32 MiB", "channel", "iceoryx", ("iceoryx",), 1)


def _round_trip() -> Iterator[Target]:
    for ours in ("ring", "channel"):
        ratio = over(ours, *BETWEEN_PROCESSES, key="round_trip_ns")
        yield Target("round trip", "64 B", f"{ours}'s round trip ÷ the best peer's", ratio, most=1)


def _senders() -> Iterator[Target]:
    for size in ("64 B", "4 KiB", "1 MiB"):
        ratio = over("channel, 64", "channel, 1")
        yield Target("senders", size, f"64 senders ÷ one, {size}", ratio, 0.7)


def _python() -> Iterator[Target]:
    for size in ("64 B", "4 KiB"):
        what = f"Python, {size} ÷ "
        queue = "multiprocessing.Queue"
        yield Target("arrays", size, f"{what}`{queue}`", over("ringfeed", queue), 10)
        yield Target("arrays", size, f"{what}the best peer", over("ringfeed", *PYTHON_PEERS), 1)


def _patterns(results: Results) -> Iterator[Target]:
    queue = "multiprocessing.Queue"
    for row, least in (("small dict", 5), ("small dataclass", 5), ("1 MiB array", 15)):
        yield Target("queues", row, f"queue, {row} ÷ `{queue}`", over("ringfeed", queue), least)
    for row in results.table("queues"):
        yield Target(
            "queues", row, f"queue, {row} ÷ faster-fifo", over("ringfeed", "faster-fifo"), 1
        )
    for row in results.table("streams"):
        for rank in ("p50", "p99"):
            ratio = over("ringfeed", "iceoryx2", key=f"{rank}_us")
            yield Target("streams", row, f"stream, {row}, {rank} ÷ iceoryx2", ratio, most=1)


def judged_keys(row: Row) -> list[str]:
    """The figures by which a case with scarce CPUs is judged."""
    measured = {key for figures in row.figures.values() for key in figures}
    return [key for key in ("rate", "round_trip_ns", "p50_us", "p99_us") if key in measured]


def ours_and_peers(row: Row, key: str) -> tuple[Figure, Figure]:
    """Of a case with scarce CPUs: ringfeed's figure, and the best sleeping peer's."""
    ours = "channel" if "channel" in row.figures else "ringfeed"
    peers = tuple(name for name in (*row.figures, *row.failures) if name != ours)
    return row.of(ours, key), row.best(peers, key)


def _scarce_cpus(results: Results) -> Iterator[Target]:
    def ratio(key: str, row: Row) -> Figure:
        ours, peers = ours_and_peers(row, key)
        return ours / peers

    for table in ("busy", "quota"):
        for name, row in results.table(table).items():
            for key in judged_keys(row):
                rank = f", {key.removesuffix('_us')}" if key.endswith("_us") else ""
                what = f"{table}, {name}{rank} ÷ the best peer"
                if key == "rate":
                    yield Target(table, name, what, partial(ratio, key), least=1)
                else:
                    most = 0.8 if "request and reply" in name else 1
                    yield Target(table, name, what, partial(ratio, key), most=most)


def _jobs(results: Results) -> Iterator[Target]:
    def target(row: str, ours: str, least: float) -> Target:
        return Target("jobs", row, f"{row}, {ours} ÷ the best peer", over(ours, *JOB_PEERS), least)

    yield target("JPEG training", "import alone", 1)
    aims = {"JPEG training": 1.15, "JPEG validation": 5}
    for row in results.table("jobs"):
        yield target(row, "with options", aims.get(row, 1))


def _recipes() -> Iterator[Target]:
    def target(row: str, ours: str, others: tuple[str, ...], least: float) -> Target:
        whose = "stock" if others == ("stock",) else "the best peer"
        ratio = over(ours, *others, key="later_rate")
        return Target("recipes", row, f"{row}, later epochs, {ours} ÷ {whose}", ratio, least)

    for row, alone, cached in (("training, PIL", 1.4, 2.6), ("training, v2", 1.9, 4.5)):
        yield target(row, "import alone", ("stock",), alone)
        yield target(row, "with cache", ("stock",), cached)
    for row in ("training, PIL", "training, v2", "validation"):
        yield target(row, "import alone", JOB_PEERS, 1.1)


def _overlap(results: Results) -> Iterator[Target]:
    for row in results.table("overlap"):
        what, least = f"overlap, {row}", 1.3 if "JPEG" in row else 1.1
        whole, first = (
            over("with options", *THREADED_PEERS, key=k) for k in ("rate", "first_rate")
        )
        memory = over("with options", "stock", key="whole_mib")
        yield Target("overlap", row, f"{what} ÷ the best peer", whole, least)
        yield Target("overlap", row, f"{what}, first epoch ÷ the best peer", first, 1)
        yield Target("overlap", row, f"{what}, memory ÷ stock", memory, most=0.25)


def _shared() -> Iterator[Target]:
    target, four = partial(Target, "shared", "JPEG training"), "four jobs, shared"
    yield target("four sharing jobs' time ÷ one job's", over("one job", four), most=1.3)
    cpu = over(four, "four jobs, stock", key="cpu_seconds")
    yield target("four sharing jobs' CPU ÷ four stock loaders'", cpu, most=0.3)
    yield target("a lone job's rate, shared ÷ not", over("one job, shared", "one job"), 0.95)
    slowed = over("three jobs and a slow one, shared", "three jobs, shared")
    yield target("three sharing jobs' rate, beside a slow job ÷ without", slowed, 0.9)
    ahead = over(four, "four jobs, TensorSocket", key="later_rate")
    yield target("four sharing jobs' rate ÷ TensorSocket's, later epochs", ahead, 1)


def _loaders() -> Iterator[Target]:
    aims = {"float32": 4, "uint8": 4, "tokens": 15, "fashion": 5, "mixup": 1.5}
    for name, least in aims.items():
        what = f"loader, {name} ÷ "
        cpu = over("ringfeed", "stock", key="trainer_cpu_ms")
        yield Target("loaders", name, f"{what}stock", over("ringfeed", "stock"), least)
        yield Target("loaders", name, f"{what}the best peer", over("ringfeed", *LOADER_PEERS), 1)
        yield Target("loaders", name, f"{what}stock, trainer's CPU", cpu, most=0.1)


def _tuning() -> Iterator[Target]:
    ratio = over("auto", "stock, 2", "stock, 8", "stock, 16")
    aims = {"computing": 0.95, "waiting": 0.95, "uneven, waiting": 1.8, "uneven, computing": 1.8}
    for row, least in (aims | {"ten batches": 1.25}).items():
        yield Target("auto", row, f"auto, {row} ÷ the best stock", ratio, least)
    for method in ("spawn", "forkserver"):
        for when, least in (("first", 3), ("later", 8)):
            what = f"{method}, stock's wait for a first batch ÷ ours, {when} epoch"
            yield Target(
                "start", method, what, over("stock", "ringfeed", key=f"{when}_seconds"), least
            )


def _tables() -> Iterator[Target]:
    for row in ("training, PIL", "training, v2", "validation"):
        what, first = f"cache, {row} ÷ ", "cache, first epoch"
        other, least = ("stock", 15) if row == "validation" else ("perfect", 0.9)
        yield Target("cache", row, f"{what}{other}", over("cache", other), least)
        yield Target(first, row, f"{what}stock, first epoch", over("cache", "stock"), 1)
        yield Target("cache", row, f"{what}MONAI", over("cache", "MONAI"), 1)
        memory = over("cache", "MONAI", key="whole_mib")
        yield Target(first, row, f"{what}MONAI, memory", memory, most=1)
    added, read = (
        over("share", "stock", key="workers_mib"),
        over("share", "flat buffer", key="read_us"),
    )
    yield Target("share", "memory", "share, memory that the workers add ÷ stock", added, most=0.1)
    yield Target("share", "reading", "share, time to read ÷ a flat buffer", read, most=1)
    yield Target(
        "share",
        "reading",
        "share, time to read ÷ 2 µs",
        lambda row: row.of("share", "read_us") / 2,
        most=1,
    )


def _disk(results: Results) -> Iterator[Target]:
    table = "cache on disk"
    for row in results.table(table):
        for ours, whose, others, least in (
            ("second run", "in memory", ("in memory",), 0.9),
            ("second run", "the best peer", ("MONAI", "joblib", "diskcache"), 1),
            ("first run", "no cache", ("no cache",), 0.9),
        ):
            yield Target(
                table, row, f"on disk, {row}, {ours} ÷ {whose}", over(ours, *others), least
            )
        ratio = over("cache", "2 readers", "16 readers")
        yield Target(f"{table}, cold", row, f"on disk, {row}, cold ÷ bare reads", ratio, 0.8)
    what = "on disk, opening a million entries ÷ 0.1 s"
    yield Target(
        f"{table}, opening",
        "a million entries",
        what,
        lambda row: row.of("cache", "seconds") / 0.1,
        most=1,
    )


def _devices(results: Results) -> Iterator[Target]:
    ratio = over("ringfeed", "bare copy")
    what = "OpenCL drain, 32 MiB ÷ its bare copy"
    yield Target("devices", "drain, opencl:0, 32 MiB", what, ratio, 0.95)
    for size in ("4 MiB", "32 MiB"):
        what = f"drain to a GPU, {size} ÷ a pinned copy"
        yield Target("copies on a GPU", f"drain, cuda:0, {size}", what, ratio, 0.95)
    for row in results.table("delivery"):
        if row.startswith("tokens"):
            cpu = over("host", "no device", key="process_cpu_us")
            yield Target("delivery", row, f"CPU for {row}, to the host ÷ no device", cpu, most=2)
    for row in results.table("feeding a GPU"):
        for ours in ("device=", "import alone"):
            yield Target("feeding a GPU", row, f"{row}, {ours} ÷ stock", over(ours, "stock"), 1)
    row, what = "37 MiB, 14 workers", "37 MiB batches, device= ÷ one pinned copy"
    yield Target("feeding a GPU", row, what, over("device=", "no loader"), 0.95)
    for row in results.table("training on a GPU"):
        # The first is the share of the time that the GPU is not idle.
        for ours, other, least in (
            ("device=", "no loader", 0.98),
            ("device=", "stock", 1),
            ("import alone", "stock", 1),
        ):
            what = f"ResNet-50, {row}, {ours} ÷ {other}"
            yield Target("training on a GPU", row, what, over(ours, other), least)


def cost_of_each(row: Row, whose: str = "") -> Figure:
    """With ten times as many, over the cost before. Rates are of whole datasets."""
    in_each_dataset = 10 if row.name.startswith(("tensors", "bytes")) else 1
    return row.of(f"{whose}once") / row.of(f"{whose}tenfold") / in_each_dataset


def _scaling(results: Results) -> Iterator[Target]:
    for name, row in results.table("scaling").items():
        target = Target(
            "scaling", name, f"cost of each, with 10× the {name}", cost_of_each, most=1.2
        )
        # Where the bytes outgrow a cache, memcpy itself misses it.
        if "memcpy, once" not in row.figures or target.is_met(cost_of_each(row, "memcpy, ")):
            yield target


def measured(results: Results) -> Iterator[tuple[Target, Figure]]:
    for group in (
        _jobs(results),
        _recipes(),
        _overlap(results),
        _shared(),
        _throughput(),
        _round_trip(),
        _senders(),
        _python(),
        _patterns(results),
        _loaders(),
        _scarce_cpus(results),
        _tuning(),
        _tables(),
        _disk(results),
        _devices(results),
        _scaling(results),
    ):
        for target in group:
            try:
                yield target, target.ratio(results.table(target.table)[target.row])
            except KeyError:
                continue  # It was no part of this run.
