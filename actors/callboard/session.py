"""Conversations that keep their cache between turns, and change only by whole turns."""

from __future__ import annotations

import copy
import json
import secrets
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from hashlib import blake2b
from types import TracebackType
from typing import Any, Self, TypeAlias, Unpack

import anyio
import attrs

from callboard.errors import CallboardError, InvalidRequest, RuntimeClosed
from callboard.options import Options, check_options
from callboard.prompts import Encoded, Message
from callboard.reception import Reception
from callboard.request import Request
from callboard.request_actor import RequestActor
from callboard.results import Result
from callboard_runtime.scheduling.jobs import Snapshot
from callboard_runtime.text.messages import normalize_messages

Content: TypeAlias = str | Message | Sequence[Message]

_SEALED = (
    "max_tokens",
    "thinking",
    "tools",
    "window",
    "truncate_prompt_tokens",
    "adapter",
    "adapter_scale",
)
"""The options that decide a turn's prompt, its room and its weights."""


@attrs.frozen(eq=False)
class _History:
    """What a session has committed. Each change makes a new one."""

    messages: tuple[Message, ...]
    turns: int


@attrs.frozen(eq=False)
class PreparedTurn:
    """A turn that is rendered, counted and sure to have room. Its session alone can send it."""

    prompt_tokens: int
    max_tokens: int | None
    _history: _History = attrs.field(repr=False)
    _added: list[Message] = attrs.field(repr=False)
    _encoded: Encoded = attrs.field(repr=False)
    _options: dict[str, Any] = attrs.field(repr=False)


class Session:
    """A turn is a transaction: it joins `messages` only if it ends properly and its caller sees so.

    Turns that are sent together run one after another.
    """

    def __init__(self, reception: Reception, opening: Sequence[Message], seed: int | None) -> None:
        self._reception = reception
        self._opening = _as_messages(opening)
        self.seed: int = check_options({"seed": seed}).get("seed", secrets.randbits(52))
        self._history = _History(tuple(self._opening), turns=0)
        self._snapshots: list[Snapshot] = []
        self._turn_slot = anyio.Semaphore(1)
        self._turn: _Turn | None = None
        self._turn_task: int | None = None
        self._closed = False
        # A session that is dropped without being closed gives back its pages all the same.
        finalizer = weakref.finalize(
            self, reception.loop.call_soon, partial(_forget, reception), self._snapshots
        )
        finalizer.atexit = False

    @property
    def messages(self) -> list[Message]:
        """A copy of the committed conversation."""
        return copy.deepcopy(list(self._history.messages))

    async def send(self, content: Content | PreparedTurn, /, **options: Unpack[Options]) -> Result:
        async with _Turn(self, content, options, streamed=False) as turn:
            return await turn.result()

    def stream(self, content: Content | PreparedTurn, /, **options: Unpack[Options]) -> Request:
        """Its deltas are provisional. The turn commits as the block ends, if it was read whole."""
        return _Turn(self, content, options, streamed=True)

    async def prepare(self, content: Content, /, **options: Unpack[Options]) -> PreparedTurn:
        """Render and count a turn, and refuse it unless all of `max_tokens` has room too."""
        self._check_open()
        history, added, admission = self._history, _as_messages(content), self._reception.admission

        def build() -> PreparedTurn:
            checked = _check_turn_options(options)
            encoded = admission.encode([*history.messages, *added], checked)
            ticket = admission.issue(encoded, checked)
            room = min(ticket.job.max_tokens, admission.room_in_cache(ticket.job, choices=1))
            if checked.get("max_tokens", 0) > room:
                raise InvalidRequest(
                    f"max_tokens={checked['max_tokens']} cannot be reserved: a prompt of "
                    f"{len(encoded.token_ids)} tokens leaves room for {room}"
                )
            max_tokens = ticket.options.get("max_tokens")
            return PreparedTurn(
                len(encoded.token_ids), max_tokens, history, added, encoded, checked
            )

        return await self._reception.offload(build)

    def fork(self, *, seed: int | None = None) -> Session:
        """A session that goes on from here by itself, and shares the pages so far.

        With no `seed` it keeps this one's, and so would answer the same turn the same way.
        """
        self._check_open()
        twin = Session(self._reception, self._opening, self.seed if seed is None else seed)
        twin._history = attrs.evolve(self._history)
        twin._snapshots += self._reception.batch.duplicate(self._snapshots)
        return twin

    def reset(self) -> None:
        """Go back to the opening messages and the first seed. A turn under way is aborted."""
        self._check_open()
        self._drop_turn_and_pages()
        self._history = _History(tuple(self._opening), turns=0)

    def close(self) -> None:
        """Give back the pages. A turn under way is aborted, and `messages` stays readable."""
        self._closed = True
        self._drop_turn_and_pages()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        self.close()

    def _check_open(self) -> None:
        self._reception.batch.check_open()
        if self._closed:
            raise RuntimeClosed("the session is closed")

    def _drop_turn_and_pages(self) -> None:
        if self._turn:
            self._turn.abort()
        _forget(self._reception, self._snapshots)

    def _turn_seed(self) -> int:
        digest = blake2b(f"{self.seed} {self._history.turns}".encode(), digest_size=6).digest()
        return int.from_bytes(digest)


class _Turn(Request):
    def __init__(
        self,
        session: Session,
        content: Content | PreparedTurn,
        options: Mapping[str, Any],
        streamed: bool,
    ) -> None:
        reception = session._reception
        super().__init__(
            reception.batch, reception.loop, partial(self._begin, content, options, streamed)
        )
        self._session = session
        self._base = session._history
        self._added: list[Message] = []

    async def _begin(
        self, content: Content | PreparedTurn, options: Mapping[str, Any], streamed: bool
    ) -> RequestActor:
        session, task = self._session, anyio.get_current_task().id
        if session._turn_task == task:
            raise CallboardError("this task has a turn open already, and would wait for itself")
        await session._turn_slot.acquire()
        try:
            session._check_open()
            self._base, options = session._history, _check_turn_options(options)
            prompt: object
            if isinstance(content, PreparedTurn):
                options = _unseal(content, self._base, options)
                self._added, prompt = content._added, content._encoded
            else:
                self._added = _as_messages(content)
                prompt = [*self._base.messages, *self._added]
            options = {"seed": session._turn_seed(), **options}
            actor = await session._reception.admit(prompt, options, streamed, session._snapshots)
        except BaseException:
            session._turn_slot.release()
            raise
        session._turn, session._turn_task = self, task
        return actor

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.abort()
        session, result, kept = self._session, self._actor.outbox.outcome, self._actor.job.kept
        unchanged = session._history is self._base and not session._closed
        if error is None and self._seen_whole and unchanged and isinstance(result, Result):
            messages = (*self._base.messages, *self._added, _reply_message(result))
            session._history = _History(messages, self._base.turns + 1)
            _forget(session._reception, session._snapshots)
            session._snapshots += kept
        else:
            _forget(session._reception, kept)
        session._turn = session._turn_task = None
        session._turn_slot.release()


def _forget(reception: Reception, snapshots: list[Snapshot]) -> None:
    reception.batch.forget(snapshots)
    snapshots.clear()


def _as_messages(content: Content) -> list[Message]:
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    if isinstance(messages, Mapping):
        messages = [messages]
    if not isinstance(messages, Sequence):
        raise InvalidRequest(f"a turn is text or messages, not {type(content).__name__}")
    normalize_messages(messages)
    return copy.deepcopy([dict(message) for message in messages])


def _reply_message(result: Result) -> Message:
    choice = result.choices[0]
    if choice.tool_calls and not _is_json(choice.tool_calls[-1].arguments):
        # A call that was cut short cannot be run, and no template could render it.
        choice = attrs.evolve(choice, tool_calls=choice.tool_calls[:-1])
    return choice.message


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _check_turn_options(options: Mapping[str, Any]) -> dict[str, Any]:
    checked = check_options(options)
    if checked.get("n", 1) != 1:
        raise InvalidRequest("n: a turn has one reply; fork the session for more")
    return checked


def _unseal(turn: PreparedTurn, history: _History, options: Mapping[str, Any]) -> dict[str, Any]:
    if turn._history is not history:
        raise InvalidRequest("the turn was prepared by another session, or before this one changed")
    for name in _SEALED:
        if name in options and options[name] != turn._options.get(name):
            raise InvalidRequest(f"{name} was sealed when the turn was prepared")
    return {**turn._options, **options}
