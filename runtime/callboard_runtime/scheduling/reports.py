"""What the scheduler tells a job's owner."""

import enum
from typing import TypeAlias

import attrs

from callboard_runtime.scheduling.jobs import Job
from callboard_runtime.scheduling.plan import Alternatives


class Ending(enum.Enum):
    """Why a choice ends, as far as token ids can tell. Stop strings are found in its text."""

    GRAMMAR = enum.auto()
    LENGTH = enum.auto()
    STOP_TOKEN = enum.auto()


class AbortCode(enum.IntEnum):
    TRANSFER = 521
    OTHER = 522
    NUMERICAL = 523
    CAPACITY = 524


@attrs.define
class Started:
    """The job has its first place in a tick."""

    job: Job


@attrs.define
class Scored:
    """The logprobs of the next few prompt tokens."""

    job: Job
    logprobs: list[float]
    alternatives: list[Alternatives]


@attrs.define
class Advanced:
    """New tokens for one choice. An ending belongs to the last of them."""

    job: Job
    index: int
    tokens: list[int]
    logprobs: list[float]
    alternatives: list[Alternatives] | None
    drafted: int
    ending: Ending | None


@attrs.define
class Retracted:
    job: Job


@attrs.define
class Readmitted:
    job: Job


@attrs.define
class Failed:
    job: Job
    code: AbortCode
    reason: str
    cause: BaseException | None = None


Report: TypeAlias = Started | Scored | Advanced | Retracted | Readmitted | Failed
