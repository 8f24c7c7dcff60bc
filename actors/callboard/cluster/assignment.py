"""What the router knows of one request: where it runs, and enough to go on with it elsewhere."""

from typing import Any

import attrs
from ray import cloudpickle

from callboard.cluster.link import Link
from callboard.cluster.messages import Admit, Fetch
from callboard.cluster.routing import page_keys
from callboard.errors import InvalidRequest
from callboard.request_actor import RequestActor
from callboard_runtime.scheduling.jobs import PageTable, Snapshot
from callboard_runtime.scheduling.reports import Advanced, Ending, Scored


@attrs.frozen
class Place:
    link: Link
    key: int


class RemoteSnapshot(Snapshot):
    """Stands for the snapshots that a replica keeps under one key."""

    def __init__(self, place: Place) -> None:
        super().__init__([], PageTable(), b"", None)
        self.place = place


def places_of(snapshots: list[Snapshot] | None) -> list[Place]:
    places = (each.place for each in snapshots or () if isinstance(each, RemoteSnapshot))
    return [place for place in places if not place.link.is_lost]


class Assignment:
    def __init__(self, actor: RequestActor) -> None:
        job = self.job = actor.job
        self.actor = actor
        self.keys = page_keys(job.namespace, job.prompt)
        self.drawn: dict[int, list[int]] = {each.index: [] for each in job.sequences}
        """For each choice that has not ended."""
        self.choices = len(job.sequences)
        self.place: Place | None = None
        self.pinned: Place | None = None
        """The prefill whose pages wait to be handed over."""
        self.losses = self.failed_transfers = 0
        self.withheld: list[tuple[Advanced, int]] = []
        """Tokens that were on their way when it was paused, with their weights' version."""
        self._options = _pickle(actor.options)
        job.sequences.clear()  # Their guides have served to check the options.

    @property
    def is_held(self) -> bool:
        return bool(self.actor.pauses - {"capacity"})

    @property
    def prefill_pages(self) -> int:
        """At most how many its prefill takes, with one for each choice to copy."""
        return self.job.pages_to_reach([len(self.job.prompt)] * self.choices) + self.choices

    def order(self, place: Place) -> Admit:
        job, source, prefill = self.job, self.pinned, place.link.role == "prefill"
        session = [each.key for each in places_of(job.bases) if each.link is place.link]
        return Admit(
            key=place.key,
            prompt=self.actor.prompt,
            options=self._options,
            adapter=job.lora.serial if job.lora else None,
            drawn={index: tokens.copy() for index, tokens in self.drawn.items()},
            score_from=job.score_from,
            session=None if job.bases is None or prefill else session,
            prefill=prefill,
            fetch=Fetch(source.link.actor, source.link.epoch, source.key) if source else None,
        )

    def note_scores(self, scored: Scored) -> None:
        job = self.job
        assert job.score_from is not None
        job.score_from += len(scored.logprobs)
        if job.score_from == len(job.prompt) - 1:
            job.score_from = None

    def correct_prefill(self, advanced: Advanced) -> None:
        """A prefill replica stops at one token, whatever the request's own limit."""
        if advanced.ending is Ending.LENGTH and self.job.max_tokens > 1:
            stops = advanced.tokens[-1] in self.job.stop_tokens
            advanced.ending = Ending.STOP_TOKEN if stops else None


def _pickle(options: dict[str, Any]) -> bytes:
    portable = {name: value for name, value in options.items() if name != "adapter"}
    if "adapter" in options and not options["adapter_scale"]:
        del portable["adapter_scale"]
    try:
        return bytes(cloudpickle.dumps(portable))  # type: ignore[no-untyped-call]
    except Exception as error:
        name = "logits_processor" if "logits_processor" in options else "an option"
        raise InvalidRequest(f"{name} cannot be pickled for the replicas: {error}") from error
