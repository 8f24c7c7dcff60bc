"""OpenAI's two layouts for logprobs."""

import codecs
from collections.abc import Sequence

import callboard
from callboard.asgi.encoding import Json
from callboard.wire import finite


def token_entries(model: callboard.Model, drawn: callboard.Choice | callboard.Delta) -> list[Json]:
    """An object for each token, as in chat completions and responses."""

    def entry(token: int, logprob: float) -> Json:
        data = model.token_bytes(token)
        return {"token": _spell(data), "logprob": finite(logprob), "bytes": list(data)}

    tops = drawn.top_logprobs or [{}] * len(drawn.token_ids)
    return [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
        for token, logprob, top in zip(drawn.token_ids, drawn.logprobs, tops, strict=True)
    ]


class Columns:
    """A list for each property, as in text completions. It keeps its place between calls."""

    def __init__(self, model: callboard.Model, offset: int = 0) -> None:
        self.offset = offset
        self._model = model
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(
        self,
        token_ids: Sequence[int],
        logprobs: Sequence[float | None],
        tops: Sequence[dict[int, float] | None] | None,
    ) -> Json:
        pieces = list(map(self._model.token_bytes, token_ids))
        offsets = []
        for piece in pieces:
            offsets.append(self.offset)
            self.offset += len(self._decoder.decode(piece))
        rows = zip(token_ids, logprobs, tops or [None] * len(token_ids), strict=True)
        return {
            "tokens": list(map(_spell, pieces)),
            "token_logprobs": [None if p is None else finite(p) for p in logprobs],
            "top_logprobs": [
                None if logprob is None else self._by_spelling({**(top or {}), token: logprob})
                for token, logprob, top in rows
            ],
            "text_offset": offsets,
        }

    def _by_spelling(self, logprobs: dict[int, float]) -> dict[str, float]:
        spelled: dict[str, float] = {}
        for token, logprob in logprobs.items():  # Of two that are spelled alike, the likelier.
            spelled.setdefault(_spell(self._model.token_bytes(token)), finite(logprob))
        return spelled


def _spell(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
