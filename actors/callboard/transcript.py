"""What one choice has produced, and how it ends."""

from collections.abc import Set

import attrs

from callboard.events import Delta, FinishReason
from callboard.results import Choice
from callboard_runtime.scheduling.reports import Advanced, Ending
from callboard_runtime.text.reply import Reply
from callboard_runtime.text.tools import ToolCall


class Transcript:
    def __init__(
        self, index: int, reply: Reply, stop_tokens: Set[int], min_tokens: int, has_top: bool
    ) -> None:
        self.index = index
        self.reply = reply
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.matched: str | int | None = None
        self._stop_tokens = stop_tokens
        self._min_tokens = min_tokens
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] | None = [] if has_top else None
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: dict[int, tuple[ToolCall, list[str]]] = {}
        """Each call's first fragment, and the pieces of its arguments."""
        self._tokens_taken = 0

    def add(self, advanced: Advanced, max_size: int) -> int:
        """Take tokens up to the first ending, or until the reply is larger than `max_size` bytes.

        Return how many that was. On one token a grammar's end beats a stop string, which beats the
        endings that the scheduler found.
        """
        reply, ids, tokens, ending = self.reply, self.token_ids, advanced.tokens, advanced.ending
        count = 0
        for count, token in enumerate(tokens, 1):
            ids.append(token)
            ends_grammar = ending is Ending.GRAMMAR and count == len(tokens)
            if token in self._stop_tokens and not ends_grammar:
                reply.push_stop_token(token)
            else:
                reply.push(token, may_stop=len(ids) >= self._min_tokens and not ends_grammar)
            if reply.matched is not None or reply.size > max_size:
                break
        self._logprobs += advanced.logprobs[:count]
        if self._top_logprobs is not None and advanced.alternatives:
            self._top_logprobs += map(dict, advanced.alternatives[:count])

        if reply.matched is not None:
            self.finish_reason, self.matched = "stop", reply.matched
        elif ending and count == len(tokens):
            reply.finish()
            self.finish_reason = "length" if ending is Ending.LENGTH else "stop"
            self.matched = ids[-1] if ending is Ending.STOP_TOKEN else None
        return count

    def take_delta(self) -> Delta:
        """Everything since the last one."""
        reply, first = self.reply, self._tokens_taken
        delta = Delta(self.index, reply.text, self.token_ids[first:], self._logprobs[first:])
        self._tokens_taken = len(self.token_ids)
        self._texts.append(reply.text)
        reply.text = ""
        if self._top_logprobs is not None:
            delta.top_logprobs = self._top_logprobs[first:]
        if reply.reasoning:
            delta.reasoning, reply.reasoning = reply.reasoning, ""
            self._thoughts.append(delta.reasoning)
        if reply.calls:
            delta.tool_calls, reply.calls = reply.calls, []
            for call in delta.tool_calls:
                self._calls.setdefault(call.index, (call, []))[1].append(call.arguments)
        return delta

    def choice(self) -> Choice:
        """Call `take_delta` first."""
        return Choice(
            index=self.index,
            text="".join(self._texts),
            token_ids=self.token_ids,
            logprobs=self._logprobs,
            top_logprobs=self._top_logprobs,
            finish_reason=self.finish_reason or "abort",
            matched=self.matched,
            reasoning="".join(self._thoughts),
            tool_calls=[
                attrs.evolve(call, arguments="".join(pieces))
                for call, pieces in self._calls.values()
            ],
        )
