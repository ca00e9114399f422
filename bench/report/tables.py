"""The tables of every suite, in Markdown. The performance page shows one for each suite."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from bench.cases import size_of
from bench.report import targets
from bench.report.results import Figure, Results, Row, number
from bench.rounds import GPU_SUITES

Cell = Callable[[Row], object]
VARIANTS = ("channel, in place", "channel, named", "channel, shapes changing", "memcpy")
MAIN_SIZES = ("64 B", "4 KiB", "1 MiB", "4 MiB", "32 MiB")


def markdown(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Empty if there are no rows."""
    body = [" | ".join(map(str, row)) for row in rows]
    lines = [" | ".join(head), " | ".join(["---"] * len(head)), *body]
    return "".join(f"| {line} |\n" for line in lines) if body else ""


def _or_dash(cell: Callable[..., object], *arguments: object) -> object:
    try:
        return cell(*arguments)
    except KeyError:
        return "–"


def by_case(rows: Mapping[str, Row], corner: str, columns: Mapping[str, Cell]) -> str:
    """A line for each case."""
    lines = (
        [name, *(_or_dash(cell, row) for cell in columns.values())] for name, row in rows.items()
    )
    return markdown([corner, *columns], lines)


def by_contender(
    rows: Mapping[str, Row],
    corner: str,
    cell: Callable[[Row, str], object],
    without: tuple[str, ...] = (),
) -> str:
    """A line for each contender, and a column for each case."""
    names = dict.fromkeys(
        name for row in rows.values() for name in row.figures if name not in without
    )
    lines = ([name, *(_or_dash(cell, row, name) for row in rows.values())] for name in names)
    return markdown([corner, *rows], lines)


def median_of(key: str) -> Callable[[Row, str], str]:
    return lambda row, name: number(row.of(name, key).median)


def figure_of(key: str) -> Callable[[Row, str], Figure]:
    return lambda row, name: row.of(name, key)


def gigabytes(row: Row, name: str) -> Figure:
    return row.of(name) * (size_of(row.name.split(", ")[-1]) / 1e9)


def millions(row: Row, name: str) -> Figure:
    return row.of(name) / 1e6


def _parts(results: Results, key: str) -> Iterator[tuple[str, str, list[int]]]:
    """Splits each suite's cases by their `key`. Gives each part's value, name and rounds."""
    for name, suite in results.suites.items():
        parts = collections.defaultdict(list)
        for case in suite["cases"]:
            parts[case.get(key) or suite.get(key, "unknown")].append(case)
        for value, cases in parts.items():
            rows = "; ".join(dict.fromkeys(case["row"] for case in cases))
            figures = (each for case in cases for each in case["figures"].values())
            rounds = sorted({len(values) for each in figures for values in each.values()})
            yield value, name if len(parts) == 1 else f"{name} [{rows}]", rounds


def _commits(results: Results) -> str:
    suites = collections.defaultdict(list)
    for commit, name, rounds in _parts(results, "commit"):
        suites[commit].append(f"{name} ({' or '.join(map(str, rounds))})")
    lines = ([commit, ", ".join(names)] for commit, names in sorted(suites.items(), reverse=True))
    return markdown(["commit", "suites [cases] (rounds)"], lines)


def _setting(results: Results, on_gpu: bool) -> str:
    suites = {
        name: suite
        for name, suite in results.suites.items()
        if any(case["cache_line_ns"] for case in suite["cases"]) and (name in GPU_SUITES) == on_gpu
    }
    if not suites:
        return ""
    machines: dict[str, list[str]] = {}
    for machine, name, _ in _parts(Results(suites), "machine"):
        machines.setdefault(machine, []).append(name)
    versions = {k: v for suite in suites.values() for k, v in suite["versions"].items()}
    return markdown(
        ["", ""],
        [
            *([", ".join(names), machine] for machine, names in machines.items()),
            ["versions", ", ".join(f"{name} {version}" for name, version in versions.items())],
            ["a cache line's round trip, ns", Results(suites).cache_line()],
        ],
    )


def _targets(results: Results) -> dict[str, str]:
    head = ["ratio", "target", "measured"]
    judged = [
        ([target.what, target, figure], target.is_met(figure))
        for target, figure in targets.measured(results)
    ]
    return {
        "targets": markdown(
            [*head, ""], ([*line, "" if is_met else "**missed**"] for line, is_met in judged)
        ),
        "missed targets": markdown(head, (line for line, is_met in judged if not is_met)),
    }


def _throughput(results: Results) -> dict[str, str]:
    rows = results.table("throughput")
    small = {name: row for name, row in rows.items() if size_of(name) <= 64 << 10}
    large = {name: row for name, row in rows.items() if name not in small}
    main = {name: row for name, row in rows.items() if name in MAIN_SIZES}
    return {
        "throughput": by_contender(main, "GB/s", gigabytes),
        "small messages": by_contender(small, "million a second", millions),
        "large messages": by_contender(large, "GB/s", gigabytes),
        "CPU": by_contender(rows, "CPU, ns a byte", median_of("cpu_ns_per_byte"), VARIANTS),
        "memory": by_contender(rows, "memory, MiB", median_of("memory_mib"), VARIANTS),
    }


def _latency(results: Results) -> dict[str, str]:
    def percentiles(row: Row, name: str) -> str:
        keys = ("p50_us", "p99_us", "p99.9_us")
        figures = " / ".join(number(row.of(name, key).median) for key in keys)
        return f"{figures}; {row.of(name, 'cpu_percent').median:.0f}%"

    def of_the_only_case(table: str, key: str) -> Callable[[str], Figure]:
        return lambda name: results.table(table)["64 B"].of(name, key)

    paced = results.table("latency")
    slow = "64 B, 2,000 a second"
    brief: dict[str, Callable[[str], object]] = {
        "round trip, ns": of_the_only_case("round trip", "round_trip_ns"),
        "p50 at 2,000 a second, µs": lambda name: paced[slow].of(name, "p50_us"),
        "idle, % of a core": of_the_only_case("idle", "cpu_percent"),
    }
    names = paced[slow].figures if slow in paced else ()
    return {
        "latency, in brief": markdown(
            ["64 B", *brief],
            ([name, *(_or_dash(cell, name) for cell in brief.values())] for name in names),
        ),
        "round trip": by_contender(results.table("round trip"), "ns", figure_of("round_trip_ns")),
        "latency": by_contender(
            results.table("latency"), "p50 / p99 / p99.9, µs; CPU", percentiles
        ),
        "idle": by_contender(results.table("idle"), "% of a core", figure_of("cpu_percent")),
    }


def _loaders(rows: Mapping[str, Row]) -> str:
    def both(key: str) -> Cell:
        return lambda row: " / ".join(median_of(key)(row, name) for name in ("ringfeed", "stock"))

    columns = {
        "batches a second": lambda row: row.of("ringfeed"),
        "stock's": lambda row: row.of("stock"),
        "trainer's CPU, ms, ours / stock's": both("trainer_cpu_ms"),
        "first batch, ms": both("first_batch_ms"),
    }
    return by_case(rows, "workload", columns)


def _python(results: Results) -> dict[str, str]:
    loaders = results.table("loaders")
    ray_keys = {"trainer's CPU": "trainer_cpu_ms", "wait": "wait_ms", "first wait": "first_wait_ms"}
    return {
        "arrays": by_contender(
            results.table("arrays"), "thousand a second", lambda row, name: row.of(name) / 1e3
        ),
        "loaders": _loaders(loaders),
        "other loaders": by_contender(
            loaders,
            "ringfeed is faster by",
            lambda row, name: row.of("ringfeed") / row.of(name),
            without=("ringfeed",),
        ),
        "loader memory": by_case(
            results.table("loader memory"),
            "peak MiB, float32 images",
            {
                "ringfeed": lambda row: row.of("ringfeed", "whole_mib"),
                "its PSS": lambda row: row.of("ringfeed", "pss_mib"),
                "stock": lambda row: row.of("stock", "whole_mib"),
                "stock's PSS": lambda row: row.of("stock", "pss_mib"),
            },
        ),
        "Ray": markdown(
            ["ms", "`ringfeed.ray`", "`iter_torch_batches`"],
            (
                [title, row.of("ringfeed", key), row.of("iter_torch_batches", key)]
                for row in results.table("Ray ingest").values()
                for title, key in ray_keys.items()
            ),
        ),
    }


def _tables(results: Results) -> dict[str, str]:
    cache, first, share = map(results.table, ("cache", "cache, first epoch", "share"))
    disk, cold, opening = (
        results.table(f"cache on disk{each}") for each in ("", ", cold", ", opening")
    )
    keys = {
        "after one epoch": "first_mib",
        "after three": "last_mib",
        "by the workers": "workers_mib",
    }
    return {
        "cache": by_contender(cache, "images a second, later epochs", figure_of("rate")),
        "cache, first epoch": by_contender(first, "in the first epoch", figure_of("rate")),
        "cache, memory": by_contender(first, "MiB added", median_of("whole_mib")),
        "cache on disk": by_contender(disk, "samples a second", figure_of("rate")),
        "cache on disk, cold": by_contender(cold, "values a second, cold", figure_of("rate")),
        "cache on disk, opening": by_contender(opening, "seconds", figure_of("seconds")),
        "share": markdown(
            ["MiB added", *keys],
            (
                [name, *(share["memory"].of(name, key) for key in keys.values())]
                for name in (share["memory"].figures if "memory" in share else ())
            ),
        ),
        "share, reading": by_contender(
            {name: row for name, row in share.items() if name == "reading"},
            "µs a record",
            figure_of("read_us"),
        ),
    }


def _patterns(results: Results) -> dict[str, str]:
    queues, idle, streams = map(results.table, ("queues", "queues, idle", "streams"))
    keys = ("p50_us", "p99_us", "subscriber_cpu_us")
    return {
        "queues": by_contender(queues, "thousand a second", lambda row, name: row.of(name) / 1e3),
        "queues, idle": by_contender(idle, "% of a CPU", figure_of("cpu_percent")),
        "streams": markdown(
            ["µs", "p50", "p99", "subscriber's CPU a frame"],
            (
                [f"{name}, {row.name}", *(row.of(name, key) for key in keys)]
                for row in streams.values()
                for name in row.figures
            ),
        ),
    }


def _scarce_cpus(rows: Mapping[str, Row]) -> str:
    units = {
        "rate": ("a second", 1),
        "round_trip_ns": ("µs", 1e3),
        "p50_us": ("p50, µs", 1),
        "p99_us": ("p99, µs", 1),
    }
    lines = []
    for row in rows.values():
        for key in targets.judged_keys(row) if not row.failures else ():
            unit, scale = units[key]
            ours, peers = targets.ours_and_peers(row, key)
            gain = ours / peers if key == "rate" else peers / ours
            medians = (number(each.median / scale) for each in (ours, peers))
            lines.append([row.name, unit, *medians, gain])
    return markdown(["", "", "ringfeed", "the best peer", "times as fast"], lines)


def _jobs(results: Results) -> dict[str, str]:
    rows = results.table("jobs")

    def memory(row: Row) -> str:
        ours = (row.of(name, "whole_mib") for name in ("import alone", "with options", "stock"))
        least = row.best(targets.JOB_PEERS, "whole_mib")
        return " / ".join(number(each.median) for each in (*ours, least))

    ratios = {
        f"{ours} ÷ {whose}": targets.over(ours, *others)
        for ours in ("import alone", "with options")
        for whose, others in (("stock", ("stock",)), ("the best peer", targets.JOB_PEERS))
    }
    return {
        "jobs": by_case(
            rows, "whole run", ratios | {"MiB: alone / options / stock / leanest peer": memory}
        ),
        "jobs, rates": by_contender(rows, "samples a second", figure_of("rate")),
        "jobs, later epochs": by_contender(rows, "after the first epoch", median_of("later_rate")),
        "jobs, memory": by_contender(rows, "peak MiB added", median_of("whole_mib")),
        "jobs, settings": by_contender(
            rows, "the pilot chose", Row.setting, without=("with options", "import alone", "stock")
        ),
    }


def _senders(rows: Mapping[str, Row]) -> str:
    return by_contender(rows, "thousand a second", lambda row, name: row.of(name) / 1e3)


def _copies(rows: Mapping[str, Row]) -> str:
    columns: dict[str, Cell] = {
        "GB/s": lambda row: gigabytes(row, "ringfeed"),
        "÷ the bare copy": targets.over("ringfeed", "bare copy"),
    }
    return by_case(rows, "", columns)


def _delivery(rows: Mapping[str, Row]) -> str:
    columns: dict[str, Cell] = {
        "no device, µs of CPU": lambda row: row.of("no device", "process_cpu_us"),
        '`"host"` ÷ that': targets.over("host", "no device", key="process_cpu_us"),
        "on the trainer's thread alone": targets.over("host", "no device", key="thread_cpu_us"),
    }
    return by_case(rows, "", columns)


def _gpu(results: Results) -> dict[str, str]:
    feeding = results.table("feeding a GPU")
    ways = ("stock", "import alone", "device=")

    def of_each_way(key: str) -> Cell:
        return lambda row: " / ".join(median_of(key)(row, name) for name in ways)

    rates: dict[str, Cell] = {
        "stock, batches a second": lambda row: row.of("stock"),
        **{f"{name} ÷ stock": targets.over(name, "stock") for name in (*ways[1:], "no loader")},
    }
    costs = {"wait, ms": of_each_way("wait_ms"), "CPU, ms": of_each_way("trainer_cpu_ms")}
    outcomes = ("passed", "skipped", "failed")
    return {
        "GPU setting": _setting(results, on_gpu=True),
        "GPU tests": markdown(
            ["", *outcomes],
            (
                [name, *(len(suite["tests"].get(each, ())) for each in outcomes)]
                for name, suite in results.suites.items()
                if "tests" in suite
            ),
        ),
        "copies on a GPU": _copies(results.table("copies on a GPU")),
        "the driver's calls": by_contender(
            results.table("the driver's calls"),
            "ms / the slowest launch meanwhile",
            lambda row, name: " / ".join(
                median_of(key)(row, name) for key in ("ms", "slowest_launch_ms")
            ),
        ),
        "feeding a GPU": by_case(feeding, "", rates),
        "feeding a GPU, the trainer": by_case(feeding, " / ".join(ways), costs),
        "training on a GPU": by_contender(
            results.table("training on a GPU"), "images a second", figure_of("rate")
        ),
        "senders on many cores": _senders(results.table("senders on many cores")),
    }


def _recipes(rows: Mapping[str, Row]) -> str:
    later = partial(targets.over, key="later_rate")
    columns: dict[str, Cell] = {
        "stock, images a second": lambda row: row.of("stock", "later_rate"),
        "import alone ÷ stock": later("import alone", "stock"),
        "import alone ÷ the best peer": later("import alone", *targets.JOB_PEERS),
        "with cache ÷ stock": later("with cache", "stock"),
    }
    return by_case(rows, "later epochs", columns)


def _overlap(rows: Mapping[str, Row]) -> str:
    def memory(row: Row) -> str:
        ours = (row.of(name, "whole_mib") for name in ("with options", "stock"))
        least = row.best(targets.THREADED_PEERS, "whole_mib")
        return " / ".join(number(each.median) for each in (*ours, least))

    over_peers = partial(targets.over, "with options", *targets.THREADED_PEERS)
    columns: dict[str, Cell] = {
        "samples a second": lambda row: row.of("with options"),
        "÷ the best peer": over_peers(),
        "in the first epoch": over_peers(key="first_rate"),
        "÷ stock": targets.over("with options", "stock"),
        "MiB: ringfeed / stock / leanest peer": memory,
    }
    return by_case(rows, "whole run", columns)


def _shared(results: Results) -> dict[str, str]:
    judged = (each for each in targets.measured(results) if each[0].table == "shared")
    keys = {
        "samples a second, each job": "rate",
        "after the first epoch": "later_rate",
        "CPU, s": "cpu_seconds",
        "MiB": "whole_mib",
        "the slow job's pace": "slow_pace",
    }
    return {
        "shared": markdown(
            ["ratio", "target", "measured"], ([aim.what, aim, figure] for aim, figure in judged)
        ),
        "shared, rates": markdown(
            ["medians", *keys],
            (
                [name, *(_or_dash(median_of(key), row, name) for key in keys.values())]
                for row in results.table("shared").values()
                for name in row.figures
            ),
        ),
    }


def all_tables(results: Results) -> dict[str, str]:
    """Those for which there are figures, by title."""
    scaling: dict[str, Cell] = {
        "cost of each": targets.cost_of_each,
        "`memcpy`'s": lambda row: targets.cost_of_each(row, "memcpy, "),
        "memory before, MiB": lambda row: median_of("memory_mib")(row, "once"),
        "after": lambda row: median_of("memory_mib")(row, "tenfold"),
    }
    tables = {
        "setting": _setting(results, on_gpu=False),
        "commits": _commits(results),
        **_jobs(results),
        "recipes": _recipes(results.table("recipes")),
        "overlap": _overlap(results.table("overlap")),
        **_shared(results),
        **_throughput(results),
        "senders": _senders(results.table("senders")),
        **_latency(results),
        "scaling": by_case(results.table("scaling"), "with 10× the", scaling),
        "devices": _copies(results.table("devices")),
        "delivery": _delivery(results.table("delivery")),
        **_gpu(results),
        "micro": markdown(
            ["ns", "each"],
            (
                [f"{part}: {name.replace('/', ', ').replace(':', ' ')}", row.of(name, "time_ns")]
                for part, row in results.table("micro").items()
                for name in row.figures
            ),
        ),
        **_python(results),
        **_patterns(results),
        **{name: _scarce_cpus(results.table(name)) for name in ("busy", "quota")},
        "auto": by_contender(results.table("auto"), "batches a second", figure_of("rate")),
        "start": markdown(
            ["seconds to the first batch", "first epoch", "later"],
            (
                [f"{method}, {name}", row.of(name, "first_seconds"), row.of(name, "later_seconds")]
                for method, row in results.table("start").items()
                for name in row.figures
            ),
        ),
        **_tables(results),
        **_targets(results),
    }
    return {title: table for title, table in tables.items() if table}


def print_all(results: Results) -> None:
    for title, table in all_tables(results).items():
        print(f"\n## {title}\n\n{table}")
