"""What the router and its replicas tell each other.

A *key* names one stay of one request on one replica. A request that moves gets a new key, so what
is still on its way under the old one is ignored.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs

from callboard.model import Model
from callboard.prompts import Encoded
from callboard.results import Statistics
from callboard_runtime.scheduling.jobs import Job
from callboard_runtime.scheduling.reports import Report
from callboard_runtime.scheduling.scheduler import Limits


@attrs.frozen
class Blueprint:
    """All that a replica needs in order to open."""

    load: Callable[[], Model]
    settings: Mapping[str, Any]
    cores: int
    """Its threads on a CPU, unless the settings say."""
    moves_pages: bool


@attrs.frozen
class Greeting:
    pid: int
    node: str
    limits: Limits
    statistics: Statistics


# Orders, which a replica follows in the order in which they were given


@attrs.frozen
class Fetch:
    """Where a prompt's pages are pinned."""

    replica: Any
    epoch: int
    key: int


@attrs.frozen
class Admit:
    key: int
    prompt: Encoded
    options: bytes
    """Pickled apart, so that one which cannot be unpickled fails only its own request."""
    adapter: int | None
    drawn: dict[int, list[int]]
    """For each choice that has not ended, the tokens that it has so far."""
    score_from: int | None
    session: list[int] | None
    """For a session's turn, the keys of the snapshots that this replica holds for it."""
    prefill: bool
    """Whether to stop after one token, and pin the pages until `Forget`."""
    fetch: Fetch | None


@attrs.frozen
class Hold:
    key: int
    held: bool


@attrs.frozen
class Withdraw:
    key: int
    index: int | None


@attrs.frozen
class Duplicate:
    key: int
    twin: int


@attrs.frozen
class Forget:
    """Let go of the pages that a session's turn or a prefill has left."""

    key: int


@attrs.frozen
class Unload:
    adapter: int


Order: TypeAlias = Admit | Hold | Withdraw | Duplicate | Forget | Unload


# News, which is the scheduler's reports and these


@attrs.frozen
class Began:
    """In place of `Started`."""

    job: Job
    cached_tokens: int


@attrs.frozen
class Received:
    """The hand-over of the job's pages has ended."""

    job: Job
    error: str | None


News: TypeAlias = Report | Began | Received
Item: TypeAlias = tuple[int, Callable[..., News], tuple[Any, ...]]
"""News without its job: a key, a class and the other fields. Tuples pickle several times faster."""


@attrs.frozen
class Bulletin:
    """All that has happened on a replica since its last one, which is usually one tick."""

    items: list[tuple[int, list[Item]]]
    """Runs of items, each with the version of the weights at the time."""
    orders_followed: int
    slots: int
    """How many requests it could be running now."""
    statistics: Statistics


@attrs.frozen
class Parcel:
    """The pages of a prompt, on their way from a prefill replica to a decode replica."""

    rows: Any
    length: int
    skipped: int
    weight_version: int
