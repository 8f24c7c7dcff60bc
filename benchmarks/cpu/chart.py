"""Draws a contest's results: `python -m benchmarks.cpu.chart RESULTS.json docs/peers.svg`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes

from benchmarks.cpu.engines import PEERS
from benchmarks.cpu.results import EngineResults, Results
from benchmarks.workloads import Workload

INK = "#767d86"
"""This and the bars' colours stand out on white and on black, so there is no background."""
COLOURS = {"callboard": "#2f81f7", "vllm": "#d9822b", "llama.cpp": "#3fa58a", "transformers": INK}
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "peers",
    "font.size": 9,
    "text.color": INK,
    "xtick.color": INK,
}


def draw(results: Results, path: Path) -> None:
    panels = [
        panel
        for panel in (
            (
                "Tokens a second, each group to its own scale\n(higher is better)",
                results.at_once,
                _rate,
            ),
            ("Poisson p99 gap, ms\n(lower is better)", results.arriving, _gap),
        )
        if panel[1]
    ]
    with pyplot.rc_context(STYLE):
        widths = [len(workloads) for _, workloads, _ in panels]
        figure, (all_axes,) = pyplot.subplots(
            ncols=len(panels),
            width_ratios=widths,
            figsize=(8.5, 3),
            layout="constrained",
            squeeze=False,
        )
        for axes, (title, workloads, value_of) in zip(all_axes, panels, strict=True):
            axes.set_title(title, fontsize=10)
            _draw_panel(axes, results, workloads, value_of)
        figure.legend(
            *all_axes[0].get_legend_handles_labels(),
            loc="outside lower center",
            ncols=len(COLOURS),
            frameon=False,
        )
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _rate(engine: EngineResults, workload: Workload) -> float | None:
    return engine.tokens_per_second(workload)


def _gap(engine: EngineResults, workload: Workload) -> float | None:
    seconds = engine.median(workload, "p99_gap")
    return seconds and seconds * 1000


def _draw_panel(
    axes: Axes,
    results: Results,
    workloads: list[Workload],
    value_of: Callable[[EngineResults, Workload], float | None],
) -> None:
    """Each workload has a scale of its own, since their rates are an order of magnitude apart."""
    width, labelled = 0.9 / len(COLOURS), set()
    for place, workload in enumerate(workloads):
        values = {
            name: value
            for name in COLOURS
            if name in results.engines and (value := value_of(results.engines[name], workload))
        }
        for slot, (name, value) in enumerate(values.items()):
            bar = axes.bar(
                place + (slot - (len(values) - 1) / 2) * width,
                value / max(values.values()),
                width * 0.9,
                color=COLOURS[name],
                label=None if name in labelled else PEERS.get(name, name),
            )
            axes.bar_label(bar, [f"{value:,.0f}"], fontsize=8, padding=2, rotation=90)
            labelled.add(name)
    names = [workload.name.replace("-", "-\n") for workload in workloads]
    axes.set_xticks(range(len(workloads)), names, fontsize=10)
    axes.set(yticks=[], ylim=(0, 1.25), xlim=(-0.5, len(workloads) - 0.5), frame_on=False)
    axes.tick_params(length=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what benchmarks.cpu wrote with --json")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    draw(Results.from_json(json.loads(arguments.results.read_text())), arguments.chart)
