"""The policy that lets a sequence outgrow the model's context."""

import attrs

from callboard_runtime.errors import InvalidRequest


@attrs.frozen
class SinkWindow:
    """Attend to the first `sinks` tokens and the last `budget - sinks`, and forget the rest.

    The model sees the sinks directly before the window, as in StreamingLLM (arXiv 2309.17453),
    so no distance exceeds `budget` however long the sequence grows.
    """

    sinks: int = 4
    budget: int = 1024

    def __attrs_post_init__(self) -> None:
        if type(self.sinks) is not int or self.sinks < 0:
            raise InvalidRequest(f"window: sinks must be an integer from 0, not {self.sinks!r}")
        if type(self.budget) is not int or self.budget <= self.sinks:
            raise InvalidRequest(
                f"window: budget must be an integer above sinks ({self.sinks}), not {self.budget!r}"
            )

    def evicted(self, length: int) -> range:
        """The original positions that a sequence of `length` tokens has forgotten."""
        return range(self.sinks, self.sinks + max(0, length - self.budget))

    def kept(self, length: int) -> list[int]:
        """The original positions that the last of `length` tokens attends to."""
        return [*range(min(self.sinks, length)), *range(self.evicted(length).stop, length)]
