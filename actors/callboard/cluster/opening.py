"""Opening a cluster."""

import os
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, TypeVar, Unpack

import anyio
import attrs
import ray

from callboard.cluster.connection import connection
from callboard.cluster.fleet import Fleet
from callboard.cluster.link import ReplicaStatistics, Role, call
from callboard.cluster.messages import Blueprint
from callboard.cluster.replica import Replica
from callboard.cluster.router import Router
from callboard.cluster.settings import (
    FIXED_RAY_OPTIONS,
    ClusterSettings,
    Source,
    claim_resources,
    loader_of,
    split_cluster_settings,
)
from callboard.cluster.weights import ClusterWeights, RemoteNetwork
from callboard.driver import outcome_of, run_abandonable
from callboard.errors import InvalidRequest
from callboard.logs import log
from callboard.model import Model
from callboard.reception import Reception
from callboard.runtime import Runtime, open_reception, supervising
from callboard_runtime.parts import ModelParts
from callboard_runtime.scheduling.scheduler import Limits

T = TypeVar("T")

_TEXT_THREADS = 4


class Cluster(Runtime):
    """What `open_cluster` yields: a `Runtime` whose tokens are computed by replicas."""

    def __init__(self, model: Model, reception: Reception, fleet: Fleet) -> None:
        super().__init__(model, reception)
        self._fleet = fleet

    async def update_weights(self, source: str | os.PathLike[str] | Mapping[str, Any], /) -> int:
        """As on a runtime. Each replica changes between two ticks, and all before this returns."""
        self._batch.check_open()
        return await self._fleet.update_weights(source)

    def replica_statistics(self) -> list[ReplicaStatistics]:
        """Of the replicas that are serving, as they last reported."""
        self._batch.check_open()
        return [link.describe() for link in self._fleet.links]


class _TextThreads(ThreadPoolExecutor):
    async def offload(self, function: Callable[[], T]) -> T:
        return await outcome_of(self.submit(function))

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await run_abandonable(self.shutdown)


@asynccontextmanager
async def open_cluster(
    source: Source, /, **settings: Unpack[ClusterSettings]
) -> AsyncIterator[Cluster]:
    """Run a model on `replicas` Ray actors, and its prompts on `prefill_replicas` more.

    It joins the Ray cluster that this process is connected to, or that `RAY_ADDRESS` or `ray start`
    names. Failing that it starts one on loopback. The other settings are `open_runtime`'s, and
    hold for each replica. When the block ends, or this process dies, so do the replicas.
    """
    layout, chosen, loading = split_cluster_settings(settings)
    load = loader_of(source, loading)
    roles: list[Role] = ["decode"] * layout["replicas"]
    roles += ["prefill"] * layout["prefill_replicas"]
    actors: list[Any] = []
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(connection.held())
        stack.push_async_callback(_dismiss, actors)
        claim, cores = await connection.run(
            partial(claim_resources, layout, chosen.get("threads"), loading, connection.is_local)
        )
        await connection.run(partial(_hire, actors, len(roles), claim))
        blueprint = Blueprint(load, chosen, cores, moves_pages="prefill" in roles)
        fleet = Fleet(blueprint, layout["start_timeout"])
        await fleet.open(list(zip(actors, roles, strict=True)))

        model = Model(ModelParts(*await call(actors[0].describe)), RemoteNetwork())
        router = Router(fleet, ClusterWeights(fleet, model.info), chosen.get("max_waiting"))
        threads = _TextThreads(_TEXT_THREADS, thread_name_prefix="callboard-text")
        stack.push_async_callback(threads.aclose)
        limits = _tightest([link.limits for link in fleet.links])
        cluster = Cluster(model, open_reception(model, router, threads, limits, chosen), fleet)
        log("info", "cluster opened", model=model.info.name, replicas=len(roles))
        try:
            async with supervising(router):
                yield cluster
        finally:
            cluster._model = None
            log("info", "cluster closed", model=model.info.name)


def _hire(actors: list[Any], count: int, claim: Mapping[str, Any]) -> None:
    options: dict[str, Any] = {"enable_task_events": False, **claim, **FIXED_RAY_OPTIONS}
    try:
        kind = ray.remote(**options)(Replica)
    except (AssertionError, TypeError, ValueError) as error:
        raise InvalidRequest(f"ray_options: {error}") from error
    actors.extend(kind.remote() for _ in range(count))


async def _dismiss(actors: list[Any]) -> None:
    with anyio.CancelScope(shield=True):
        await connection.run(lambda: [ray.kill(actor) for actor in actors if ray.is_initialized()])


def _tightest(limits: list[Limits]) -> Limits:
    """A request may have to move to any replica, and their devices may differ."""
    pages, states = min(each.pages for each in limits), min(each.states for each in limits)
    return attrs.evolve(limits[0], pages=pages, states=states)
