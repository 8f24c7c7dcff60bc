import pytest
from huggingface_hub import hf_hub_download
from openai.types import Completion

import callboard
from callboard.testing import ScriptedModel
from tests.service.harness import CHAT, COMPLETIONS, error_of, serving
from tests.support import SMOL, assert_clean, edit_json, user

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("ab", ["AB"]),
        ([97, 98], ["AB"]),
        (["ab", "cde"], ["AB", "CDE"]),
        ([[97, 98], [99]], ["AB", "C"]),
    ],
)
async def test_each_form_of_prompt_with_two_choices(prompt, texts):
    async with serving(ScriptedModel(str.upper)) as service:
        response = await service.ask(COMPLETIONS, prompt=prompt, n=2)
        *events, _ = await service.events(COMPLETIONS, prompt=prompt, n=2)
    whole = Completion.model_validate(response.json())
    expected = list(enumerate(text for text in texts for _ in range(2)))
    assert [(choice.index, choice.text) for choice in whole.choices] == expected
    assert whole.usage.prompt_tokens == len("".join(texts))
    for index, text in expected:
        parts = [c for event in events for c in event["choices"] if c["index"] == index]
        assert "".join(part["text"] for part in parts) == text
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["stop"]


async def test_echo_with_logprobs_streams_as_it_comes_whole():
    fields = {"prompt": ["aé", "b"], "echo": True, "logprobs": 2, "n": 2, "max_tokens": 2}
    async with serving(ScriptedModel("xyz")) as service:
        choices = (await service.ask(COMPLETIONS, **fields)).json()["choices"]
        *events, _ = await service.events(COMPLETIONS, **fields)
    assert [choice["text"] for choice in choices] == ["aéxy", "aéxy", "bxy", "bxy"]
    first = choices[0]["logprobs"]
    assert first["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9", "x", "y"]
    assert first["text_offset"] == [0, 1, 1, 2, 3]
    assert first["token_logprobs"] == [None, -0.5, -0.5, -0.5, -0.5]
    assert first["top_logprobs"][0] is None
    assert first["top_logprobs"][-1] == {"y": -0.5, "z": -11}
    for choice in choices:
        parts = [c for event in events for c in event["choices"] if c["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        for name, column in choice["logprobs"].items():
            assert [item for part in parts for item in part["logprobs"][name]] == column


async def test_a_prompt_is_scored_with_no_new_tokens():
    fields = {"prompt": [97, 98, 99], "echo": True, "logprobs": 0, "max_tokens": 0}
    async with serving(ScriptedModel()) as service:
        [choice] = (await service.ask(COMPLETIONS, **fields)).json()["choices"]
        [streamed] = (await service.events(COMPLETIONS, **fields))[0]["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("abc", "length")
    assert choice["logprobs"]["token_logprobs"] == [None, -0.5, -0.5]
    assert streamed["logprobs"] == choice["logprobs"]


async def test_one_bad_prompt_refuses_the_list_before_any_event():
    async with serving(ScriptedModel()) as service:
        response = await service.ask(COMPLETIONS, prompt=[[1], [2], [99999]], stream=True)
        assert error_of(response, 400)["param"] == "prompt"
        await assert_clean(service.runtime)


async def test_tokenize_and_detokenize():
    async with serving(ScriptedModel()) as service:
        post = service.http.post
        chat = (await post("/tokenize", json={"messages": user("hi"), "thinking": True})).json()
        text = (await post("/detokenize", json={"tokens": chat["tokens"]})).json()["prompt"]
        plain = (await post("/tokenize", json={"prompt": "hi"})).json()
        assert error_of(await post("/detokenize", json={"tokens": [-1]}), 400)["param"] == "tokens"
        error_of(await post("/tokenize", json={}), 400)
    assert text == "<|start|>user\nhi<|end|><|start|>assistant\n<think>"
    assert plain == {"tokens": [104, 105], "count": 2}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_real_model_answers_as_it_does_in_the_library(smol):
    text, options = "The capital of France is Paris.", {"max_tokens": 8, "seed": 1}
    async with serving(smol) as service:
        runtime = service.runtime
        ids = (await service.http.post("/tokenize", json={"messages": user("hi")})).json()["tokens"]
        assert ids == await runtime.tokenize(user("hi"))
        chat = (await service.ask(CHAT, **options)).json()
        expected = await runtime.generate(user("hi"), **options)
        assert chat["choices"][0]["message"]["content"] == expected.text
        echo = await service.ask(COMPLETIONS, prompt=text, echo=True, logprobs=1, max_tokens=0)
        scored = await runtime.generate(text, max_tokens=0, prompt_logprobs_from=0)
    logprobs = echo.json()["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"] == scored.prompt_logprobs
    assert all(map(text.startswith, logprobs["tokens"], logprobs["text_offset"]))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_checkpoints_defaults_hold_unless_a_value_is_given(tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(hf_hub_download(SMOL, name))
    edit_json(tmp_path / "generation_config.json", do_sample=True, temperature=0.6, top_k=20)
    async with serving(callboard.load_model(tmp_path, device="cpu")) as service:
        effective = [
            (await service.ask(COMPLETIONS, prompt=[1], max_tokens=1, **given)).json()["options"]
            for given in ({}, {"temperature": None}, {"temperature": 0})
        ]
    assert [(o["temperature"], o["top_k"]) for o in effective] == [(0.6, 20), (0.6, 20), (0, 20)]
