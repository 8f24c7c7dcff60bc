"""The router's end of one replica: its orders go out in order, and its bulletins come in."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import anyio
import attrs
from ray.exceptions import RayTaskError

from callboard.cluster.connection import connection
from callboard.cluster.messages import Blueprint, Bulletin, Greeting, Order
from callboard.cluster.routing import PrefixMap
from callboard.errors import CallboardError
from callboard.mailbox import Mailbox
from callboard.results import Statistics

Role: TypeAlias = Literal["prefill", "decode"]

_OPEN_RETRIES = 3
"""With any at all, Ray holds a call back until the actor has restarted."""


@attrs.frozen
class ReplicaStatistics:
    role: Role
    pid: int
    node: str
    """Ray's id of the machine."""
    requests: int
    """All that it was given since it last started."""
    counts: Statistics
    """Its engine's own, since it last started."""


async def call(method: Any, *arguments: object) -> Any:
    try:
        return await connection.call(method, *arguments)
    except RayTaskError as error:
        if isinstance(error.cause, CallboardError):
            raise error.cause from None
        raise


class Link:
    """Lasts for one epoch of the replica. After a failure there is a new link."""

    def __init__(self, actor: Any, role: Role, epoch: int, greeting: Greeting) -> None:
        self.actor, self.role, self.epoch = actor, role, epoch
        self.limits = greeting.limits
        self.statistics = greeting.statistics
        self.slots = self.limits.max_running
        self.prefixes = PrefixMap(self.limits.pages if self.limits.prefix_cache else 0)
        self.sequences = self.requests = self.pages_reserved = 0
        self.is_lost = False
        self._greeting = greeting
        self._orders: Mailbox[Order] = Mailbox()
        self._orders_given = self._orders_followed = 0
        self._scope = anyio.CancelScope()
        self._failure: Exception | None = None

    @classmethod
    async def open(cls, actor: Any, role: Role, epoch: int, blueprint: Blueprint) -> "Link":
        method = actor.open.options(max_task_retries=_OPEN_RETRIES)
        return cls(actor, role, epoch, await call(method, epoch, blueprint))

    @property
    def ticks_in_flight(self) -> int:
        """Orders that have no answer yet may have started one."""
        unanswered = self._orders_followed < self._orders_given
        return max(self.statistics.ticks_in_flight, unanswered)

    def describe(self) -> ReplicaStatistics:
        greeting = self._greeting
        return ReplicaStatistics(
            self.role, greeting.pid, greeting.node, self.requests, self.statistics
        )

    def send(self, order: Order) -> None:
        if not self.is_lost:
            self._orders_given += 1
            self._orders.post(order)

    async def call(self, method: str, *arguments: object) -> Any:
        return await call(getattr(self.actor, method), self.epoch, *arguments)

    def fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._scope.cancel()

    async def run(self, on_bulletin: Callable[["Link", Bulletin], None]) -> Exception:
        """Return why the replica was lost."""
        with self._scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._send_orders)
                while bulletin := await self._next_bulletin():
                    self.statistics, self.slots = bulletin.statistics, bulletin.slots
                    self._orders_followed = bulletin.orders_followed
                    on_bulletin(self, bulletin)
        self.is_lost = True
        assert self._failure
        return self._failure

    async def _next_bulletin(self) -> Bulletin | None:
        try:
            bulletin: Bulletin = await connection.poll(self.actor.next_bulletin, self.epoch)
        except Exception as error:
            self.fail(error)
            return None
        return bulletin

    async def _send_orders(self) -> None:
        try:
            # One call at a time, since Ray keeps no order among the calls to an async actor.
            while True:
                await self._orders.wait()
                await self.call("follow", self._orders.take())
        except Exception as error:
            self.fail(error)
