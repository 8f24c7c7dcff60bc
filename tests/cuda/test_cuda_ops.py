"""Each operation's kernels against the reference back end."""

import math

import attrs
import pytest
import torch
from cuda_harness import (
    DEVICE,
    DTYPES,
    EXACT,
    TOLERANCE,
    noise,
    open_lane,
    plan_of,
    run_tape,
    segment,
    tiny_config,
)

from callboard_runtime.backends.cuda.attention import AttentionRecorder
from callboard_runtime.backends.cuda.batch import Batch, encode_batch
from callboard_runtime.backends.cuda.ops import RecordingOps
from callboard_runtime.backends.cuda.workspace import Workspace
from callboard_runtime.backends.reference import ReferenceOps
from callboard_runtime.backends.reference_weights import TorchLinear
from callboard_runtime.models.ops import Attention
from callboard_runtime.models.stock import Site
from callboard_runtime.scheduling.plan import PAGE_SIZE, pages_for
from callboard_runtime.scheduling.window import SinkWindow

PAGES = 80
PREVIOUS_TOKENS = [7, 11, 13]


class Pair:
    """One plan's operations on both back ends. Slots that the plan has no use for hold NaN."""

    def __init__(self, *segments, dtype=EXACT, deterministic=False, **config):
        self.config = config = tiny_config(num_hidden_layers=1, **config)
        self.plan, self.dtype, self.lane = plan_of(*segments), dtype, open_lane()
        cache = torch.full((PAGES, 1, 2, PAGE_SIZE, config.kv_heads, config.head_dim), math.nan)
        for each in segments:
            for slot in range(each.start - each.skipped * PAGE_SIZE):
                page = each.pages[slot // PAGE_SIZE]
                cache[page, 0, :, slot % PAGE_SIZE] = noise(*cache.shape[-2:], seed=2 * slot + page)
                cache[page, 0, 1, slot % PAGE_SIZE] = noise(*cache.shape[-2:], seed=slot + 9999)
        self.reference = ReferenceOps(self.plan.segments, cache, PREVIOUS_TOKENS)
        self.cache = self.on_device(self.in_our_layout(cache))

        group = config.heads // config.kv_heads
        self.shape, upload = encode_batch(self.plan, group, deterministic)
        words = torch.frombuffer(bytearray(upload + bytes(16)), dtype=torch.int32).to(DEVICE)
        batch = Batch.within(words, self.shape, group)
        workspace = Workspace(DEVICE, self.shape.rows)
        results = torch.tensor([[t, -1] for t in PREVIOUS_TOKENS], dtype=torch.int32, device=DEVICE)
        attention = AttentionRecorder(batch, self.cache, workspace, self.lane.processors)
        self.ops = RecordingOps(batch, results, attention, workspace, deterministic)

    @staticmethod
    def in_our_layout(cache):
        return cache.permute(1, 0, 2, 4, 3, 5).flatten(2, 3).contiguous()

    def on_device(self, tensor):
        return None if tensor is None else tensor.to(DEVICE, self.dtype, copy=True)

    def padded(self, rows):
        padding = torch.full((self.shape.rows - len(rows), rows.shape[1]), math.nan)
        return self.on_device(torch.cat([rows, padding]))

    def check(self, *pairs, equal_nan=False):
        run_tape(self.lane, self.ops.tape)
        self.lane.close()
        tolerance = TOLERANCE[self.dtype] / 4
        for actual, expected in pairs:
            actual = actual[: len(expected)].float().cpu()
            torch.testing.assert_close(
                actual, expected, atol=tolerance, rtol=tolerance, equal_nan=equal_nan
            )

    def check_attention(self, *, sliding_window=None, norms=True, equal_nan=False):
        config = self.config
        gains = [1 + noise(config.head_dim, seed=s).sign() / 4 if norms else None for s in (1, 2)]
        sizes = (config.heads, config.kv_heads, config.head_dim, config.frequencies)
        layer = Attention(0, *sizes, sliding_window, *gains, config.eps)
        qkv = noise(self.plan.rows, (config.heads + 2 * config.kv_heads) * config.head_dim)
        query_norm, key_norm = map(self.on_device, gains)
        ours = attrs.evolve(layer, query_norm=query_norm, key_norm=key_norm)
        actual, expected = (
            self.ops.attend(self.padded(qkv), ours),
            self.reference.attend(qkv, layer),
        )
        self.check((actual, expected), equal_nan=equal_nan)
        stored = self.in_our_layout(self.reference.cache)
        tolerance = TOLERANCE[self.dtype] / 4
        torch.testing.assert_close(
            self.cache.float().cpu(), stored, atol=tolerance, rtol=tolerance, equal_nan=True
        )
        return expected


def segments(*spans, window=None):
    """A segment for each (start, rows), on scattered pages, less those that the window drops."""
    free = [page * 37 % PAGES for page in range(PAGES)]
    made = []
    for start, rows in spans:
        skipped = 0
        if window:
            skipped = max(0, window.evicted(start + 1).stop // PAGE_SIZE - pages_for(window.sinks))
        pages = [free.pop() for _ in range(pages_for(start + rows) - skipped)]
        made.append(segment([1] * rows, start, pages, skipped=skipped, window=window))
    return made


@pytest.mark.parametrize("width", [24, 1100])
def test_embed_takes_known_tokens_and_the_previous_ticks(width):
    pair = Pair(segment([5, 0, 19], pages=[0]), segment([~2], pages=[1]), segment([~0], pages=[2]))
    table = noise(20, width)
    pair.check(
        (
            pair.ops.embed(TorchLinear(pair.on_device(table))),
            pair.reference.embed(TorchLinear(table)),
        )
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "has_delta"), [(24, True), (24, False), (1100, True)])
def test_add_norm(dtype, width, has_delta):
    pair = Pair(*segments((0, 5)), dtype=dtype)
    residual, delta, weight = noise(5, width), noise(5, width, seed=1), noise(width, seed=2)
    actual = pair.ops.add_norm(
        pair.padded(residual).float(),
        pair.padded(delta) if has_delta else None,
        pair.on_device(weight),
        0.1,
    )
    expected = pair.reference.add_norm(residual, delta if has_delta else None, weight, 0.1)
    pair.check(*zip(actual, expected, strict=True))


@pytest.mark.parametrize("operation", ["linear", "gated_linear"])
@pytest.mark.parametrize(
    ("rows", "inputs", "biased", "deterministic", "dtype"),
    [
        (1, 256, False, False, DTYPES[1]),
        (3, 150, True, False, DTYPES[0]),
        (40, 128, False, False, DTYPES[0]),
        (70, 150, True, True, DTYPES[1]),
        (150, 128, False, True, DTYPES[0]),
    ],
)
def test_products(operation, rows, inputs, biased, deterministic, dtype):
    pair = Pair(*segments((0, rows)), dtype=dtype, deterministic=deterministic)
    x, weight = noise(rows, inputs), noise(140, inputs, seed=1) / 16
    bias = noise(140, seed=2) if biased else None
    matrix = TorchLinear(pair.on_device(weight), pair.on_device(bias))
    rest = (Site(),) if operation == "linear" else (Site(), "silu")
    actual = getattr(pair.ops, operation)(pair.padded(x), matrix, *rest)
    pair.check((actual, getattr(pair.reference, operation)(x, TorchLinear(weight, bias), *rest)))


def test_keep_outputs_keeps_two_tensors_of_one_shape_apart():
    pair = Pair(segment([1] * 20, 0, [0, 1], targets=[3, 4]), segment([1] * 3, 0, [2], draws=2))
    tensors = [noise(23, 40, seed=seed) for seed in range(2)]
    pair.check(
        *[(pair.ops.keep_outputs(pair.padded(x)), pair.reference.keep_outputs(x)) for x in tensors]
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype"),
    [(4, 2, 64, DTYPES[0]), (3, 1, 6, DTYPES[1]), (2, 2, 160, DTYPES[1]), (70, 1, 2, EXACT)],
)
def test_attention_in_a_mixed_batch(heads, kv_heads, head_dim, dtype):
    spans = [(70, 1), (0, 1), (63, 3)] + ([(50, 37)] if heads < 16 else [])
    config = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    Pair(*segments(*spans), dtype=dtype, **config).check_attention(norms=head_dim != 6)


@pytest.mark.parametrize("spans", [[(300, 1)], [(520, 3), (2, 1)]])
@pytest.mark.parametrize("sliding_window", [None, 100])
def test_attention_with_split_keys(spans, sliding_window):
    pair = Pair(*segments(*spans))
    pair.check_attention(sliding_window=sliding_window)
    assert pair.ops.tape[-1].kernel.__name__ == "merge"


@pytest.mark.parametrize("sliding_window", [1, 17, 70])
def test_attention_in_a_sliding_window(sliding_window):
    Pair(*segments((100, 40), (130, 1))).check_attention(sliding_window=sliding_window)


@pytest.mark.parametrize(
    ("window", "spans", "sliding_window"),
    [
        (SinkWindow(4, 24), [(10, 40), (23, 1), (24, 1), (5_000_000, 9)], None),
        (SinkWindow(70, 100), [(1000, 1), (90, 20)], None),
        (SinkWindow(0, 20), [(200, 2)], None),
        (SinkWindow(4, 24), [(10, 40), (300, 1)], 22),
        (SinkWindow(4, 300), [(2_000_000_000, 2)], None),
        (SinkWindow(4, 2**40), [(20, 1)], None),
    ],
)
def test_attention_in_a_sink_window(window, spans, sliding_window):
    Pair(*segments(*spans, window=window)).check_attention(sliding_window=sliding_window)


@pytest.mark.parametrize("in_values", [0, 1])
@pytest.mark.parametrize("span", [(300, 1), (70, 20)])
def test_a_nan_in_the_cache_reaches_its_own_sequence_alone(in_values, span):
    sick, healthy = segments(span, (20, 1))
    pair = Pair(sick, healthy)
    pair.reference.cache[sick.pages[2], 0, in_values, 3] = math.nan
    pair.cache[0, sick.pages[2], in_values, 3] = math.nan
    expected = pair.check_attention(equal_nan=True)
    assert expected[:-1].isnan().all()
    assert expected[-1].isfinite().all()
