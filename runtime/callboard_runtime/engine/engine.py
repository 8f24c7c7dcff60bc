"""Takes plans through a runner, in order and up to two at a time."""

from collections import deque
from collections.abc import Callable
from functools import partial

import attrs

from callboard_runtime.engine.draft_model import fill_drafts
from callboard_runtime.engine.runner import Runner
from callboard_runtime.scheduling.jobs import Sequence
from callboard_runtime.scheduling.plan import Plan, Segment, TickResult
from callboard_runtime.scheduling.steering import Guide, Steering


@attrs.define
class _Tick:
    plan: Plan
    guided: list[tuple[Segment, Guide]]
    sampling: bool = False
    errors: dict[Sequence, Exception] = attrs.Factory(dict)


class Engine:
    """After any method raises, `close` is the only one left to call."""

    def __init__(
        self, open_runner: Callable[[], Runner], open_drafter: Callable[[], Runner] | None = None
    ) -> None:
        self._ticks: deque[_Tick] = deque()
        self.runner = open_runner()
        try:
            self._drafter = open_drafter() if open_drafter else None
        except BaseException:
            self.runner.close()
            raise

    @property
    def in_flight(self) -> int:
        return len(self._ticks)

    def launch(self, plan: Plan) -> None:
        if self._drafter:
            fill_drafts(self._drafter, plan)
        self.runner.launch(plan)
        guided = [(s, s.sequence.guide) for s in plan.segments if s.sequence.guide and s.draws]
        self._ticks.append(_Tick(plan, guided))
        self.steer()

    def steer(self) -> None:
        """Let the newest tick draw, if it can. Call this once each result has been passed on.

        A guide has to see the previous tick's token first. Only the draws wait for that: the
        forward pass is running already.
        """
        if not self._ticks:
            return
        tick = self._ticks[-1]
        if tick.sampling or (tick.guided and len(self._ticks) > 1):
            return
        steering: dict[int, Steering] = {}
        for segment, guide in tick.guided:
            if segment.sequence.ended:
                continue
            first = segment.first_output + len(segment.targets)
            try:
                steps = guide.steer(segment.drafts, partial(self.runner.logits, first))
                steering.update(enumerate(steps, first))
            except Exception as error:
                tick.errors[segment.sequence] = error
        self.runner.sample(steering)
        tick.sampling = True

    def collect(self) -> TickResult:
        tick = self._ticks.popleft()
        result = TickResult(self.runner.collect(), errors=tick.errors)
        for segment, guide in tick.guided:
            sequence = segment.sequence
            if sequence.ended or sequence in result.errors:
                continue
            try:
                if (count := guide.advance(segment.drawn(result.sampled))) is not None:
                    result.completed[sequence] = count
            except Exception as error:
                result.errors[sequence] = error
        return result

    def close(self) -> None:
        self._ticks.clear()
        self.runner.close()
        if self._drafter:
            self._drafter.close()
