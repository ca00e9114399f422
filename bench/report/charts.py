"""The charts of the README and the performance page."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure as Canvas

from bench.cases import size_of
from bench.report.headline import headlines
from bench.report.results import Results, number
from bench.report.tables import gigabytes

OURS, GREY = "#0b62d6", "#777777"
STYLES = {
    "channel": {"color": OURS, "linewidth": 3, "label": "ringfeed's channel", "zorder": 5},
    "ring": {"color": OURS, "linestyle": ":", "label": "ringfeed's ring"},
    "bare ring": {"color": "black", "linestyle": "--"},
    "iceoryx": {"color": "#d95f02"},
    "message_queue": {"color": "#1b9e77"},
    "ZeroMQ": {"color": "#c51b7d"},
    "socket": {"color": "#a6761d"},
    "moodycamel": {"color": GREY, "label": "moodycamel, between threads"},
}


def draw_all(results: Results, folder: Path) -> None:
    # So that the same figures give the same file.
    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ringfeed", "font.size": 11}
    for name, canvas in (("headline", _headline(results)), ("throughput", _throughput(results))):
        canvas.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


def _headline(results: Results) -> Canvas:
    lines = headlines(results)
    canvas = Canvas(figsize=(8.5, 0.9 + 0.36 * len(lines)), layout="constrained")
    axes = canvas.subplots()
    for place, (what, against, figure) in enumerate(lines):
        low, high = min(figure.rounds), max(figure.rounds)
        axes.barh(f"{what} ÷ {against}".replace("`", ""), figure.median - 1, left=1, color=OURS)
        axes.plot([low, high], [place, place], color="black", linewidth=1)
        axes.text(high * 1.06, place, f"{number(figure.median)}×", va="center")
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("times as fast: median and range")
    axes.axvline(1, color=GREY, linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return canvas


def _throughput(results: Results) -> Canvas:
    rows = results.table("throughput")
    canvas = Canvas(figsize=(8.5, 4.5), layout="constrained")
    axes = canvas.subplots()
    for name, style in STYLES.items():
        points = {
            size_of(key): gigabytes(row, name) for key, row in rows.items() if name in row.figures
        }
        rounds = [figure.rounds for figure in points.values()]
        medians = [figure.median for figure in points.values()]
        axes.plot(list(points), medians, marker="o", markersize=3, **({"label": name} | style))
        lows, highs = [min(each) for each in rounds], [max(each) for each in rounds]
        axes.fill_between(list(points), lows, highs, color=style["color"], alpha=0.1, linewidth=0)
    axes.set(xscale="log", yscale="log", xlabel="message", ylabel="GB/s: median and range")
    axes.set_xticks([size_of(key) for key in rows], list(rows))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False, ncols=2, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    return canvas
