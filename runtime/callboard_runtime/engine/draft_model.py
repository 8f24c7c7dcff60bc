"""Has a small model guess the drafts of a plan.

It computes every token that the main model does, in a cache of its own with the same page ids. So
prefix hits, copies and retraction hold for both. It also draws with the same noise, which makes it
agree with the main model as often as their distributions allow.
"""

import attrs

from callboard_runtime.engine.runner import Runner
from callboard_runtime.scheduling.plan import Plan, Segment


def fill_drafts(runner: Runner, plan: Plan) -> None:
    """Overwrite the placeholders that stand for drafts in the plan's segments."""
    known = [len(segment.tokens) - max(0, segment.draws - 1) for segment in plan.segments]
    spans = [(segment, 0, end) for segment, end in zip(plan.segments, known, strict=True)]
    copies = plan.copies
    # The last round guesses nothing. It caches the last draft, in case that is accepted.
    while spans:
        guesses = _guess(runner, spans, copies)
        following = []
        for (segment, _, end), guess in zip(spans, guesses, strict=True):
            if end < len(segment.tokens):
                segment.tokens[end] = guess
                following.append((segment, end, end + 1))
        spans, copies = following, []


def _guess(
    runner: Runner, spans: list[tuple[Segment, int, int]], copies: list[tuple[int, int]]
) -> list[int]:
    """Compute a span of each segment's tokens, and draw the token that follows it."""
    segments = [
        attrs.evolve(
            segment,
            start=segment.start + first,
            tokens=segment.tokens[first:end],
            first_output=output,
            targets=[],
            draws=1,
        )
        for output, (segment, first, end) in enumerate(spans)
    ]
    runner.launch(Plan(segments, copies, sum(len(s.tokens) for s in segments), len(segments)))
    runner.sample({})
    return runner.collect().tokens
