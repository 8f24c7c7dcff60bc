"""The weights that one runtime computes with: its model's or newer ones, and its adapters."""

import os
from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import Any

import anyio

from callboard.adapter import Adapter
from callboard.driver import run_abandonable
from callboard.errors import InvalidRequest, ModelError, RuntimeClosed
from callboard_runtime.engine.runner import Network, Runner, RunnerSettings, Tunable
from callboard_runtime.parts import ModelInfo
from callboard_runtime.scheduling.plan import Lora


class Weights:
    """They live outside the engine, so a restart loses nothing.

    A request holds on to its adapter's memory itself, so unloading cannot pull it from a tick.
    """

    def __init__(self, network: Network, info: ModelInfo) -> None:
        self.version = 0
        self._network: Network | None = network
        self._staged: list[Network] = []
        self._staging = anyio.Lock()
        self._info = info
        self._adapters: dict[Adapter, tuple[int, object]] = {}
        self._serials = count()

    def open_runner(self, settings: RunnerSettings) -> Runner:
        return self._current().open_runner(settings)

    def close(self) -> None:
        self._network = None
        self._staged.clear()
        self._adapters.clear()

    async def load_adapter(self, source: str | os.PathLike[str]) -> Adapter:
        network = self._tunable("load_adapter")
        if not isinstance(source, str | os.PathLike):
            raise ModelError(f"an adapter's source is a name or a path, not {_kind_of(source)}")
        loaded = await run_abandonable(partial(network.load_adapter, source))
        self._current()
        adapter = Adapter(str(source), loaded.rank)
        self._adapters[adapter] = next(self._serials), loaded.weights
        return adapter

    def unload_adapter(self, adapter: Adapter) -> None:
        if not isinstance(adapter, Adapter):
            raise InvalidRequest(f"unload_adapter takes an Adapter, not {_kind_of(adapter)}")
        self._adapters.pop(adapter, None)

    def lora(self, adapter: Adapter, scale: float) -> Lora | None:
        """Safe from any thread."""
        if (loaded := self._adapters.get(adapter)) is None:
            raise InvalidRequest(f"adapter: {adapter.name} is unloaded, or is another runtime's")
        serial, weights = loaded
        return Lora(serial, scale, weights) if scale else None

    async def stage(self, source: str | os.PathLike[str] | Mapping[str, Any]) -> int:
        """Pack an update on top of those before it, and return the version that it will be."""
        if not isinstance(source, str | os.PathLike | Mapping):
            raise ModelError(
                f"an update is a checkpoint or maps names to tensors, not {_kind_of(source)}"
            )
        async with self._staging:
            network = self._tunable("update_weights")
            updated = await run_abandonable(
                partial(network.with_weights, source, self._info.quantize)
            )
            self._current()
            self._staged.append(updated)
            return self.version + len(self._staged)

    def install(self) -> None:
        """Let what is staged take effect. Due just as the engine and the cache are replaced."""
        if self._staged:
            self._network = self._staged[-1]
            self.version += len(self._staged)
            self._staged.clear()

    def _current(self) -> Network:
        if self._network is None:
            raise RuntimeClosed("the runtime is closed")
        return self._network

    def _tunable(self, method: str) -> Tunable:
        network = self._staged[-1] if self._staged else self._current()
        if not isinstance(network, Tunable):
            raise InvalidRequest(f"{method} is not supported on the {self._info.backend} back end")
        return network


def _kind_of(value: object) -> str:
    return type(value).__name__
