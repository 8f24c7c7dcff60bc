"""Records the launches of one tick's attention layers."""

import math

import attrs
import torch
from torch import Tensor

from callboard_runtime.backends.cuda.batch import Batch
from callboard_runtime.backends.cuda.kernels.attention import attend, merge
from callboard_runtime.backends.cuda.kernels.records import NO_LIMIT
from callboard_runtime.backends.cuda.kernels.rotary import locate, rotate_and_store
from callboard_runtime.backends.cuda.sizes import (
    MAX_SPLITS,
    WIDE_QUERIES,
    narrow_queries,
    power_of_two,
    tiles,
)
from callboard_runtime.backends.cuda.tape import Launch, Tape, launch
from callboard_runtime.backends.cuda.workspace import Workspace
from callboard_runtime.models.ops import Attention

_PROGRAMS_PER_PROCESSOR = 4
_ROTARY_TILE = 512
_KEY_TILE_VALUES = 64 * 128


@attrs.frozen
class AttentionRecorder:
    batch: Batch
    cache: Tensor
    workspace: Workspace
    processors: int
    _located: list[tuple[float, ...]] = attrs.field(init=False, factory=list)

    def _locate_rows(self, layer: Attention[Tensor]) -> Launch:
        """Due once a tick for each set of frequencies."""
        self._located.append(layer.frequencies)
        rates = tuple(frequency / math.tau for frequency in layer.frequencies)
        batch, turns = self.batch, self.workspace.constant(rates, torch.float64)
        rows, pairs = batch.shape.rows, power_of_two(len(turns))
        tile = max(1, _ROTARY_TILE // 4 // pairs)
        return launch(
            locate,
            (tiles(rows, tile),),
            *(batch.row_blocks, batch.blocks, batch.pages, turns, *self._locations(layer), rows),
            HALF=len(turns),
            ROWS=tile,
            PAIRS=pairs,
        )

    def layer(self, qkv: Tensor, layer: Attention[Tensor], out: Tensor) -> Tape:
        batch, group = self.batch, layer.heads // layer.kv_heads
        tape: Tape = [] if layer.frequencies in self._located else [self._locate_rows(layer)]
        tape.append(self._rotate_and_store(qkv, layer))
        if batch.shape.has_wide_blocks:
            tape += self._attend(layer, out, batch.wide_blocks, WIDE_QUERIES, 1)
        if batch.shape.has_narrow_blocks:
            splits = min(MAX_SPLITS, self._most_programs // (batch.shape.outputs * layer.kv_heads))
            splits = max(1, splits) if batch.shape.splits_keys else 1
            tape += self._attend(layer, out, batch.narrow_blocks, narrow_queries(group), splits)
        return tape

    @property
    def _most_programs(self) -> int:
        """Keys are split only as far as it takes to fill the device."""
        return _PROGRAMS_PER_PROCESSOR * self.processors

    def _locations(self, layer: Attention[Tensor]) -> tuple[Tensor, Tensor]:
        rows, purpose = self.batch.shape.rows, f"rotations {self._located.index(layer.frequencies)}"
        return (
            self.workspace.rows("places", torch.int32, rows, 3),
            self.workspace.rows(purpose, torch.float32, rows, 2 * layer.head_dim),
        )

    def _queries(self, layer: Attention[Tensor]) -> list[Tensor]:
        rows, width = self.batch.shape.rows, layer.heads * layer.head_dim
        purposes = ("queries", "sink queries")
        return [self.workspace.rows(name, self.cache.dtype, rows, width) for name in purposes]

    def _rotate_and_store(self, qkv: Tensor, layer: Attention[Tensor]) -> Launch:
        pairs = power_of_two(layer.head_dim // 2)
        vectors = max(1, _ROTARY_TILE // pairs)
        return launch(
            rotate_and_store,
            (tiles(qkv.numel() // layer.head_dim, vectors),),
            *(
                qkv,
                layer.query_norm,
                layer.key_norm,
                *self._locations(layer),
                *self._queries(layer),
            ),
            *(self.cache[layer.layer], len(qkv)),
            EPS=layer.eps,
            HEADS=layer.heads,
            KV_HEADS=layer.kv_heads,
            HALF=layer.head_dim // 2,
            VECTORS=vectors,
            PAIRS=pairs,
        )

    def _attend(
        self, layer: Attention[Tensor], out: Tensor, blocks: Tensor, queries: int, splits: int
    ) -> Tape:
        programs, group = len(blocks) * layer.kv_heads, layer.heads // layer.kv_heads
        dims = max(16, power_of_two(layer.head_dim))
        sizes = {
            "KV_HEADS": layer.kv_heads,
            "GROUP": group,
            "DIM": layer.head_dim,
            "QUERIES": queries,
            "DIMS": dims,
        }
        partials: list[Tensor | None] = [None, None]
        if splits > 1:
            partials = [
                self.workspace.buffer(name, torch.float32, self._most_programs, queries, width)
                for name, width in (("partial sums", layer.head_dim), ("partial weights", 2))
            ]
        tape: Tape = [
            launch(
                attend,
                (programs, splits),
                *(*self._queries(layer), self.cache[layer.layer], blocks, self.batch.pages, out),
                *(*partials, layer.sliding_window or NO_LIMIT),
                SCALE=math.log2(math.e) / math.sqrt(layer.head_dim),
                KEYS=min(64, max(16, _KEY_TILE_VALUES // dims)),
                **sizes,
                # Looking up pages takes half of the stages, so 5 keep two tiles on their way.
                num_stages=3 if queries == WIDE_QUERIES else 5,
                num_warps=8 if queries * dims > _KEY_TILE_VALUES else 4,  # Or the sums would spill.
            )
        ]
        if splits > 1:
            arguments = (*partials, blocks, out, splits)
            tape.append(launch(merge, (programs, group), *arguments, SPLITS=MAX_SPLITS, **sizes))
        return tape
