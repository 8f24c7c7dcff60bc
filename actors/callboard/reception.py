"""The way in for a runtime's requests, whether they come directly or through a session."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
import attrs

from callboard.admission import Admission, is_quick
from callboard.driver import Offloader
from callboard.mailbox import Loop
from callboard.request_actor import OutputLimits, RequestActor
from callboard.supervisor import Supervisor
from callboard_runtime.scheduling.jobs import Snapshot

T = TypeVar("T")

_MAX_OFFLOADED = 16
"""A task that waits for a thread wakes now and then, so the rest of a crowd has to wait here."""


@attrs.define
class Reception:
    batch: Supervisor
    driver: Offloader
    admission: Admission
    output_limits: OutputLimits
    loop: Loop = attrs.Factory(Loop)
    _offloading: anyio.CapacityLimiter = attrs.field(
        init=False, factory=lambda: anyio.CapacityLimiter(_MAX_OFFLOADED)
    )

    async def offload(self, function: Callable[[], T]) -> T:
        self.batch.check_open()  # Its loop may have ended too.
        async with self._offloading:
            self.batch.check_open()
            return await self.driver.offload(function)

    async def admit(
        self,
        prompt: Any,
        options: Mapping[str, Any],
        streamed: bool,
        bases: list[Snapshot] | None = None,
    ) -> RequestActor:
        """Nothing is awaited once the request is in, so a cancellation cannot orphan it."""
        called_at = anyio.current_time()
        self.batch.check_admission()
        issue = partial(self.admission.issue, prompt, options)
        if is_quick(prompt, options):
            await anyio.lowlevel.checkpoint()
            ticket = issue()
        else:
            ticket = await self.offload(issue)
        ticket.job.bases = bases
        actor = RequestActor(self.batch, ticket, self.output_limits, streamed, called_at)
        self.batch.admit(actor)
        return actor
