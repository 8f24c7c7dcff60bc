"""`update_weights`: the same as loading the new weights, with no stale page and no bystander."""

import copy

import anyio
import pytest
import torch
from gguf import GGMLQuantizationType

import callboard
from callboard.testing import ScriptedModel, tiny_model
from tests.architectures.kit import assert_matches, save_family, tokens
from tests.loading.gguf_files import save_random_gguf
from tests.support import assert_clean, bits, gather, save_random_checkpoint
from tests.weights.kit import save_adapter

pytestmark = pytest.mark.anyio
on_trio = pytest.mark.parametrize("anyio_backend", ["trio"])

NORM = "model.norm.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newer")
    save_random_checkpoint(folder, seed=5, shard_size="100KB", attention_bias=True, mlp_bias=True)
    return folder


async def probe(runtime, **options):
    return await runtime.generate(tokens(50), max_tokens=8, seed=1, **options)


async def fresh(source, **settings):
    async with callboard.open_runtime(source, device="cpu", **settings) as runtime:
        return bits(await probe(runtime))


async def test_an_update_under_a_pause_leaves_no_stale_page(base, newer):
    async with (
        callboard.open_runtime(base.model) as runtime,
        callboard.open_runtime(base.model) as bystander,
    ):
        before = await probe(runtime)
        async with runtime.stream(tokens(50), max_tokens=400, temperature=0) as live:
            await anext(aiter(live))
            await runtime.pause()
            drawn = runtime.statistics().tokens_generated - 8
            assert await runtime.update_weights(newer) == 1
            assert runtime.statistics().tokens_generated - 8 == drawn < 400
            runtime.resume()
            spanning = await live.result()
        after = await probe(runtime)
        assert bits(after) == await fresh(newer) != bits(before)
        assert [r.weight_version for r in (before, spanning, after)] == [0, 1, 1]

        # The live request kept its tokens, and went on as if they had been its prompt.
        prompt = tokens(50) + spanning.token_ids[:drawn]
        rest = await runtime.generate(prompt, max_tokens=400 - drawn, temperature=0, cache_salt="x")
        assert rest.logprobs == spanning.logprobs[drawn:]

        await runtime.reset()
        assert bits(await probe(runtime)) == bits(after)
        assert bits(await probe(bystander)) == bits(before)
        await assert_clean(runtime)


@on_trio
@pytest.mark.parametrize(
    ("family", "placement"),
    [
        ("qwen2", {"backend": "reference"}),
        ("qwen2", {}),
        ("qwen2", {"dtype": "bfloat16"}),
        ("qwen2", {"quantize": "int8"}),
        ("qwen2", {"quantize": "int4"}),
        ("gemma3_text", {}),
        ("qwen3_5_text", {}),
    ],
)
async def test_any_subset_is_the_same_as_loading_the_result(tmp_path, family, placement):
    trained = save_family(tmp_path / "old", family)
    target = dict(save_family(tmp_path / "new", family, seed=1).named_parameters())
    async with callboard.open_runtime(tmp_path / "old", device="cpu", **placement) as runtime:
        for step in range(3):  # Every third parts each fused matrix, and weights from biases.
            subset = dict(list(trained.named_parameters())[step::3])
            with torch.no_grad():
                for name, parameter in subset.items():
                    parameter.copy_(target[name])
            await runtime.update_weights(subset)
            trained.save_pretrained(tmp_path / "now")
            assert bits(await probe(runtime)) == await fresh(tmp_path / "now", **placement)


@on_trio
@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight", None])
async def test_a_tied_head_stays_tied_and_tensors_are_copied(tmp_path, name):
    oracle = save_random_checkpoint(tmp_path, tie_word_embeddings=True)
    async with callboard.open_runtime(tmp_path, device="cpu") as runtime:
        oracle.lm_head.weight.data.mul_(-0.5)
        state = copy.deepcopy(oracle.state_dict())
        await runtime.update_weights({name: state[name]} if name else state)
        for tensor in state.values():
            tensor.zero_()
        await assert_matches(runtime, oracle, tokens(9))


@on_trio
async def test_adapters_apply_over_the_new_weights(base, tmp_path):
    trained = save_random_checkpoint(tmp_path, seed=5, attention_bias=True, mlp_bias=True)
    oracle = save_adapter(tmp_path / "lora", trained)
    async with callboard.open_runtime(base.model) as runtime:
        adapter = await runtime.load_adapter(tmp_path / "lora")
        await runtime.update_weights(trained.state_dict())
        await assert_matches(runtime, oracle, tokens(9), adapter=adapter)


@on_trio
async def test_gguf_files_as_the_model_and_as_the_update(tmp_path):
    kind = GGMLQuantizationType.Q4_K
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    old, _ = save_random_gguf(tmp_path / "old", kind=kind)
    new, trained = save_random_gguf(tmp_path / "new", kind=kind, seed=1)
    settings = {"device": "cpu", "dtype": "float32"}
    async with callboard.open_runtime(old, backend="reference", **settings) as runtime:
        await runtime.update_weights(new)
        await assert_matches(runtime, trained, [3, 1, 4, 1, 5])
    async with callboard.open_runtime(new, **settings) as runtime:
        query = trained.get_parameter(QUERY)
        query.data.neg_()
        await runtime.update_weights({QUERY: query})
        oracle = save_adapter(tmp_path / "lora", trained)
        adapter = await runtime.load_adapter(tmp_path / "lora")
        await assert_matches(runtime, oracle, [3, 1, 4, 1, 5], adapter=adapter, tolerance=0.2)


async def test_a_failed_tick_loses_neither_the_update_nor_an_adapter(base, newer, monkeypatch):
    async with callboard.open_runtime(base.model) as runtime:
        adapter = await runtime.load_adapter(base.a)
        await runtime.update_weights(newer)
        expected = await probe(runtime, adapter=adapter)
        monkeypatch.setattr(runtime._batch._driver._engine, "collect", lambda: 1 / 0)
        result = await probe(runtime, adapter=adapter)
        assert (bits(result), result.weight_version) == (bits(expected), 1)
        assert runtime.statistics().restarts == 1


async def test_a_session_recomputes_its_pages():
    async with callboard.open_runtime(tiny_model()) as runtime:
        session = runtime.session(seed=1)
        await session.send("hello", max_tokens=4)
        await runtime.update_weights({QUERY: torch.eye(48)})
        result = await session.send("again", max_tokens=4)
        cold = await runtime.generate(session.messages[:-1], **result.options, cache_salt="cold")
        assert (result.usage.cached_tokens, bits(result)) == (0, bits(cold))


async def test_updates_that_race_or_are_cancelled_are_whole(base):
    updates = [{NORM: torch.full((70,), 0.5)}, {QUERY: torch.zeros(220, 70)}]
    async with callboard.open_runtime(base.model) as runtime:
        await runtime.update_weights(updates[0] | updates[1])
        expected = bits(await probe(runtime))
    async with callboard.open_runtime(base.model) as runtime:
        before = bits(await probe(runtime))
        with anyio.CancelScope() as scope:
            scope.cancel()
            await runtime.update_weights(updates[0])
        assert bits(await probe(runtime)) == before
        assert sorted(await gather(*map(runtime.update_weights, updates))) == [1, 2]
        assert bits(await probe(runtime)) == expected


@on_trio
@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"model.layers.9.mlp.up_proj.weight": torch.zeros(101, 70)}, "no tensor named .*9"),
        ({QUERY: torch.zeros(70, 220)}, r"q_proj.weight has shape \(70, 220\)"),
        ({QUERY: torch.zeros(220, 70, dtype=torch.int8)}, "floating-point"),
        ({QUERY: torch.zeros(220, 70, device="meta")}, "floating-point"),
        ({QUERY: [[0.0]]}, "torch tensor, not list"),
        ({"module." + NORM: torch.zeros(70)}, "two names"),
    ],
)
async def test_a_refused_update_changes_nothing(base, bad, named):
    async with callboard.open_runtime(base.model) as runtime:
        before = await probe(runtime)
        with pytest.raises(callboard.ModelError, match=named):
            await runtime.update_weights({NORM: torch.zeros(70)} | bad)
        after = await probe(runtime)
        assert (bits(after), after.weight_version) == (bits(before), 0)
        assert after.usage.cached_tokens == 48


@on_trio
async def test_bad_sources_are_refused(base, tmp_path):
    save_random_checkpoint(tmp_path / "wider", intermediate_size=102)
    save_random_checkpoint(tmp_path / "deeper", num_hidden_layers=4)
    sources = {
        "has shape": tmp_path / "wider",
        "no tensor named": tmp_path / "deeper",
        "absent": tmp_path / "absent",
        "holds no tensor": {},
        "not list": [],
    }
    async with callboard.open_runtime(base.model) as runtime:
        before = await probe(runtime)
        for named, source in sources.items():
            with pytest.raises(callboard.ModelError, match=named):
                await runtime.update_weights(source)
        assert bits(await probe(runtime)) == bits(before)
    async with callboard.open_runtime(ScriptedModel()) as runtime:
        with pytest.raises(callboard.InvalidRequest, match="update_weights is not supported"):
            await runtime.update_weights(tmp_path)
