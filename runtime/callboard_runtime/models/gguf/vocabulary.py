"""Rebuilds the tokenizer and the chat template that a GGUF file was made from."""

import attrs
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from callboard_runtime.errors import ModelError, as_model_error
from callboard_runtime.models.gguf.file import GgufFile
from callboard_runtime.models.text_files import TextFiles

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_LONGEST_PIECE = 1024
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
"""GGUF's types of token."""
_ROLES = {role: role for role in ("bos", "eos", "eot", "eom")}
_ROLES |= {"unknown": "unk", "padding": "pad"}
_ENDINGS = ("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>")
"""A file names one EOS token, where generation_config.json listed these too."""


@attrs.frozen
class _Splitting:
    """What a pre-tokenizer's name stands for. Without a pattern, text is split as for GPT-2."""

    pattern: str | None = None
    lone_digits: bool = False
    composes: bool = False
    whole_words: bool = False
    """Whether a word that is a token needs no merges to get there."""
    adds_bos: bool = False


_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_REST = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_LLAMA3 = _Splitting(rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}", whole_words=True, adds_bos=True)
_QWEN2 = _Splitting(rf"{_WORDS}|\p{{N}}|{_REST}", composes=True)
_SPLITTINGS = {
    "gpt-2": _Splitting(),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting(lone_digits=True)),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), _LLAMA3),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _Splitting(_LLAMA3.pattern)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "tekken": _Splitting(
        rf"{_CASED_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
        whole_words=True,
        adds_bos=True,
    ),
}


def read_text(file: GgufFile) -> TextFiles:
    kind = file.get("tokenizer.ggml.model", str, "none")
    if kind in ("none", "no_vocab"):
        return TextFiles()
    if kind not in ("gpt2", "llama"):
        raise ModelError(f"{file.path}: the tokenizer {kind!r} is not supported")
    pieces = file.get("tokenizer.ggml.tokens", list)
    named_tokens = {}
    for role, ours in _ROLES.items():
        if (key := f"tokenizer.ggml.{role}_token_id") in file.metadata:
            if not 0 <= (id_ := file.get(key, int)) < len(pieces):
                raise ModelError(f"{file.path}: {key}={id_} is outside the vocabulary")
            named_tokens[f"{ours}_token"] = pieces[id_]
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {name: file.get(key, str) for name, key in keys.items() if key in file.metadata}
    endings = [named_tokens.get(role, "") for role in ("eot_token", "eom_token")]
    with as_model_error(f"{file.path}: the tokenizer is inconsistent"):
        backend = _build(file, kind, pieces, named_tokens)
        return TextFiles.of(backend, templates, named_tokens, [*endings, *_ENDINGS])


def _build(
    file: GgufFile, kind: str, pieces: list[str], named_tokens: dict[str, str]
) -> tokenizers.Tokenizer:
    types = file.get("tokenizer.ggml.token_type", list, [_NORMAL] * len(pieces))
    if len(types) != len(pieces):
        raise ValueError(f"it has {len(pieces)} tokens, and types for {len(types)}")
    # Backwards, so that a piece that is listed twice keeps its first id.
    ids = {pieces[id_]: id_ for id_ in reversed(range(len(pieces))) if types[id_] != _UNUSED}
    if kind == "gpt2":
        backend, adds_bos = _byte_level(file, ids)
    else:
        backend, adds_bos = _sentencepiece(file, ids, types, named_tokens.get("unk_token")), True
    backend.add_tokens(
        [
            AddedToken(piece, special=type_ != _USER_DEFINED, normalized=False)
            for piece, type_ in zip(pieces, types, strict=True)
            if type_ in (_CONTROL, _UNKNOWN, _USER_DEFINED)
        ]
    )
    template, added = ["$A"], []
    for role, default, place in (("bos", adds_bos, 0), ("eos", False, 2)):
        if file.get(f"tokenizer.ggml.add_{role}_token", bool, default):
            piece = named_tokens[f"{role}_token"]
            template.insert(place, role)
            added.append({"id": role, "ids": [ids[piece]], "tokens": [piece]})
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=added)
    return backend


def _byte_level(file: GgufFile, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    if (name := file.get("tokenizer.ggml.pre", str)) not in _SPLITTINGS:
        raise ModelError(
            f"{file.path}: the pre-tokenizer {name!r} is not supported; "
            f"{', '.join(_SPLITTINGS)} are"
        )
    splitting = _SPLITTINGS[name]
    merges = [tuple(merge.split(" ")) for merge in file.get("tokenizer.ggml.merges", list)]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    steps: list[pre_tokenizers.PreTokenizer] = []
    if splitting.lone_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.adds_bos


def _sentencepiece(
    file: GgufFile, ids: dict[str, int], types: list[int], unknown: str | None
) -> tokenizers.Tokenizer:
    """Sentencepiece joins the pair that makes the best-scoring piece, which ranks the merges."""
    scores = file.get("tokenizer.ggml.scores", list)
    normal = [piece for piece, id_ in ids.items() if types[id_] == _NORMAL]
    if any(len(piece) > _LONGEST_PIECE for piece in normal):
        raise ValueError(f"a token has more than {_LONGEST_PIECE} characters")
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(normal, key=lambda piece: (-scores[ids[piece]], ids[piece]))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.get("tokenizer.ggml.add_space_prefix", bool, True):
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend
