"""The sampler's kernels against the reference sampler, on the same logits."""

import math
from array import array

import pytest
import torch
from cuda_harness import DEVICE, noise, open_lane, plan_of, run_tape, segment

from callboard_runtime.backends.cuda.outputs import decode_results, encode_outputs
from callboard_runtime.backends.cuda.sampler import PART, Sampler
from callboard_runtime.backends.cuda.sizes import bucket
from callboard_runtime.backends.reference_sampler import sample_outputs
from callboard_runtime.scheduling.plan import Sampling
from callboard_runtime.scheduling.steering import Edits, Steering, mask_bytes

LARGE = 2 * PART + 501


def drawing(position=0, draws=1, **sampling):
    return segment([1] * draws, position, draws=draws, sampling=Sampling(**sampling))


def check(segments, logits, steering=None):
    plan, lane, vocab_size = plan_of(*segments), open_lane(), logits.shape[1]
    rows = bucket(plan.outputs)
    sampler = Sampler(lane, vocab_size, rows)
    sampler.logits.fill_(math.nan)[: len(logits)] = logits.to(DEVICE)
    outputs = encode_outputs(plan, steering or {}, rows, vocab_size)
    upload = torch.frombuffer(outputs.upload, dtype=torch.int32).to(DEVICE)
    run_tape(lane, sampler.record(upload, 0, rows, outputs.stages))
    lane.close()
    results, alternatives = (
        buffer.words.cpu().numpy().data.cast("B")
        for buffer in (sampler.results, sampler.alternatives)
    )
    actual = decode_results(results[: plan.outputs * 8], alternatives, outputs.alternatives)

    expected = sample_outputs(plan, iter(logits), steering or {})
    assert actual.tokens == expected.tokens
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4, nan_ok=True)
    assert actual.alternatives.keys() == expected.alternatives.keys()
    for output, listed in expected.alternatives.items():
        if not math.isnan(expected.logprobs[output]):
            tokens, logprobs = zip(*actual.alternatives[output], strict=True)
            assert list(tokens) == [token for token, _ in listed]
            assert logprobs == pytest.approx([logprob for _, logprob in listed], abs=1e-4)
    return actual


def mask_of(allowed, vocab_size):
    return sum(1 << token for token in allowed).to_bytes(mask_bytes(vocab_size), "little")


def edits_of(*edits):
    tokens, scales, shifts = zip(*edits, strict=True)
    return Edits(array("i", tokens), array("f", scales), array("f", shifts))


def test_draws_use_the_shared_noise():
    seeds = [0, -1, 2**63 + 5, 2**70 + 9, 2**31]
    segments = [drawing(2**31 - 9, 2, temperature=0.9, seed=seed) for seed in seeds]
    assert len(set(check(segments, noise(1, LARGE).repeat(10, 1)).tokens)) == 10


def test_extreme_temperatures():
    logits = torch.randn(3, 300, generator=torch.Generator().manual_seed(0))
    check([drawing(temperature=t) for t in (1e-300, 1e-6, 1e300)], logits)


def test_greedy_takes_the_first_of_a_tie_and_ignores_filters():
    logits = noise(2, LARGE)
    logits[0, [PART + 7, PART + 9, 2 * PART]] = logits[1, -1] = 9
    sampled = check([drawing(), drawing(top_k=5, top_p=0.1, min_p=0.5)], logits)
    assert sampled.tokens == [PART + 7, LARGE - 1]


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({"top_k": 3}, 4),  # The third and fourth are tied.
        ({"top_p": 0.3}, 2),
        ({"top_k": 6, "top_p": 0.4}, 2),  # Top-p alone would keep 4.
        ({"min_p": 0.55}, 4),
    ],
)
def test_a_filter_keeps_exactly_the_tokens_that_it_should(filters, kept):
    """Each row's noise favours another of the likeliest tokens, so the edge is tried."""
    logits = torch.tensor([1.0, 0.9, 0.8, 0.8, 0.5, 0.45, 0.4, 0.35]).log() - 1
    every = [drawing(p, temperature=1.0) for p in range(200)]
    unfiltered = sample_outputs(plan_of(*every), iter([logits] * 200), {}).tokens
    positions = [unfiltered.index(token) for token in (kept - 1, kept)]
    segments = [drawing(p, temperature=1.0, **filters) for p in positions]
    tokens = check(segments, logits.repeat(2, 1)).tokens
    assert tokens[0] == kept - 1
    assert tokens[1] < kept


def test_filters_across_parts_beside_rows_without_them():
    logits = noise(5, LARGE) * 2
    logits[1] -= 40
    segments = [
        drawing(temperature=3.0, top_k=40, seed=1),
        drawing(temperature=1.5, top_k=900, top_p=0.2, min_p=0.01, seed=2),
        drawing(temperature=2.0, top_p=1e-60, seed=3),
        drawing(temperature=2.0, top_k=2**40, seed=4),
        segment([1], targets=[LARGE - 1], draws=0, sampling=Sampling(1.0, top_k=2)),
    ]
    check(segments, logits)


@pytest.mark.parametrize(("vocab_size", "count"), [(LARGE, 32), (5, 32), (300, 1)])
def test_scores_and_alternatives(vocab_size, count):
    logits = noise(3, vocab_size).mul(4).round()  # Many ties.
    scoring = segment([1, 1], targets=[4], sampling=Sampling(top_logprobs=count))
    check([drawing(), scoring], logits)


def test_steering():
    logits = noise(7, LARGE)
    logits[:, 5], logits[:, 6] = 8, -0.5
    best, allowed = int(logits[2].topk(2).indices[1]), [31, 32, PART + 63, LARGE - 1]
    many = [(token, 1.0, -20.0) for token in range(1000)] + [(1000, 1.0, 20.0)]
    steering = {
        0: Steering(mask=mask_of(allowed, LARGE)),
        1: Steering(logits=noise(LARGE, seed=5)),
        2: Steering(edits=edits_of((5, 4.0, 0.0))),
        3: Steering(edits=edits_of((6, 20.0, 17.0), (7, 1.0, -math.inf))),
        4: Steering(noise(LARGE, seed=6), edits_of((9, 1.0, math.inf)), mask_of(allowed, LARGE)),
        5: Steering(edits=edits_of(*many)),
        6: Steering(),
    }
    segments = [drawing(temperature=1.0, top_k=2, top_logprobs=2), drawing(draws=6)]
    tokens = check(segments, logits, steering).tokens
    assert {tokens[0], tokens[4]} <= set(allowed)
    assert [tokens[output] for output in (2, 3, 5, 6)] == [best, 5, 1000, 5]


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_rows_that_are_not_finite_give_token_0_and_nan():
    logits = noise(7, LARGE)
    logits[0, -1], logits[1, PART], logits[2], logits[3, 8] = (
        math.nan,
        math.inf,
        -math.inf,
        math.nan,
    )
    logits[6, : 2 * PART] = -math.inf
    steering = {4: Steering(mask=mask_of([], LARGE)), 5: Steering(logits=logits[0])}
    segments = [
        drawing(draws=2, temperature=1.0, top_p=0.5, top_logprobs=2),
        drawing(),
        segment([1], targets=[3], draws=0),
        drawing(draws=3, temperature=1.0),
    ]
    sampled = check(segments, logits, steering)
    assert [math.isnan(logprob) for logprob in sampled.logprobs] == [True] * 6 + [False]
