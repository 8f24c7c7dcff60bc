"""Spends each tick's token budget, and turns the results into reports.

There are no prefill and decode phases. A sequence has tokens that it knows and tokens that it has
computed, and a tick closes that gap as far as the budget allows, decoding sequences first. Chunked
prefill, prefix hits, resuming after a retraction and checking drafts all follow from that.

Call `schedule`, run the plan, and give the result to `accept`, in the order of planning. A second
plan may be made before the first is accepted, if the first is `predictable`.
"""

import math

import attrs

from callboard_runtime.scheduling.cache import Cache
from callboard_runtime.scheduling.drafts import MAX_DRAFTS, Drafter
from callboard_runtime.scheduling.jobs import Job, Sequence, State
from callboard_runtime.scheduling.plan import PAGE_SIZE, Plan, Sampled, Segment, TickResult
from callboard_runtime.scheduling.reports import (
    AbortCode,
    Advanced,
    Ending,
    Failed,
    Report,
    Scored,
)
from callboard_runtime.scheduling.roster import Roster
from callboard_runtime.scheduling.states import StatefulCache


@attrs.frozen
class Limits:
    pages: int
    host_pages: int
    max_running: int
    max_batch_tokens: int
    prefix_cache: bool = True
    states: int = 0
    """Slots for recurrent states. Only a model that has such a state has any."""
    host_states: int = 0


def _new_cache(limits: Limits) -> Cache:
    paging = limits.pages, limits.host_pages, limits.prefix_cache
    return (
        StatefulCache(*paging, limits.states, limits.host_states)
        if limits.states
        else Cache(*paging)
    )


class Scheduler:
    def __init__(self, limits: Limits, drafter: Drafter | None = None) -> None:
        self.limits = limits
        self.cache = _new_cache(limits)
        self._reports: list[Report] = []
        self.roster = Roster(self.cache, limits.max_running, self._reports)
        self._drafter = drafter

    def take_reports(self) -> list[Report]:
        reports = self._reports.copy()
        self._reports.clear()
        return reports

    # Commands

    def add(self, job: Job) -> None:
        self.roster.add(job)

    def hold(self, job: Job) -> None:
        """Stop planning a job. It gives up its slot, and its pages only if they are needed."""
        if job.state in (State.WAITING, State.RUNNING):
            self.roster.move(job, State.HELD)

    def resume(self, job: Job) -> None:
        if job.state is State.HELD:
            self.roster.move(job, State.WAITING)

    def withdraw(self, job: Job, index: int | None = None) -> None:
        """End one choice of a job, or all of them. What is in flight for them is ignored."""
        for sequence in job.sequences.copy():
            if index in (None, sequence.index):
                self._end(sequence)

    def restart(self) -> None:
        """Forget every page and every tick in flight. Jobs recompute what they know."""
        for job in self.roster.jobs:
            self.roster.drop_pages(job)
            job.in_flight, job.poisoned = 0, False
            for sequence in job.sequences:
                sequence.pending = 0
        self.roster.requeue(self.roster.running.copy())
        self.cache = self.roster.cache = _new_cache(self.limits)

    # Planning

    def schedule(self) -> Plan | None:
        """The next tick, or None if no job can go on just now."""
        roster, budget = self.roster, self.limits.max_batch_tokens
        plan = Plan(predictable=not (self._drafter and self._drafter.needs_last_token))
        roster.tick += 1
        for job in sorted(roster.running, key=lambda job: not job.decoding):
            if job.state is State.RUNNING and plan.rows < budget:
                self._plan_job(plan, job)
        passed_over: list[Job] = []
        while plan.rows < budget and (admitted := roster.admit_next(passed_over)):
            if isinstance(admitted, Failed):
                self._fail(admitted)
            else:
                self._plan_job(plan, admitted)
        roster.requeue(passed_over)
        if not plan.segments:
            return None
        self.cache.complete(plan)
        return plan

    def _plan_job(self, plan: Plan, job: Job) -> None:
        sequences = job.sequences
        if not job.forked:
            # Choices part one token before the prompt's end, so each draws from a row of its own.
            parting = len(job.prompt) - 1
            if len(sequences) > 1 and sequences[0].computed < parting:
                self._plan_sequence(plan, sequences[0], parting)
                return
            self.cache.fork(job)
        if len(sequences) > 1:
            shortest = min(len(s.tokens) + s.pending for s in sequences)
            sequences = [s for s in sequences if len(s.tokens) + s.pending == shortest]
        for sequence in sequences:
            known = len(sequence.tokens) + sequence.pending
            if sequence.pending and known - len(job.prompt) >= job.max_tokens:
                return
            if not self._plan_sequence(plan, sequence, known):
                return
        job.decoding = True

    def _plan_sequence(self, plan: Plan, sequence: Sequence, goal: int) -> bool:
        """Plan the tokens up to `goal`, or as many as fit. Return whether that was all of them."""
        job, start = sequence.job, sequence.computed
        budget = self.limits.max_batch_tokens - plan.rows
        end = self._find_pages(sequence, min(goal, start + budget)) if budget else None
        if end is None:
            return False
        tokens = [~sequence.pending_output] if sequence.pending else sequence.tokens[start:end]
        draws = int(end >= len(sequence.tokens))
        if (
            self._drafter
            and draws
            and job.may_draft
            and (start >= len(job.prompt) or end == start + 1)
        ):
            drafts = self._draft(self._drafter, sequence, end, budget - len(tokens))
            tokens += drafts
            draws += len(drafts)
        targets: list[int] = []
        if job.score_from is not None:
            targets = job.prompt[max(start, job.score_from) + 1 : end + 1]
        if not draws and not targets:
            targets = [0]  # One output all the same, to learn whether the chunk is finite.

        pages, skipped = sequence.table.pages[:], sequence.table.skipped
        plan.segments.append(
            Segment(sequence, start, tokens, pages, skipped, plan.outputs, targets, draws, job.lora)
        )
        plan.rows += len(tokens)
        plan.outputs += len(targets) + draws
        if draws != 1:
            plan.predictable = False
        if draws:
            sequence.pending += 1
            sequence.pending_output = plan.outputs - 1
        sequence.computed = start + len(tokens)
        job.in_flight += 1
        job.last_planned = self.roster.tick
        return end == goal

    def _find_pages(self, sequence: Sequence, end: int) -> int | None:
        """Get pages for the tokens up to `end`. Return how far the sequence can go, if at all."""
        job, cache, roster = sequence.job, self.cache, self.roster
        if job.window is not None:
            cache.slide(sequence, job.window)
            # A smaller chunk serves a window as well, so it makes nobody else give up pages.
            spare = max(0, cache.device.available - 1) * PAGE_SIZE
            end = min(end, max(sequence.table.capacity + spare, sequence.computed + 1))
        if not (shortfall := cache.shortfall(sequence, end)):
            return end
        if roster.make_room(job, shortfall) or cache.can_grow(sequence, end):
            cache.grow(sequence, end)
            return end
        if job.last_planned < roster.tick:
            if len(roster.running) > 1:
                roster.retract(job)
            elif not job.in_flight:
                self._fail(roster.outgrown(job))
        return None

    def _draft(self, drafter: Drafter, sequence: Sequence, end: int, budget: int) -> list[int]:
        job, batch = sequence.job, len(self.roster.running)
        remaining = job.max_tokens - (end - len(job.prompt)) - 1
        limit = min(MAX_DRAFTS, remaining, budget // batch)
        drafts = drafter.propose(sequence, limit, batch) if limit > 0 else []
        if not drafts or not self.cache.can_grow(sequence, end + len(drafts)):
            return []
        self.cache.grow(sequence, end + len(drafts))
        return drafts

    # Results

    def accept(self, plan: Plan, result: TickResult) -> None:
        """This empties the plan."""
        # Freeing a segment for each report that is made keeps the garbage collector from running.
        plan.segments.reverse()
        while plan.segments:
            segment = plan.segments.pop()
            sequence = segment.sequence
            job = sequence.job
            job.in_flight -= 1
            if sequence.ended:
                continue
            if segment.targets:
                self._accept_scores(segment, result.sampled)
            if result.errors and (error := result.errors.get(sequence)):
                reason = f"steering the request raised {type(error).__name__}"
                self._fail(Failed(job, AbortCode.OTHER, reason, error))
            elif segment.draws:
                self._accept_draws(segment, result)
            elif not job.poisoned:
                self._settle(sequence, segment.start + len(segment.tokens))

    def _accept_scores(self, segment: Segment, sampled: Sampled) -> None:
        job = segment.sequence.job
        outputs = range(segment.first_output, segment.first_output + len(segment.targets))
        logprobs = sampled.logprobs[outputs.start : outputs.stop]
        job.poisoned = job.poisoned or any(map(math.isnan, logprobs))
        end = segment.start + len(segment.tokens)
        if job.score_from is not None and job.score_from < end and not job.poisoned:
            job.score_from += len(logprobs)
            alternatives = [sampled.alternatives.get(output, []) for output in outputs]
            self._reports.append(Scored(job, logprobs, alternatives))
            if job.score_from == len(job.prompt) - 1:
                job.score_from = None

    def _accept_draws(self, segment: Segment, result: TickResult) -> None:
        sequence, sampled = segment.sequence, result.sampled
        job, drafted = sequence.job, segment.draws - 1
        sequence.pending -= 1
        tokens = segment.drawn(sampled)
        if drafted and self._drafter:
            self.cache.rewind(sequence, segment.draws - len(tokens))
            self._drafter.observe(sequence, drafted, len(tokens) - 1)
        first = segment.first_output + len(segment.targets)
        logprobs = sampled.logprobs[first : first + len(tokens)]
        grammar_end = result.completed.get(sequence) if result.completed else None
        count, ending = _cut(sequence, tokens, logprobs, grammar_end)
        broken = job.poisoned or (count < len(tokens) and ending is None)
        if not job.poisoned and (count or ending):
            del tokens[count:], logprobs[count:]
            sequence.tokens += tokens
            alternatives = None
            if sequence.sampling.top_logprobs:
                alternatives = [sampled.alternatives[first + i] for i in range(count)]
            self._reports.append(
                Advanced(job, sequence.index, tokens, logprobs, alternatives, drafted, ending)
            )
            self._settle(sequence, segment.start + len(segment.tokens) - segment.draws + count)
        if broken:
            reason = "the logits were not finite, or left no token to draw"
            self._fail(Failed(job, AbortCode.NUMERICAL, reason))
        elif ending:
            self._end(sequence)

    def _settle(self, sequence: Sequence, length: int) -> None:
        # A job that was retracted while this tick ran has less than the tick computed.
        before, sequence.settled = sequence.settled, min(length, sequence.computed)
        job = sequence.job
        self.cache.publish(sequence)
        if job.window and job.bases is not None and before < len(job.prompt) <= sequence.settled:
            # The next turn may part from this one early in the reply, where the window has left.
            self.cache.keep(sequence)

    def _end(self, sequence: Sequence) -> None:
        job = sequence.job
        if job.bases is not None:
            self.cache.keep(sequence)
        self.cache.release(sequence)
        if self._drafter:
            self._drafter.forget(sequence)
        sequence.ended = True
        job.sequences.remove(sequence)
        if not job.sequences:
            self.roster.move(job, State.DONE)
        elif not job.forked and job.state is State.RUNNING:
            self.roster.requeue([job])  # The next choice in line has no pages yet.

    def _fail(self, failure: Failed) -> None:
        self.withdraw(failure.job)
        self._reports.append(failure)


def _cut(
    sequence: Sequence, tokens: list[int], logprobs: list[float], grammar_end: int | None
) -> tuple[int, Ending | None]:
    """How many of a tick's tokens the sequence takes, and the ending that the last one brings."""
    job = sequence.job
    room = job.max_tokens - (len(sequence.tokens) - len(job.prompt))
    for count, token in enumerate(tokens, 1):
        if math.isnan(logprobs[count - 1]):
            return count - 1, None
        if not room:
            return 0, Ending.LENGTH
        if count == grammar_end:
            return count, Ending.GRAMMAR
        if count == room:
            return count, Ending.LENGTH
        if token in job.stop_tokens:
            return count, Ending.STOP_TOKEN
    return len(tokens), None
