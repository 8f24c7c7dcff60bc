"""A model that says what it is told to, when it is told to."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from callboard.model import Model
from callboard.testing.pacing import LoopDriver, Pacing
from callboard.testing.vocabulary import CHAT_TEMPLATE, TURN_END, ByteTokenizer
from callboard_runtime.engine.runner import Footprint, RunnerSettings
from callboard_runtime.parts import ModelInfo, assemble
from callboard_runtime.scheduling import jobs
from callboard_runtime.scheduling.plan import PAGE_SIZE, Plan, Sampled
from callboard_runtime.scheduling.steering import Steering, allows
from callboard_runtime.text.chat import ChatTemplate

Script: TypeAlias = str | Sequence[str | bytes | int]

NOT_FINITE = -1
"""In a script, a step whose logits are NaN."""

_VOCAB_SIZE = 4096
_LOGPROB = -0.5
_OTHER_LOGPROB = -10.0
_STAND_INS = sorted(range(_VOCAB_SIZE), key=lambda token: token <= ord(" ") or token == ord("<"))
"""Whitespace and the start of a tag come last, since they would never get to an answer."""


class ScriptedModel(Model):
    """Runs on the event loop, with no thread, no download and no torch.

    A reply is text, which comes a byte a token, or a list with one token for each item: text, bytes
    or an id. EOS follows it. Choices take the replies in turn, as they reach the engine, and start
    over after the last. A function as a reply is called with the prompt's text.

    A token of the cache counts as one byte, so `kv_cache_bytes` is the cache's size in tokens.
    """

    def __init__(
        self,
        *replies: Script | Callable[[str], Script],
        tick_seconds: float = 0.0,
        manual: bool = False,
        context_length: int = 8192,
        chat_template: str = CHAT_TEMPLATE,
    ) -> None:
        self.prompts: list[str] = []
        """The text of the prompt of each choice that has drawn a token."""
        self._tokenizer = ByteTokenizer(_VOCAB_SIZE)
        self._pacing = Pacing(tick_seconds, manual)
        self._scripts: weakref.WeakKeyDictionary[jobs.Sequence, list[int]] = (
            weakref.WeakKeyDictionary()
        )
        self._tick_faults: deque[Exception | None] = deque()
        self._start_faults: deque[Exception] = deque()
        info = ModelInfo(
            name="scripted",
            architecture="scripted",
            backend="scripted",
            device="none",
            dtype="none",
            vocab_size=_VOCAB_SIZE,
            context_length=context_length,
            weight_bytes=0,
        )
        chat = ChatTemplate(chat_template, None, self._tokenizer, {})
        super().__init__(
            assemble(info, self._tokenizer, chat, frozenset({TURN_END}), {}),
            _ScriptedNetwork(self),
            lambda open_engine: LoopDriver(open_engine, self._pacing),
        )
        self.script(*replies or ["Hello!"])

    def script(self, *replies: Script | Callable[[str], Script]) -> None:
        """Replace the replies, for choices that have not begun."""
        encoded = [reply if callable(reply) else self._encode(reply) for reply in replies]
        self._replies = itertools.cycle(encoded)
        self._parts.vocabulary_changed()

    async def step(self, ticks: int = 1) -> None:
        """With `manual=True`, let some ticks run. Return once every task has reacted to them."""
        await self._pacing.step(ticks)

    def fail_ticks(self, error: Exception, *, after: int = 0, times: int = 1) -> None:
        """Let `after` more ticks succeed, and have the next `times` raise."""
        self._tick_faults = deque([*[None] * after, *[error] * times])

    def fail_starts(self, error: Exception, *, times: int = 1) -> None:
        """Have the engine's next starts raise: at opening, after a failed tick, or in `reset`."""
        self._start_faults = deque([error] * times)

    def _encode(self, script: Script) -> list[int]:
        if isinstance(script, str):
            return list(script.encode())
        pieces = (item.encode() if isinstance(item, str) else item for item in script)
        return [p if isinstance(p, int) else self._tokenizer.piece_id(p) for p in pieces]

    def _token_after(self, sequence: jobs.Sequence, position: int) -> int:
        script = self._scripts.get(sequence)
        if script is None:
            self.prompts.append(self._tokenizer.decode(sequence.job.prompt))
            reply = next(self._replies)
            tokens = self._encode(reply(self.prompts[-1])) if callable(reply) else reply
            script = self._scripts[sequence] = [*tokens, TURN_END]
        return script[(position + 1 - len(sequence.job.prompt)) % len(script)]


class _ScriptedNetwork:
    def __init__(self, model: ScriptedModel) -> None:
        self._model = model

    def footprint(self) -> Footprint:
        return Footprint(
            page_bytes=PAGE_SIZE,
            weight_bytes=0,
            kv_cache_bytes=2**22,
            host_cache_bytes=0,
            max_running=256,
            max_batch_tokens=2048,
            free_rows=0,  # No draft ever pays, so a tick is a token.
        )

    def open_runner(self, settings: RunnerSettings) -> "_ScriptedRunner":
        if self._model._start_faults:
            raise self._model._start_faults.popleft()
        return _ScriptedRunner(self._model)


class _ScriptedRunner:
    def __init__(self, model: ScriptedModel) -> None:
        self._model = model
        self._plan = Plan()
        self._steering: dict[int, Steering] = {}

    def launch(self, plan: Plan) -> None:
        self._plan = plan

    def logits(self, output: int) -> Any:
        raise TypeError("a ScriptedModel has no logits to process; use tiny_model()")

    def sample(self, steering: dict[int, Steering]) -> None:
        self._steering = steering

    def collect(self) -> Sampled:
        model, sampled = self._model, Sampled([], [])
        if model._tick_faults and (error := model._tick_faults.popleft()):
            raise error
        for segment in self._plan.segments:
            sequence = segment.sequence
            for output, position, token in segment.each_output():
                if token < 0:
                    token = model._token_after(sequence, position)
                    if self._steering and token != NOT_FINITE:
                        token = _nearest_allowed(token, self._steering.get(output))
                sampled.tokens.append(max(token, 0))
                sampled.logprobs.append(math.nan if token == NOT_FINITE else _LOGPROB)
                if count := sequence.sampling.top_logprobs:
                    others = (((token + i) % 256, _OTHER_LOGPROB - i) for i in range(1, count))
                    sampled.alternatives[output] = [(token, _LOGPROB), *others]
        return sampled

    def close(self) -> None:
        self._plan = Plan()


def _nearest_allowed(token: int, steering: Steering | None) -> int:
    """The scripted token, or a stand-in if a mask forbids it."""
    if steering is None or steering.mask is None:
        return token
    return next(
        (t for t in itertools.chain([token], _STAND_INS) if allows(steering.mask, t)), NOT_FINITE
    )
