"""What needs no running Ray: the routing policy, refusals, and moving pages between runners."""

import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import callboard
from callboard.cluster import open_cluster
from callboard.cluster.routing import POPULAR, PrefixMap, choose, page_keys
from callboard.testing import ScriptedModel
from callboard.testing.tiny import tiny_model

PROMPT = list(range(330))
KEYS = page_keys(b"", PROMPT)


def replica(sequences, cached=()):
    prefixes = PrefixMap(100)
    prefixes.add(list(cached))
    return SimpleNamespace(sequences=sequences, prefixes=prefixes, requests=0)


@pytest.mark.parametrize(
    ("load", "users", "stays"), [(8, 0, True), (40, 0, False), (8, POPULAR, False)]
)
def test_a_hit_outweighs_some_load_unless_its_prefix_is_worth_copying(load, users, stays):
    warm, idle = replica(load, KEYS), replica(0)
    chosen = choose([idle, warm], len(PROMPT), KEYS, Counter(dict.fromkeys(KEYS, users)))
    assert chosen is (warm if stays else idle)


def test_the_map_forgets_ends_first_and_tells_salts_apart():
    prefixes = PrefixMap(len(KEYS))
    prefixes.add(KEYS)
    salted = page_keys(b"salt", PROMPT[:48])
    assert prefixes.hits(salted) == 0
    prefixes.add(salted)
    assert prefixes.hits(KEYS) == len(KEYS) - 3


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("source", "settings", "named"),
    [
        ("name", {"replicas": 0}, "replicas"),
        ("name", {"prefill_replicas": -1}, "prefill_replicas"),
        ("name", {"max_runing": 1}, "max_runing"),
        ("name", {"speculate": ScriptedModel()}, "speculate"),
        ("name", {"ray_options": {"lifetime": "detached"}}, "lifetime"),
        (ScriptedModel(), {}, "source"),
        (ScriptedModel, {"dtype": "float32"}, "dtype"),
    ],
)
async def test_bad_settings_are_refused_before_ray_starts(source, settings, named, monkeypatch):
    monkeypatch.delattr("ray.init")
    with pytest.raises(callboard.InvalidRequest, match=named):
        async with open_cluster(source, **settings):
            pass


def test_ray_is_imported_only_for_a_cluster_and_its_absence_is_explained():
    program = (
        "import sys, callboard, callboard.cli; assert 'ray' not in sys.modules;"
        "sys.modules['ray'] = None; import callboard.cluster"
    )
    outcome = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "`cluster` extra" in outcome.stderr.splitlines()[-1]


@pytest.mark.anyio
@pytest.mark.parametrize("backend", ["cpu", "reference"])
async def test_pages_carry_all_that_a_prompt_left(backend):
    """The second runtime has the pages of another prompt, until they are written over."""
    model, options = tiny_model(backend=backend, dtype="bfloat16"), {"max_tokens": 8, "seed": 1}
    async with callboard.open_runtime(model) as first, callboard.open_runtime(model) as second:
        prompts = [[*range(start, start + 32), 9] for start in (0, 100)]
        for runtime, prompt in zip((first, second), prompts, strict=True):
            await runtime.generate(prompt, max_tokens=1)
        rows = await first._batch._driver.on_runner(lambda runner: runner.read_pages([0, 1]))
        assert (rows.dtype, len(rows)) == (np.uint8, 2)
        await second._batch._driver.on_runner(lambda runner: runner.write_pages([0, 1], rows))
        ours = await second.generate(prompts[1], **options)
        assert ours.logprobs == (await first.generate(prompts[0], **options)).logprobs
