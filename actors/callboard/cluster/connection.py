"""This process's connection to Ray, which all its clusters share."""

import logging
import os
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

import anyio
import ray
from ray._private import node, ray_constants, services

from callboard.driver import bind, outcome_of
from callboard.errors import CallboardError, RuntimeClosed
from callboard.mailbox import Loop

T = TypeVar("T")


def _init() -> None:
    logging.getLogger("ray._private.worker").addFilter(_is_worth_saying)
    # Ray would otherwise answer SIGTERM and the like in the program's place.
    with patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True):
        if _has_cluster():
            ray.init(configure_logging=False)
        else:
            _start_on_loopback()


def _is_worth_saying(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("SIGTERM handler is not set")


def _has_cluster() -> bool:
    address = os.environ.get("RAY_ADDRESS") or services.find_bootstrap_address(None)
    return address not in (None, "local")


def _start_on_loopback() -> None:
    """Ray has no option for any of this, and `patch` raises if a name that it relies on is gone."""
    with (
        # Without the first, Ray finds its address by routing to a public DNS server, and binds all.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        _variable(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "0"),
        _variable("RAY_USAGE_STATS_ENABLED", "0"),
        # With the dashboard and reporting off, this process still asks the clouds' metadata hosts.
        patch.object(node.Node, "start_api_server"),
    ):
        ray.init(
            address="local",
            include_dashboard=False,
            configure_logging=False,
            num_cpus=0,  # Or it would start an idle worker for each.
            resources={"TPU": 0},  # Looking for TPUs asks a metadata host too.
        )


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """`patch.dict` would empty the whole environment for a moment, under the other threads."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _check_connected() -> None:
    """Any call would otherwise start a new Ray, open to the whole network."""
    if not ray.is_initialized():
        raise RuntimeClosed("Ray has been shut down")


def _send(method: Any, arguments: tuple[object, ...]) -> Future[Any]:
    _check_connected()
    answer: Future[Any] = method.remote(*arguments).future()
    return answer


class Connection:
    """Makes the calls to Ray, any of which may block, in order and on one thread.

    The thread never ends, since Linux kills a local Ray's processes with the one that started them.
    """

    def __init__(self) -> None:
        self.is_local = False
        """Whether Ray's processes are ours, and so all on this machine."""
        self._is_ours = False
        self._users = 0
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting, self._leaving = threading.Lock(), threading.Lock()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Connect, unless the program has. The last block to end undoes that."""
        try:
            await self.run(self._join)
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await self.run(self._leave)

    async def run(self, function: Callable[[], T]) -> T:
        """The function runs even if the caller is cancelled."""
        return await outcome_of(self._submit(function))

    async def call(self, method: Any, *arguments: object) -> Any:
        """What an actor's method returns."""
        return await outcome_of(await self.run(partial(_send, method, arguments)))

    async def poll(self, method: Any, *arguments: object) -> Any:
        """Like `call`, for one that is always pending. It wakes the loop only with the answer."""
        loop, answered = Loop(), anyio.Event()

        def wake(_: object) -> None:
            loop.call_soon(answered.set)

        sent = self._submit(partial(_send, method, arguments))
        sent.add_done_callback(
            lambda _: wake(None) if sent.exception() else sent.result().add_done_callback(wake)
        )
        await answered.wait()
        return sent.result().result()

    def put(self, value: object) -> Any:
        """Copy a value into the object store. This blocks, and any thread may call it."""
        with self._leaving:
            _check_connected()
            return ray.put(value)

    def _submit(self, function: Callable[[], T]) -> Future[T]:
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name="callboard-ray", daemon=True
                )
                self._thread.start()
        run, future = bind(function)
        self._inbox.put(run)
        return future

    def _serve(self) -> None:
        while True:
            self._inbox.get()()

    def _join(self) -> None:
        self._users += 1
        if not ray.is_initialized():
            self._is_ours, self.is_local = True, not _has_cluster()
            try:
                _init()
            except ConnectionError as error:
                raise CallboardError(f"cannot connect to Ray: {error}") from error

    def _leave(self) -> None:
        self._users -= 1
        if self._is_ours and not self._users:
            self._is_ours = self.is_local = False
            with self._leaving:
                ray.shutdown(wait_for_processes=True)


connection = Connection()
