"""Markdown tables that also line up in a terminal."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Labels in the first column, and figures aligned to the right in the others."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(
        f"| {' | '.join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])} |"
        for label, *cells in lines
    )


def cell(value: float | None, template: str, unit: float = 1) -> str:
    """A figure in the given unit, or an empty cell where there is none."""
    return "" if value is None else template.format(value / unit)
