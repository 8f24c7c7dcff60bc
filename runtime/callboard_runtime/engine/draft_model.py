"""Has a small model guess the drafts of a plan.

It computes every token that the main model does, in a cache of its own with the same page ids. So
prefix hits, copies and retraction hold for both. It also draws with the same noise and steering,
which makes it agree with the main model as often as their distributions allow.
"""

import contextlib

import attrs

from callboard_runtime.engine.runner import Runner
from callboard_runtime.scheduling.plan import Plan, Segment, StateUse
from callboard_runtime.scheduling.steering import Steering


def fill_drafts(runner: Runner, plan: Plan) -> None:
    """Overwrite the placeholders that stand for drafts in the plan's segments."""
    steps = [(segment, _known_part(segment)) for segment in plan.segments]
    copies = Plan(copies=plan.copies, state_copies=plan.state_copies)
    while steps:
        guesses = _guess(runner, steps, copies)
        following = []
        for (segment, part), guess in zip(steps, guesses, strict=True):
            index = part.start + len(part.tokens) - segment.start
            if index < len(segment.tokens):
                segment.tokens[index] = guess
                if index + 1 < len(segment.tokens) or not (segment.state or _catches_up(segment)):
                    following.append((segment, _draft_part(segment, index)))
        steps, copies = following, Plan()


def _catches_up(segment: Segment) -> bool:
    """Whether a round's last draft is left for the next round to cache, which saves a whole pass.

    Under a window, the pages that it attends to may be gone by then. With a recurrent state, every
    accepted draft is computed again anyway.
    """
    return segment.sequence.job.window is None and segment.state is None


def _known_part(segment: Segment) -> Segment:
    start, tokens = segment.start, segment.tokens[: segment.known]
    if segment.draws > 1 and start and _catches_up(segment):
        start, tokens = start - 1, [segment.sequence.tokens[start - 1], *tokens]
    return _part(segment, start, tokens, segment.state)


def _draft_part(segment: Segment, index: int) -> Segment:
    first, state = index, None
    if segment.state:  # It takes in no draft, so each step goes through them all.
        first, state = segment.known, StateUse(segment.state.slot, rows=0)
    return _part(segment, segment.start + first, segment.tokens[first : index + 1], state)


def _part(segment: Segment, start: int, tokens: list[int], state: StateUse | None) -> Segment:
    """Without the adapter, which was made for the main model."""
    return attrs.evolve(
        segment, start=start, tokens=tokens, targets=[], draws=1, lora=None, state=state
    )


def _guess(runner: Runner, steps: list[tuple[Segment, Segment]], copies: Plan) -> list[int]:
    """Compute a part of each segment, and draw the token that follows it."""
    parts = [part for _, part in steps]
    for output, part in enumerate(parts):
        part.first_output = output
    rows = sum(len(part.tokens) for part in parts)
    runner.launch(attrs.evolve(copies, segments=parts, rows=rows, outputs=len(parts)))
    runner.sample({part.first_output: _steering_after(part, whole) for whole, part in steps})
    return runner.collect().tokens


def _steering_after(part: Segment, segment: Segment) -> Steering:
    unguessed = segment.start + len(segment.tokens) - part.start - len(part.tokens)
    if segment.sequence.guide and unguessed:
        # A guide that fails will do so again for the main model, and end its request then.
        with contextlib.suppress(Exception):
            return segment.sequence.guide.steer(segment.drafts[:-unguessed], lambda: None)[-1]
    return Steering()
