"""The tokenizer and the chat template that a GGUF file holds."""

import pytest
import tokenizers
import transformers

import callboard
from callboard_runtime.models.gguf.file import GgufFile
from callboard_runtime.models.gguf.vocabulary import read_text
from tests.loading.gguf_files import byte_level_metadata, save_random_gguf, write_gguf
from tests.support import SMOL, user

TEXTS = [
    "Hello, world! It's 1234567 o'clock; I'LL pay $3.50.",
    "  two  spaces\n\n\ttabs \r\n and trailing   ",
    "naïve cafe\N{COMBINING ACUTE ACCENT} 東京 🦙 ½",
    "<|im_start|>user\ndef f(x):\n    return x**2<|im_end|>",
]


def text_of(tmp_path, metadata):
    return read_text(GgufFile(write_gguf(tmp_path / "vocabulary.gguf", "llama", metadata, {})))


@pytest.fixture(scope="module")
def original():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_model_tokenizes_and_chats_as_its_original(tmp_path, original, smol):
    metadata = byte_level_metadata(smol._parts.tokenizer._backend, "smollm")
    metadata["tokenizer.chat_template"] = original.chat_template
    metadata["tokenizer.ggml.eos_token_id"] = original.eos_token_id
    path, _ = save_random_gguf(tmp_path, metadata=metadata, vocab_size=49152, hidden_size=32)
    async with callboard.open_runtime(path, device="cpu") as runtime:
        for text in TEXTS:
            ids = await runtime.tokenize(text)
            assert ids == smol._parts.tokenizer.encode(text)
            assert await runtime.detokenize(ids) == text
        chat = original.apply_chat_template(user(TEXTS[0]), add_generation_prompt=True)
        assert await runtime.tokenize(user(TEXTS[0])) == chat["input_ids"]
        assert original.eos_token_id in runtime.model.info.eos_token_ids
        result = await runtime.generate(user("Yes?"), regex="yes|no")
        assert result.text in ("yes", "no")


def test_qwen_splits_and_composes_as_transformers_does(tmp_path):
    qwen = transformers.Qwen2Tokenizer().train_new_from_iterator(TEXTS * 3, 400).backend_tokenizer
    qwen.add_tokens(["<think>"])
    ours = text_of(tmp_path, byte_level_metadata(qwen, "qwen2")).tokenizer
    for text in [*TEXTS, "<think>It's</think>"]:
        assert ours.encode(text, add_special_tokens=True) == qwen.encode(text).ids
    assert "<think>" not in ours.control_tokens


def test_llama3_takes_whole_words_and_digits_in_threes_after_bos(tmp_path):
    pieces = ["<s>", "1", "2", "3", "4", "123", "1234"]
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    metadata = byte_level_metadata(plain, "llama-bpe") | {"tokenizer.ggml.bos_token_id": 0}
    metadata["tokenizer.ggml.tokens"].append("12")
    metadata["tokenizer.ggml.token_type"].append(1)
    metadata["tokenizer.ggml.merges"] = ["1 2"]
    ours = text_of(tmp_path, metadata).tokenizer
    assert ours.encode("1234", add_special_tokens=True) == [0, 5, 4]


SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "<0xC3>", "<0xA9>", *"▁abc", "ab", "bc", "▁a"],
    "tokenizer.ggml.token_type": [2, 3, 6, 6, *[1] * 7],
    "tokenizer.ggml.scores": [0.0] * 8 + [-2.0, -1.0, -3.0],
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.unknown_token_id": 0,
}


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    ours = text_of(tmp_path, SENTENCEPIECE).tokenizer
    ids = ours.encode("abc abé", add_special_tokens=True)
    assert ids == [1, 10, 9, 4, 8, 2, 3]  # <s> ▁a bc ▁ ab é
    assert ours.decode(ids[1:]) == "abc abé"
    assert ours.adds_leading_space
    bare = {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_bos_token": False}
    ours = text_of(tmp_path, SENTENCEPIECE | bare).tokenizer
    assert ours.encode("abc", add_special_tokens=True) == [5, 9]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}, "pre-tokenizer 'new'"),
        ({"tokenizer.ggml.model": "gpt2"}, "tokenizer.ggml.pre is missing"),
        ({"tokenizer.ggml.bos_token_id": 11}, "bos_token_id=11 is outside"),
        ({"tokenizer.ggml.token_type": [1]}, "inconsistent"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(tmp_path, changes, cause):
    with pytest.raises(callboard.ModelError, match=cause):
        text_of(tmp_path, SENTENCEPIECE | changes)
