"""The few ratios that the README shows."""

from bench.native.suite import BETWEEN_PROCESSES
from bench.report.results import Figure, Results
from bench.report.targets import PYTHON_PEERS, over


def headlines(results: Results) -> list[tuple[str, str, Figure]]:
    """What ran, against what, and how many times as fast."""
    jobs, arrays, native = (results.table(name) for name in ("jobs", "arrays", "throughput"))
    stock, python_peer = over("with options", "stock"), over("ringfeed", *PYTHON_PEERS)
    peer = over("channel", *BETWEEN_PROCESSES)
    return [
        *((f"job, {name}", "torch's", stock(row)) for name, row in jobs.items()),
        *(
            (f"Python, {size}", "best peer", python_peer(arrays[size]))
            for size in ("64 B", "1 MiB")
        ),
        *(
            (f"C++, {size}", "best peer", peer(native[size]))
            for size in ("64 B", "4 KiB", "32 MiB")
        ),
    ]
