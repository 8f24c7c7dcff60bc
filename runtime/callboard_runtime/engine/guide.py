"""Every rule that steers a choice by its past, each written once for all back ends."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import attrs

from callboard_runtime.errors import InvalidRequest
from callboard_runtime.scheduling.steering import Edits, Steering, allows, mask_bytes
from callboard_runtime.text.reasoning import CLOSE, Phase, ReasoningSplitter
from callboard_runtime.text.reply import Characters
from callboard_runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_BAD_WORD_TOKENS = 256
_LONGEST_CHARACTER = 4


def _set_bits(mask: bytearray, tokens: Iterable[int], allowed: bool) -> None:
    for token in tokens:
        bit = 1 << (token & 7)
        mask[token >> 3] = mask[token >> 3] | bit if allowed else mask[token >> 3] & ~bit


def mask_of(tokens: Iterable[int], vocab_size: int) -> bytes:
    mask = bytearray(mask_bytes(vocab_size))
    _set_bits(mask, tokens, allowed=True)
    return bytes(mask)


def _is_empty(mask: bytearray) -> bool:
    return mask == bytes(len(mask))


def _intersect(first: bytes | bytearray, second: bytes | bytearray) -> bytearray:
    return bytearray((int.from_bytes(first) & int.from_bytes(second)).to_bytes(len(first)))


class Penalties:
    """Repetition counts the prompt too. Presence and frequency count the output alone."""

    def __init__(
        self,
        prompt: list[int],
        bias: Mapping[int, float],
        repetition: float,
        presence: float,
        frequency: float,
    ) -> None:
        self._bias = bias
        self._repetition, self._presence, self._frequency = repetition, presence, frequency
        self._edits = Edits(array("i"), array("f"), array("f"))
        self._slots: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        for token in bias:
            self._slot(token)
        for token in prompt if repetition != 1 else ():
            self._edits.scales[self._slot(token)] = repetition

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._edits, twin._slots, twin._counts = self.edits(), {**self._slots}, {**self._counts}
        return twin

    def push(self, token: int) -> None:
        slot = self._slot(token)
        count = self._counts[token] = self._counts.get(token, 0) + 1
        self._edits.scales[slot] = self._repetition
        self._edits.shifts[slot] = (
            self._bias.get(token, 0) - self._presence - count * self._frequency
        )

    def edits(self) -> Edits:
        return Edits(self._edits.tokens[:], self._edits.scales[:], self._edits.shifts[:])

    def _slot(self, token: int) -> int:
        if token not in self._slots:
            self._slots[token] = len(self._slots)
            self._edits.tokens.append(token)
            self._edits.scales.append(1)
            self._edits.shifts.append(self._bias.get(token, 0))
        return self._slots[token]


class BadWords:
    """Bans the token that would complete any of some runs of tokens."""

    def __init__(self, words: Iterable[list[int]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for *start, last in words:
            self._endings.setdefault(tuple(start), []).append(last)
        self._lengths = sorted({len(start) for start in self._endings})

    def banned_after(self, tokens: list[int]) -> list[int]:
        tails = (tuple(tokens[len(tokens) - n :]) for n in self._lengths if n <= len(tokens))
        return [token for tail in tails for token in self._endings.get(tail, ())]


class ReasoningBudget:
    """Counts the tokens of a reasoning block, and then spells out its closing tag."""

    def __init__(self, tokenizer: Tokenizer, phase: Phase, budget: int) -> None:
        self._tokenizer = tokenizer
        self._characters = Characters(tokenizer, spell_tags=True, drop_space=False)
        self._splitter = ReasoningSplitter(phase)
        self._left = budget

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._characters, twin._splitter = copy.copy(self._characters), self._splitter.copy()
        return twin

    @property
    def due(self) -> int | None:
        """The token that has to come next, if any. A character that has begun may end first."""
        grace = _LONGEST_CHARACTER - 1 if self._characters.undecoded else 0
        if self._splitter.phase is not Phase.REASONING or self._left + grace > 0:
            return None
        rest = self._splitter.rest_of_closing
        pieces = [CLOSE, *(rest[:n] for n in range(len(rest), 0, -1)), f"<0x{ord(rest[0]):02X}>"]
        return next(token for token in map(self._tokenizer.id_of, pieces) if token is not None)

    def push(self, token: int) -> None:
        if self._splitter.phase is Phase.REASONING:
            self._left -= 1
        if self._splitter.phase is not Phase.ANSWER:
            self._splitter.feed(self._characters.decode(token))


@attrs.define
class Grammar:
    """A matcher, with the request's stop tokens in place of the one that it knows."""

    matcher: LLMatcher
    eos_token: int

    def mask(self, vocab_size: int, stop_tokens: Iterable[int], may_stop: bool) -> bytearray:
        mask = bytearray(self.matcher.compute_bitmask())
        if self.matcher.is_error():
            raise GrammarFailed(f"the grammar failed: {self.matcher.get_error():.300}")
        del mask[mask_bytes(vocab_size) :]  # llguidance keeps a spare bit past the vocabulary.
        may_end = allows(mask, self.eos_token)
        _set_bits(mask, [self.eos_token], allowed=False)
        if may_end and _is_empty(mask):
            _set_bits(mask, [self.eos_token], allowed=True)
        elif not may_stop:
            # A stop token may also be text, and even the only text that the grammar allows.
            without_stops = mask.copy()
            _set_bits(without_stops, stop_tokens, allowed=False)
            return mask if _is_empty(without_stops) else without_stops
        elif may_end:
            _set_bits(mask, stop_tokens, allowed=True)
        return mask

    def ends_with(self, token: int, is_stop_token: bool) -> bool:
        """Follow a token, and tell whether nothing can come after it."""
        if is_stop_token and token == self.eos_token:
            return False
        return bool(self.matcher.try_consume_tokens([token])) and self.matcher.is_stopped()


class GrammarFailed(InvalidRequest):
    """The request's own rules have come to a dead end, or to one of llguidance's limits."""


@attrs.define
class ChoiceGuide:
    vocab_size: int
    tokens: list[int]
    """The prompt, and then what has been drawn."""
    stop_tokens: frozenset[int]
    tokens_before_stop: int = 0
    allowed: bytes | None = None
    bad_words: BadWords | None = None
    penalties: Penalties | None = None
    budget: ReasoningBudget | None = None
    grammar: Grammar | None = None
    processor: Callable[[list[int], Any], Any] | None = None
    _over: bool = attrs.field(init=False, default=False)

    def steer(self, drafts: list[int], logits: Callable[[], Any]) -> list[Steering]:
        if self._over:  # The engine is a tick ahead of the scheduler's knowing that.
            return []
        steps = [self._steering()]
        if self.processor:
            steps[0].logits = _process(self.processor, self.tokens, logits())
        if drafts:
            trial = self.copy(history=self.tokens[-MAX_BAD_WORD_TOKENS:])
            for draft in drafts:
                # Rows after a draft that cannot be drawn are never used.
                if not allows(steps[-1].mask, draft) or trial.advance([draft]) or trial._over:
                    break
                try:
                    steps.append(trial._steering())
                except GrammarFailed:  # That ends the request only if this draft is accepted.
                    steps.append(Steering(mask=mask_of([], self.vocab_size)))
        return steps

    def advance(self, tokens: list[int]) -> int | None:
        for count, token in enumerate(tokens, 1):
            if self._over:
                break
            self.tokens.append(token)
            self.tokens_before_stop -= 1
            self._over = token in self.stop_tokens
            if self.penalties:
                self.penalties.push(token)
            if self.budget:
                self.budget.push(token)
            if self.grammar and self.grammar.ends_with(token, is_stop_token=self._over):
                self._over = True
                return count
        return None

    def copy(self, history: list[int]) -> Self:
        grammar = self.grammar and Grammar(self.grammar.matcher.deep_copy(), self.grammar.eos_token)
        return attrs.evolve(
            self,
            tokens=history,
            penalties=self.penalties and self.penalties.copy(),
            budget=self.budget and self.budget.copy(),
            grammar=grammar,
        )

    def _steering(self) -> Steering:
        may_stop = self.tokens_before_stop <= 0
        mask = None
        if self.grammar:
            mask = self.grammar.mask(self.vocab_size, self.stop_tokens, may_stop)
        if self.budget and (due := self.budget.due) is not None and allows(mask, due):
            return Steering(mask=mask_of([due], self.vocab_size))
        if self.allowed is not None:
            mask = bytearray(self.allowed) if mask is None else _intersect(mask, self.allowed)
        banned = self.bad_words.banned_after(self.tokens) if self.bad_words else []
        if not may_stop and not self.grammar:
            banned += self.stop_tokens
        if banned:
            mask = bytearray(b"\xff") * mask_bytes(self.vocab_size) if mask is None else mask
            _set_bits(mask, banned, allowed=False)
        if mask is not None and _is_empty(mask):
            raise GrammarFailed("the request's constraints and bans leave no token to draw")
        edits = self.penalties.edits() if self.penalties else None
        return Steering(edits=edits, mask=None if mask is None else bytes(mask))


def _process(processor: Callable[[list[int], Any], Any], tokens: list[int], logits: Any) -> Any:
    shape = logits.shape
    processed = processor(tokens.copy(), logits)
    if not isinstance(processed, type(logits)) or processed.shape != shape:
        raise TypeError(f"logits_processor must return a tensor of shape {tuple(shape)}")
    return processed.detach().float().cpu().contiguous()
