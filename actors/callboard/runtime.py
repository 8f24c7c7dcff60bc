"""The runtime: one model, one engine and the actors around them."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Unpack, get_args

import anyio
import anyio.lowlevel

from callboard.adapter import Adapter
from callboard.admission import Admission
from callboard.batch_actor import BatchActor
from callboard.driver import Offloader, run_abandonable
from callboard.errors import InvalidRequest, RuntimeClosed
from callboard.logs import log
from callboard.model import Model, load_model
from callboard.options import Options, check_options
from callboard.prompts import Message, Prompt, check_token_ids, encode_prompt
from callboard.reception import Reception
from callboard.request import Request
from callboard.request_actor import OutputLimits
from callboard.results import Result, Statistics
from callboard.session import Session
from callboard.settings import Settings, choose_limits, split_settings
from callboard.supervisor import PauseMode, Supervisor
from callboard.weights import Weights
from callboard_runtime.engine.engine import Engine
from callboard_runtime.engine.runner import RunnerSettings
from callboard_runtime.scheduling.drafts import Drafter, ModelDrafter, NgramDrafter
from callboard_runtime.scheduling.scheduler import Limits, Scheduler


class Runtime:
    """What `open_runtime` yields. Any number of tasks on its event loop may use it at once."""

    def __init__(self, model: Model, reception: Reception) -> None:
        self._model: Model | None = model
        self._reception = reception
        self._batch = reception.batch
        self._parts = model._parts

    @property
    def model(self) -> Model:
        if self._model is None:
            raise RuntimeClosed("the runtime is closed")
        return self._model

    async def generate(self, prompt: Prompt, /, **options: Unpack[Options]) -> Result:
        """Run a request to its end. Cancelling the call stops the work and frees its pages."""
        async with self._request(prompt, options, streamed=False) as request:
            return await request.result()

    def stream(self, prompt: Prompt, /, **options: Unpack[Options]) -> Request:
        """A request to enter with `async with`, and then to iterate for its events."""
        return self._request(prompt, options, streamed=True)

    def session(
        self,
        *,
        system: str | None = None,
        messages: Sequence[Message] = (),
        seed: int | None = None,
    ) -> Session:
        """A conversation that keeps its cache between turns."""
        self._batch.check_open()
        opening = [] if system is None else [{"role": "system", "content": system}]
        return Session(self._reception, [*opening, *messages], seed)

    async def tokenize(self, prompt: Prompt, /, **options: Unpack[Options]) -> list[int]:
        """The ids that a prompt would run as, chat template included, however many they are."""
        encode = partial(encode_prompt, self._parts, prompt, check_options(options), None)
        return (await self._reception.offload(encode)).token_ids

    async def detokenize(self, token_ids: Sequence[int], /) -> str:
        """The text of some ids, with control tokens spelled out."""
        tokenizer = self._parts.require_tokenizer("detokenize")
        size = self._parts.info.vocab_size
        return await self._reception.offload(
            lambda: tokenizer.decode(check_token_ids("token_ids", token_ids, size))
        )

    async def pause(self, mode: PauseMode = "keep") -> None:
        """Return once no tick is running. None starts until `resume`, and new requests are held.

        "keep" freezes the admitted requests with their pages, "wait" lets them finish first, and
        "abort" ends them with `Aborted`. If `resume` comes first, this raises `CallboardError`. If
        the call is cancelled, the runtime carries on.
        """
        if mode not in get_args(PauseMode):
            raise InvalidRequest(f"mode must be 'keep', 'wait' or 'abort', not {mode!r}")
        await anyio.lowlevel.checkpoint_if_cancelled()
        await self._batch.pause(mode)
        await anyio.lowlevel.cancel_shielded_checkpoint()

    def resume(self) -> None:
        """Undo `pause`. It is safe from any thread."""
        self._reception.loop.call(self._batch.resume)

    async def reset(self) -> None:
        """Start a new engine with an empty cache, and admit again after an `EngineFailed`.

        Requests that are alive recompute their pages, and their output does not change.
        """
        await self._batch.reset()

    async def load_adapter(self, source: str | os.PathLike[str], /) -> Adapter:
        """Read a LoRA adapter that PEFT saved, from a folder or the hub, while requests run.

        Raises `ModelError` if it does not fit the model, or uses more than plain LoRA and rsLoRA.
        """
        self._batch.check_open()
        return await self._batch.weights.load_adapter(source)

    async def unload_adapter(self, adapter: Adapter, /) -> None:
        """Refuse the adapter from now on. Requests that have it already finish with it."""
        await anyio.lowlevel.checkpoint()
        self._batch.weights.unload_adapter(adapter)

    async def update_weights(self, source: str | os.PathLike[str] | Mapping[str, Any], /) -> int:
        """Replace some or all weights, from a checkpoint or from tensors. Return the new version.

        The tensors are copied, and take effect between two ticks, in this runtime alone. Live
        requests and sessions recompute their pages and go on. A `ModelError` means that nothing
        has changed. A cancelled update takes effect wholly or not at all.
        """
        self._batch.check_open()
        version = await self._batch.weights.stage(source)
        await self._batch.reset()
        return version

    def statistics(self) -> Statistics:
        return self._batch.statistics()

    def _request(self, prompt: Prompt, options: Mapping[str, Any], streamed: bool) -> Request:
        admit = partial(self._reception.admit, prompt, options, streamed)
        return Request(self._batch, self._reception.loop, admit)


@asynccontextmanager
async def open_runtime(
    model: Model | str | os.PathLike[str], /, **settings: Unpack[Settings]
) -> AsyncIterator[Runtime]:
    """Run a model inside this event loop, loading it first if it is given by name or path.

    When the block ends, requests that are still alive get `Aborted`, and the runtime's memory and
    threads are given back. An exception from the block comes out as itself.
    """
    chosen, loading = split_settings(settings)
    if not isinstance(model, Model):
        model = await run_abandonable(partial(load_model, model, **loading))
    elif loading:
        raise InvalidRequest(f"{min(loading)} belongs to load_model, and this model is loaded")

    weights = Weights(model._network, model.info)
    scheduler, open_engine = equip(model, weights, chosen)
    driver = model._new_driver(open_engine)
    batch = BatchActor(scheduler, driver, weights, chosen.get("max_waiting"))
    runtime = Runtime(model, open_reception(model, batch, driver, scheduler.limits, chosen))
    try:
        await batch.start_engine()
        log("info", "runtime opened", model=model.info.name, pages=scheduler.limits.pages)
        async with supervising(batch):
            yield runtime
    finally:
        await driver.close()
        weights.close()
        runtime._model = None  # A closed runtime that someone keeps must not keep the weights.
        log("info", "runtime closed", model=model.info.name)


def open_reception(
    model: Model, batch: Supervisor, driver: Offloader, limits: Limits, settings: Mapping[str, Any]
) -> Reception:
    return Reception(
        batch,
        driver,
        Admission(model._parts, model._defaults, limits, batch.weights),
        OutputLimits(settings["max_output_bytes"], settings["max_backlog"]),
    )


@asynccontextmanager
async def supervising(batch: Supervisor) -> AsyncIterator[None]:
    """Run a supervisor's tasks for the length of a block."""
    escaped: BaseException | None = None
    try:
        async with anyio.create_task_group() as tasks:
            batch.start(tasks)
            try:
                yield
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:  # The task group would wrap it in a group.
                escaped = error
            finally:
                batch.close()
                tasks.cancel_scope.cancel()
    finally:
        if escaped is not None:
            raise escaped


def equip(
    model: Model, weights: Weights, settings: Mapping[str, Any]
) -> tuple[Scheduler, partial[Engine]]:
    """A scheduler for the model and these settings, and a way to start engines to match."""
    speculate, footprint = settings["speculate"], model._network.footprint()
    drafter: Drafter | None = NgramDrafter(footprint.free_rows) if speculate else None
    runner_openers, draft_footprint = [weights.open_runner], None
    if isinstance(speculate, Model):
        if not model._parts.has_vocabulary_of(speculate._parts):
            raise InvalidRequest("speculate: the draft model has another vocabulary")
        runner_openers.append(speculate._network.open_runner)
        draft_footprint = speculate._network.footprint()
        relative_cost = draft_footprint.weight_bytes / max(1, footprint.weight_bytes)
        drafter = ModelDrafter(footprint.free_rows, relative_cost)
    limits = choose_limits(settings, footprint, draft_footprint)
    runner = RunnerSettings(limits, settings.get("threads"), settings.get("deterministic"))
    openers = [partial(open_runner, runner) for open_runner in runner_openers]
    return Scheduler(limits, drafter), partial(Engine, *openers)
