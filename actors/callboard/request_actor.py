"""The task that looks after one request: it reads tokens, and writes events and a result."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, TypeAlias, cast

import anyio
import attrs

from callboard.admission import ENDLESS, Ticket
from callboard.errors import Aborted, CallboardError, EngineFailed
from callboard.events import Finished, Paused, PauseReason, Resumed
from callboard.logs import log
from callboard.mailbox import Mailbox
from callboard.options import Options
from callboard.outbox import Outbox
from callboard.results import Result, Timings, Usage
from callboard.transcript import Transcript
from callboard_runtime.scheduling.reports import AbortCode, Advanced, Failed, Scored

if TYPE_CHECKING:
    from callboard.supervisor import Supervisor

_UNSTREAMED_INTERVAL = 50


@attrs.frozen
class CallerAbort:
    pass


@attrs.frozen
class EngineDown:
    cause: Exception


Abort: TypeAlias = CallerAbort | Failed | EngineDown
Message: TypeAlias = Advanced | Scored | Paused | Resumed | Abort


@attrs.frozen
class OutputLimits:
    max_bytes: int
    max_backlog: int


def _is_due(before: int, after: int, interval: int) -> bool:
    """Whether one of the tokens 1, interval + 1, 2 * interval + 1, ... has just been reached."""
    return (after - 1) // interval > (before - 1) // interval


class RequestActor:
    def __init__(
        self,
        batch: Supervisor,
        ticket: Ticket,
        limits: OutputLimits,
        streamed: bool,
        called_at: float,
    ) -> None:
        job, options = ticket.job, ticket.options
        self.job, self.options, self.prompt = job, options, ticket.prompt
        self.mailbox: Mailbox[Message] = Mailbox()
        self.outbox = Outbox()
        self.pauses: set[PauseReason] = set()
        """The batch actor's to change."""
        self.started_at: float | None = None
        self.weight_version = batch.weights.version
        self._batch = batch
        self._scope = anyio.CancelScope(deadline=called_at + options.get("timeout", math.inf))
        self._called_at = called_at
        self._first_token_at: float | None = None

        self._streamed = streamed
        self._interval: int = options["stream_interval"] if streamed else _UNSTREAMED_INTERVAL
        self._wake_interval = 1 if options.get("stop") else self._interval
        self._delivered = [0] * len(ticket.replies)
        self._unhurried: dict[int, Advanced] = {}
        """For a choice, its last message while that is unread and has woken nobody."""
        self._max_backlog = limits.max_backlog
        self._bytes_left = ENDLESS if job.window else limits.max_bytes

        has_top = bool(options.get("logprobs"))
        self._transcripts = [
            Transcript(index, reply, job.stop_tokens, options["min_tokens"], has_top)
            for index, reply in enumerate(ticket.replies)
        ]
        self._unfinished = len(self._transcripts)
        scored = "prompt_logprobs_from" in options
        self._prompt_logprobs: list[float | None] | None = [None] if scored else None
        self._prompt_top: list[dict[int, float] | None] | None = (
            [None] if scored and has_top else None
        )
        self._owes_prompt_logprobs = scored
        self._draft_rounds = self._draft_tokens = self._accepted_tokens = 0

    def deliver(self, advanced: Advanced) -> None:
        """Post tokens, and wake a task only if there is something to do with them."""
        if self._wake_interval > 1:
            before = self._delivered[advanced.index]
            after = self._delivered[advanced.index] = before + len(advanced.tokens)
            if not (advanced.ending or _is_due(before, after, self._wake_interval)):
                self._post_quietly(advanced)
                return
            self._unhurried.pop(advanced.index, None)
        # A reader that is waiting calls `read_mail` as it wakes, which saves a task switch.
        self.mailbox.post(advanced, wake=not self.outbox.news.ring())

    def _post_quietly(self, advanced: Advanced) -> None:
        """A message for each token would live long enough to set off full garbage collections."""
        last = self._unhurried.get(advanced.index)
        if last is None or last.drafted or advanced.drafted:  # Usage counts each round of drafts.
            self._unhurried[advanced.index] = advanced
            self.mailbox.post(advanced, wake=False)
            return
        last.tokens += advanced.tokens
        last.logprobs += advanced.logprobs
        if last.alternatives is not None:
            last.alternatives += advanced.alternatives or []

    async def run(self) -> None:
        with self._scope:
            while self.outbox.outcome is None:
                await self.mailbox.wait()
                self.read_mail()
        if self._scope.cancelled_caught:
            self.end_now(f"the timeout of {self.options['timeout']:g} s has passed")

    def end_now(self, reason: str) -> None:
        """Abort without waiting for the task, after the tokens that it has been sent."""
        self._batch.abort(self, Failed(self.job, AbortCode.OTHER, reason))
        self.read_mail()

    def read_mail(self) -> None:
        self._unhurried.clear()
        for message in self.mailbox.take():
            if self.outbox.outcome is not None:
                return
            try:
                if type(message) is Advanced:
                    self._on_tokens(message)
                elif isinstance(message, Scored):
                    self._on_scores(message)
                elif isinstance(message, Paused | Resumed):
                    self._publish_rest()
                    self._notify(message)
                else:
                    self._end(cast(Abort, message))
            except Exception as error:  # It must not reach the task group, and end the others.
                reason = f"handling the request's output raised {type(error).__name__}"
                self._end(Failed(self.job, AbortCode.OTHER, reason, error))

    def _on_scores(self, scored: Scored) -> None:
        if self._prompt_logprobs is not None:
            self._prompt_logprobs += scored.logprobs
        if self._prompt_top is not None:
            self._prompt_top += map(dict, scored.alternatives)

    def _on_tokens(self, advanced: Advanced) -> None:
        transcript = self._transcripts[advanced.index]
        if transcript.finish_reason:  # The engine had run on past a stop string.
            return
        before, size = len(transcript.token_ids), transcript.reply.size
        if self._first_token_at is None:
            self._first_token_at = anyio.current_time()
        count = transcript.add(advanced, max_size=size + self._bytes_left)
        self._bytes_left -= transcript.reply.size - size
        if advanced.drafted:
            self._draft_rounds += 1
            self._draft_tokens += advanced.drafted
            self._accepted_tokens += count - 1
        if transcript.finish_reason or _is_due(before, before + count, self._interval):
            self._publish(transcript)
        if transcript.finish_reason:
            self._batch.withdraw(self, transcript.index)
            self._notify(Finished(transcript.index, transcript.finish_reason, transcript.matched))
            self._unfinished -= 1
        if not self._unfinished:
            self._end(None)
        elif self._bytes_left < 0:
            self._end(Failed(self.job, AbortCode.OTHER, "the output passed max_output_bytes"))

    def _publish(self, transcript: Transcript) -> None:
        delta = transcript.take_delta()
        if not self._streamed:
            return
        if self._owes_prompt_logprobs and self._first_token_at is not None:
            self._owes_prompt_logprobs = False
            delta.prompt_logprobs, delta.prompt_top_logprobs = (
                self._prompt_logprobs,
                self._prompt_top,
            )
        elif not (delta.token_ids or delta.text or delta.reasoning):
            return
        outbox = self.outbox
        outbox.put_delta(delta)
        if outbox.backlog > self._max_backlog and not outbox.result_waiters:
            self._batch.pause_request(self, "backpressure")

    def _publish_rest(self) -> None:
        for transcript in self._transcripts:
            self._publish(transcript)

    def _notify(self, event: Paused | Resumed | Finished) -> None:
        if self._streamed:
            self.outbox.put_notice(event)

    def _end(self, abort: Abort | None) -> None:
        self._batch.retire(self)
        self._publish_rest()
        result = self._result()
        outcome: Result | CallboardError = result
        match abort:
            case CallerAbort():
                for transcript in self._transcripts:
                    if not transcript.finish_reason:
                        self._notify(Finished(transcript.index, "abort"))
            case Failed(code=code, reason=reason, cause=cause):
                outcome = Aborted(code, reason, result)
                outcome.__cause__ = cause
            case EngineDown(cause):
                outcome = EngineFailed(f"the engine kept failing: {cause!r}")
                outcome.__cause__ = cause
        self.outbox.end(outcome)
        self.mailbox.wake()
        log(
            "debug",
            "request ended",
            request=self.job.serial,
            label=self.options.get("label"),
            ending=abort.reason if isinstance(abort, Failed) else result.finish_reason,
            **attrs.asdict(result.usage, recurse=False),
        )

    def _result(self) -> Result:
        now, started, first = anyio.current_time(), self.started_at, self._first_token_at
        choices = [transcript.choice() for transcript in self._transcripts]
        return Result(
            choices=choices,
            prompt_token_ids=self.job.prompt,
            prompt_logprobs=self._prompt_logprobs,
            prompt_top_logprobs=self._prompt_top,
            options=cast(Options, self.options),
            seed=self.options["seed"],
            usage=Usage(
                prompt_tokens=len(self.job.prompt),
                cached_tokens=self.job.cached_tokens,
                output_tokens=sum(len(choice.token_ids) for choice in choices),
                reasoning_tokens=sum(t.reply.reasoning_tokens for t in self._transcripts),
                draft_rounds=self._draft_rounds,
                draft_tokens=self._draft_tokens,
                accepted_tokens=self._accepted_tokens,
            ),
            timings=Timings(
                queue=(now if started is None else started) - self._called_at,
                prefill=None if first is None or started is None else first - started,
                first_token=None if first is None else first - self._called_at,
                decode=None if first is None else now - first,
                total=now - self._called_at,
            ),
            weight_version=self.weight_version,
        )
