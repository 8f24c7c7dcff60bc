"""Which replica each request is on, and which requests wait for one."""

import bisect
from collections import Counter
from itertools import count

from callboard.cluster.assignment import Assignment, Place, RemoteSnapshot, places_of
from callboard.cluster.fleet import Fleet
from callboard.cluster.link import Link
from callboard.cluster.messages import Duplicate, Forget, Hold
from callboard.cluster.routing import choose, page_keys
from callboard_runtime.scheduling.jobs import Snapshot


class _Line:
    """Requests by seniority. Adding or discarding one twice does no harm."""

    def __init__(self) -> None:
        self._entries: list[tuple[tuple[int, int], Assignment]] = []

    def first(self) -> Assignment | None:
        return self._entries[0][1] if self._entries else None

    def add(self, each: Assignment) -> None:
        self._entries[self._span(each)] = [(each.job.seniority, each)]

    def discard(self, each: Assignment) -> None:
        del self._entries[self._span(each)]

    def _span(self, each: Assignment) -> slice:
        seniority, entries = each.job.seniority, self._entries
        start = bisect.bisect_left(entries, (seniority,))
        return slice(start, start + (start < len(entries) and entries[start][1] is each))


class Placement:
    def __init__(self, fleet: Fleet) -> None:
        self.by_key: dict[int, Assignment] = {}
        """The requests that are on a replica."""
        self._fleet = fleet
        self._arrivals = _Line()
        self._prefills = _Line()
        """Served in order, or short prompts would keep a long one from ever having room."""
        self._keys = count()
        self._page_users: Counter[int] = Counter()

    # Placing

    def enqueue(self, each: Assignment) -> None:
        """Take a request off any replica, to be placed anew."""
        self._leave(each)
        self._arrivals.add(each)

    def place_queued(self) -> None:
        """A held request drops out of its line, and has to be enqueued when it is released."""
        for line in (self._arrivals, self._prefills) if self._fleet.is_open else ():
            while each := line.first():
                needs_prefill = self._needs_prefill(each)
                if each.is_held and not each.pinned:
                    line.discard(each)
                elif needs_prefill and line is self._arrivals:
                    line.discard(each)
                    self._prefills.add(each)
                elif link := self._prefiller(each) if needs_prefill else self._decoder(each):
                    self._place(each, link)
                else:
                    break

    def _needs_prefill(self, each: Assignment) -> bool:
        is_new = not (any(each.drawn.values()) or places_of(each.job.bases))
        return is_new and bool(self._fleet.serving("prefill"))

    def _prefiller(self, each: Assignment) -> Link | None:
        """Pinned pages cannot be taken back, so a prefill starts only where all of its own fit."""
        roomy = [
            link
            for link in self._fleet.serving("prefill")
            if not link.pages_reserved
            or link.pages_reserved + each.prefill_pages <= link.limits.pages
        ]
        return self._choose(roomy, each, each.keys)

    def _decoder(self, each: Assignment) -> Link | None:
        for place in places_of(each.job.bases):
            return place.link
        return self._choose(self._fleet.serving("decode"), each, [] if each.pinned else each.keys)

    def _choose(self, links: list[Link], each: Assignment, keys: list[int]) -> Link | None:
        return choose(links, len(each.job.prompt), keys, self._page_users) if links else None

    def _place(self, each: Assignment, link: Link) -> None:
        self._dequeue(each)
        place = each.place = Place(link, next(self._keys))
        self.by_key[place.key] = each
        link.requests += 1
        link.sequences += len(each.drawn)
        link.prefixes.add(each.keys)
        self._page_users.update(each.keys)
        link.send(each.order(place))
        if each.is_held:
            link.send(Hold(place.key, True))
        if link.role == "prefill":
            link.pages_reserved += each.prefill_pages
            each.pinned = place
        elif each.job.bases is not None:
            self.forget(each.job.kept)
            each.job.kept[:] = [RemoteSnapshot(place)]

    # Leaving

    def end_choice(self, each: Assignment, index: int) -> None:
        """With its last choice, a request leaves altogether."""
        tokens = each.drawn.pop(index)
        if each.place:
            link, job = each.place.link, each.job
            link.sequences -= 1
            if link.role == "decode" and job.window is None:
                link.prefixes.add(page_keys(job.namespace, job.prompt + tokens[:-1]))
        if not each.drawn:
            self._leave(each)
            self.unpin(each)
            self._dequeue(each)

    def unpin(self, each: Assignment) -> None:
        if place := each.pinned:
            each.pinned = None
            place.link.pages_reserved -= each.prefill_pages
            place.link.send(Forget(place.key))

    def _dequeue(self, each: Assignment) -> None:
        self._arrivals.discard(each)
        self._prefills.discard(each)

    def _leave(self, each: Assignment) -> None:
        if place := each.place:
            each.place = None
            del self.by_key[place.key]
            place.link.sequences -= len(each.drawn)
            for key in each.keys:
                self._page_users[key] -= 1
                if not self._page_users[key]:
                    del self._page_users[key]

    # Sessions

    def duplicate(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        twins: list[Snapshot] = []
        for place in places_of(snapshots):
            twin = Place(place.link, next(self._keys))
            place.link.send(Duplicate(place.key, twin.key))
            twins.append(RemoteSnapshot(twin))
        return twins

    def forget(self, snapshots: list[Snapshot]) -> None:
        for place in places_of(snapshots):
            place.link.send(Forget(place.key))
