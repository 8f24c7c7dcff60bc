"""Adapters on the device, and the launches that apply them."""

import struct
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from callboard_runtime.backends.adapted_rows import adapted_rows
from callboard_runtime.backends.cuda.kernels.adapters import adapt
from callboard_runtime.backends.cuda.kernels.records import GROUP_ROWS, RANK_TILE
from callboard_runtime.backends.cuda.tape import Launch, launch
from callboard_runtime.backends.cuda.workspace import Workspace
from callboard_runtime.models.adapters import LowRank
from callboard_runtime.models.stock import Site
from callboard_runtime.scheduling.plan import Plan

_COLUMNS, _DEPTH = 256, 128


@attrs.frozen(eq=False)
class PackedAdapter:
    """A tick names it by the address of `pairs`, so one graph serves every adapter."""

    pairs: Tensor
    factors: list[Tensor]


def pack_adapter(
    pairs: Sequence[LowRank | None], device: torch.device, dtype: torch.dtype
) -> PackedAdapter:
    table: list[tuple[int, int, int]] = []
    factors: list[Tensor] = []
    for pair in pairs:
        if pair is None:
            table.append((0, 0, 0))
            continue
        padding = -len(pair.down) % RANK_TILE.value
        down = functional.pad(pair.down, (0, 0, 0, padding)).contiguous().to(device, dtype)
        up = functional.pad(pair.up, (0, padding)).contiguous().to(device, dtype)
        factors += down, up
        table.append((down.data_ptr(), up.data_ptr(), len(down) // RANK_TILE.value))
    return PackedAdapter(torch.tensor(table, dtype=torch.int64, device=device), factors)


def encode_groups(plan: Plan, on_outputs: bool) -> list[int]:
    words: list[int] = []
    for lora, rows in adapted_rows(plan, GROUP_ROWS.value, on_outputs):
        header = struct.pack("qfi", lora.weights.pairs.data_ptr(), lora.scale, len(rows))
        words += (*struct.unpack("4i", header), *rows, *rows[:1] * (GROUP_ROWS.value - len(rows)))
    return words


def adapt_launch(
    x: Tensor, site: Site, groups: Tensor, out: Tensor, workspace: Workspace
) -> Launch:
    column_tiles = tuple(
        (index, column, start + column, min(_COLUMNS, part.width - column))
        for index, (part, start) in enumerate(zip(site.parts, site.edges, strict=False))
        for column in range(0, part.width, _COLUMNS)
    )
    return launch(
        adapt,
        (len(groups), len(column_tiles)),
        *(x, groups, workspace.constant(column_tiles, torch.int32), out, site.first),
        INPUTS=x.shape[1],
        OUTPUTS=out.shape[1],
        COLUMNS=_COLUMNS,
        DEPTH=_DEPTH,
    )
