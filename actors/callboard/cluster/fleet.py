"""Keeps a link open to each replica, and every replica at the same weights."""

import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from itertools import count
from typing import Any, Protocol, TypeVar

import anyio
import anyio.abc

from callboard.cluster.link import Link, Role
from callboard.cluster.messages import Blueprint, Bulletin, Unload
from callboard.cluster.shipments import Shipment, ship
from callboard.driver import run_abandonable
from callboard.errors import CallboardError, EngineFailed, InvalidRequest, ModelError, RuntimeClosed
from callboard.logs import log
from callboard.mailbox import Bell

T = TypeVar("T")

MAX_OPENINGS = 3
"""How often in a row a lost replica may fail to open, before it is left out until a reset."""


class Observer(Protocol):
    def on_bulletin(self, link: Link, bulletin: Bulletin) -> None: ...

    def on_loss(self, link: Link, error: Exception) -> None: ...

    def on_change(self) -> None:
        """A replica has joined, or has been given up."""


class Fleet:
    def __init__(self, blueprint: Blueprint, start_timeout: float) -> None:
        self.links: list[Link] = []
        self.version = 0
        self.adapters: dict[int, Shipment] = {}
        self._updates: dict[int, Shipment] = {}
        self._blueprint, self._start_timeout = blueprint, start_timeout
        self._decoders = 0
        self._given_up: list[tuple[Link, Exception]] = []
        self._reopening = 0
        self._epochs, self._serials = count(), count()
        self._changing = anyio.Lock()
        self._changed = Bell()
        self._tasks: anyio.abc.TaskGroup | None = None
        self._observer: Observer

    # Its life

    async def open(self, actors: list[tuple[Any, Role]]) -> None:
        self._decoders = sum(role == "decode" for _, role in actors)
        opened = await _each([partial(self._open, *each) for each in actors], stop_early=True)
        for outcome in opened:
            if isinstance(outcome, Exception):
                raise outcome
        self.links = opened

    def start(self, tasks: anyio.abc.TaskGroup, observer: Observer) -> None:
        self._tasks, self._observer = tasks, observer
        for link in self.links:
            tasks.start_soon(self._keep, link, name="callboard link")

    def close(self) -> None:
        self._tasks = None
        self.adapters.clear()
        self._updates.clear()
        self._changed.ring()

    @property
    def is_open(self) -> bool:
        return self._tasks is not None

    def serving(self, role: Role) -> list[Link]:
        return [link for link in self.links if link.role == role]

    @property
    def failure(self) -> Exception | None:
        """Why no decode replica is left, or on its way back."""
        errors = [error for link, error in self._given_up if link.role == "decode"]
        return errors[-1] if len(errors) == self._decoders else None

    async def _open(self, actor: Any, role: Role) -> Link:
        with anyio.move_on_after(self._start_timeout):
            try:
                return await Link.open(actor, role, next(self._epochs), self._blueprint)
            except CallboardError:
                raise
            except Exception as error:
                raise EngineFailed(f"a replica did not start: {error}") from error
        raise EngineFailed(
            f"a replica did not start within start_timeout={self._start_timeout:g} s. "
            "Ray may have no node with its resources free"
        )

    async def _keep(self, link: Link) -> None:
        error = await link.run(self._observer.on_bulletin)
        log("warning", "lost a replica", role=link.role, error=repr(error))
        self.links.remove(link)
        self._observer.on_loss(link, error)
        self._bring_back(link)

    def _bring_back(self, lost: Link) -> None:
        if self._tasks:
            self._reopening += 1
            self._tasks.start_soon(self._reopen, lost, name="callboard link")

    async def _reopen(self, lost: Link) -> None:
        for attempts_left in reversed(range(MAX_OPENINGS)):
            try:
                await self._join(await self._open(lost.actor, lost.role))
                break
            except Exception as error:
                log("error", "a replica did not come back", role=lost.role, error=repr(error))
                if not attempts_left:
                    self._given_up.append((lost, error))
        self._reopening -= 1
        self._observer.on_change()
        self._changed.ring()

    async def _join(self, link: Link) -> None:
        async with self._changing:
            for version, update in self._updates.items():
                await link.call("update_weights", version, update.content)
            loaded = self.adapters.copy()
            for serial, adapter in loaded.items():
                await link.call("load_adapter", serial, adapter.content)
            for serial in loaded.keys() - self.adapters.keys():
                link.send(Unload(serial))
            self.links.append(link)
            self._require_tasks().start_soon(self._keep, link, name="callboard link")

    # Changes to every replica

    async def reset(self) -> None:
        while self._given_up:
            self._bring_back(self._given_up.pop()[0])
        await self._wait_until(lambda: not self._reopening)
        await self._see_through(partial(self._on_all, "reset"))

    async def load_adapter(self, source: str | os.PathLike[str]) -> tuple[int, int]:
        """Its serial and its rank."""
        shipment, serial = await run_abandonable(partial(ship, source)), next(self._serials)
        abandoned = False

        async def load() -> int:
            rank: int = await self._on_all("load_adapter", serial, shipment.content)
            self.adapters[serial] = shipment
            if abandoned:
                self.unload_adapter(serial)
            return rank

        try:
            return serial, await self._see_through(load)
        except BaseException:
            abandoned = True
            self.unload_adapter(serial)
            raise

    def unload_adapter(self, serial: int) -> None:
        if self.adapters.pop(serial, None):
            for link in self.links:
                link.send(Unload(serial))

    async def update_weights(self, source: str | os.PathLike[str] | Mapping[str, Any]) -> int:
        shipment = await run_abandonable(partial(ship, source))

        async def update() -> int:
            await self._on_all("update_weights", self.version + 1, shipment.content)
            self.version += 1
            self._updates = _still_in_effect({**self._updates, self.version: shipment})
            return self.version

        return await self._see_through(update)

    async def _see_through(self, change: Callable[[], Awaitable[T]]) -> T:
        """Make a change in a task of its own, so that a cancelled caller leaves none half made."""
        outcomes: list[Any] = []

        async def run() -> None:
            try:
                while not outcomes:
                    await self._wait_until(lambda: bool(self.links or self.failure))
                    async with self._changing:
                        if self.failure:
                            raise EngineFailed(f"no replica runs: {self.failure}") from self.failure
                        if self.links:
                            outcomes.append(await change())
            except Exception as error:
                outcomes.append(error)
            self._changed.ring()

        self._require_tasks().start_soon(run, name="callboard change")
        await self._wait_until(lambda: bool(outcomes))
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]
        result: T = outcomes[0]
        return result

    async def _on_all(self, method: str, *arguments: object) -> Any:
        """It counts if one replica manages. The others are reopened, and so catch up."""
        links = self.links.copy()
        outcomes = await _each([partial(link.call, method, *arguments) for link in links])
        results = [each for each in outcomes if not isinstance(each, Exception)]
        refusals = [each for each in outcomes if isinstance(each, ModelError | InvalidRequest)]
        for link, outcome in zip(links, outcomes, strict=True):
            if isinstance(outcome, Exception) and (results or outcome not in refusals):
                link.fail(outcome)
            elif results and method != "load_adapter":
                link.prefixes.clear()
        if results:
            return results[0]
        if refusals:
            raise refusals[0]
        raise EngineFailed(f"{method} failed on every replica: {outcomes[0]}") from outcomes[0]

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._require_tasks()
            await self._changed.wait()

    def _require_tasks(self) -> anyio.abc.TaskGroup:
        if self._tasks is None:
            raise RuntimeClosed("the runtime is closed")
        return self._tasks


def _still_in_effect(updates: dict[int, Shipment]) -> dict[int, Shipment]:
    """Without the updates whose every tensor a later one has replaced."""
    kept: dict[int, Shipment] = {}
    replaced: set[str] = set()
    for version, update in reversed(updates.items()):
        if update.names is None or not update.names <= replaced:
            kept[version] = update
            replaced |= update.names or set()
    return dict(reversed(kept.items()))


async def _each(calls: list[Callable[[], Awaitable[Any]]], stop_early: bool = False) -> list[Any]:
    """What each call returns or raises. Stopping early at an error leaves None for the rest."""
    outcomes: list[Any] = [None] * len(calls)

    async def run(index: int) -> None:
        try:
            outcomes[index] = await calls[index]()
        except Exception as error:
            outcomes[index] = error
            if stop_early:
                tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for index in range(len(calls)):
            tasks.start_soon(run, index)
    return outcomes
