"""The few ratios that the README shows."""

from bench.native.suite import BETWEEN_PROCESSES
from bench.report.results import Figure, Results
from bench.report.targets import PYTHON_PEERS, over


def headlines(results: Results) -> list[tuple[str, str, Figure]]:
    """What ran, against what, and how many times as fast."""
    loaders, arrays, native = (results.table(name) for name in ("loaders", "arrays", "throughput"))
    workloads = {
        "tokens": "tokens",
        "fashion": "Fashion-MNIST",
        "float32": "float32 images",
        "jpeg": "JPEG decoding",
    }
    stock, python_peer = over("ringfeed", "stock"), over("ringfeed", *PYTHON_PEERS)
    peer = over("channel", *BETWEEN_PROCESSES)
    return [
        *((f"loader, {title}", "torch's", stock(loaders[key])) for key, title in workloads.items()),
        *(
            (f"Python, {size}", "best peer", python_peer(arrays[size]))
            for size in ("64 B", "1 MiB")
        ),
        *(
            (f"C++, {size}", "best peer", peer(native[size]))
            for size in ("64 B", "4 KiB", "32 MiB")
        ),
    ]
