"""Where a request's events wait for its caller."""

from collections import deque

from callboard.errors import CallboardError
from callboard.events import Delta, Event
from callboard.mailbox import Bell
from callboard.results import Result
from callboard_runtime.text.tools import add_fragments

_MAX_MERGED_TOKENS = 4096
"""Each merge copies the text so far, and nothing parks a stream whose `result()` is awaited."""


class Outbox:
    """A delta joins its choice's unread one, unless another kind of event lies between them."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.backlog = 0
        """The tokens in unread deltas."""
        self.result_waiters = 0
        self.outcome: Result | CallboardError | None = None
        self.news = Bell()
        self.ended = Bell()
        self._open_deltas: dict[int, Delta] = {}

    def put_delta(self, delta: Delta) -> None:
        self.backlog += len(delta.token_ids)
        unread = self._open_deltas.get(delta.index)
        if unread is None or len(unread.token_ids) >= _MAX_MERGED_TOKENS:
            self._open_deltas[delta.index] = delta
            self.events.append(delta)
            self.news.ring()
            return
        unread.text += delta.text
        unread.token_ids += delta.token_ids
        unread.logprobs += delta.logprobs
        unread.reasoning += delta.reasoning
        add_fragments(unread.tool_calls, delta.tool_calls)
        if unread.top_logprobs is not None:
            unread.top_logprobs += delta.top_logprobs or []

    def put_notice(self, event: Event) -> None:
        self._open_deltas.clear()
        self.events.append(event)
        self.news.ring()

    def end(self, outcome: Result | CallboardError) -> None:
        self.outcome = outcome
        self.news.ring()
        self.ended.ring()

    def take(self) -> Event:
        event = self.events.popleft()
        if type(event) is Delta:
            self.backlog -= len(event.token_ids)
            if self._open_deltas.get(event.index) is event:
                del self._open_deltas[event.index]
        return event
