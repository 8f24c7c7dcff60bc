"""Draws a run's results: `python -m benchmarks.cpu.chart RESULTS.json docs/peers.svg`."""

import argparse
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from benchmarks.cpu.engines import PEERS
from benchmarks.cpu.results import Results, load
from benchmarks.cpu.rows import Row, rows_of

INK = "#767d86"
"""This and the bars' colours stand out on white and on black, so there is no background."""
COLOURS = {
    "callboard": "#2f81f7",
    "llama.cpp": "#3fa58a",
    "ik_llama.cpp": "#b5a030",
    "openvino": "#a371f7",
    "vllm": "#d9692b",
    "transformers": INK,
}
COLUMNS = 3
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "peers", "font.size": 9, "text.color": INK}


def draw(contests: list[Results], path: Path) -> None:
    """Each row has a panel and a scale of its own, since rates are orders of magnitude apart."""
    rows = [row for contest in contests for row in rows_of(contest) if row.speed_up]
    if not rows:
        raise SystemExit("No row has both callboard and a peer.")
    lines = [rows[start : start + COLUMNS] for start in range(0, len(rows), COLUMNS)]
    bars = [max(len(row.repeats.keys() & COLOURS) for row in line) for line in lines]
    with pyplot.rc_context(STYLE):
        figure, grid = pyplot.subplots(
            nrows=len(lines),
            ncols=COLUMNS,
            height_ratios=bars,
            figsize=(8.5, 0.9 + 0.35 * len(lines) + 0.16 * sum(bars)),
            layout="constrained",
            squeeze=False,
        )
        for axes in grid.flat:
            axes.set_axis_off()
        for place, row in enumerate(rows):
            _draw_row(grid.flat[place], row, bars[place // COLUMNS])
        cut = ", cut down to AVX2" if contests[0].settings.avx2 else ""
        figure.suptitle(
            "Tokens a second, or seconds to start, and callboard's speed-up over the fastest peer\n"
            f"{contests[0].settings.threads} threads of {contests[0].processor}{cut}",
            fontsize=10,
        )
        keys = [
            Patch(color=colour, label=PEERS.get(name, name))
            for name, colour in COLOURS.items()
            if any(name in row.repeats for row in rows)
        ]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _draw_row(axes: Axes, row: Row, places: int) -> None:
    names = [name for name in COLOURS if name in row.repeats]
    values = [row.medians[name] for name in names]
    bars = axes.barh(range(len(names)), values, color=[COLOURS[name] for name in names])
    axes.bar_label(bars, list(map(row.written, values)), fontsize=8, padding=3)
    axes.set(xlim=(0, 1.3 * max(values)), ylim=(places - 0.5, -0.5))
    axes.set_title(f"{row.label}: {row.speed_up:.2f}x", loc="left", fontsize=9, weight="bold")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what benchmarks.cpu wrote with --json")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    draw(load(arguments.results), arguments.chart)
