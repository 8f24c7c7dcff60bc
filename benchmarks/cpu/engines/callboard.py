"""callboard as a library, through its public streaming API."""

import contextlib

import anyio
from anyio.from_thread import start_blocking_portal

import callboard
from benchmarks.cpu.engines import Engine
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement, Timeline
from benchmarks.streaming import Request, requests_for, stream_all
from benchmarks.workloads import Workload


class OnTrio(Engine):
    loop = "trio"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        opening = callboard.open_runtime(
            settings.source,
            device="cpu",
            threads=settings.threads,
            speculate=settings.speculate,
            quantize=settings.quantize,
        )
        with contextlib.ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal(self.loop))
            self._runtime = stack.enter_context(self._portal.wrap_async_context_manager(opening))
            self._adapters = [
                self._portal.call(self._runtime.load_adapter, folder)
                for folder in settings.adapter_folders
            ]
            self._stack = stack.pop_all()

    def version(self) -> str:
        from importlib.metadata import version  # Here, so that no start is timed with it.

        return f"{version('callboard')} on {self.loop}"

    def run(self, workload: Workload, prompts: list[list[int]]) -> Measurement:
        requests = requests_for(workload, prompts)
        if self._adapters:
            for number, (_, options) in enumerate(requests):
                options["adapter"] = self._adapters[number % len(self._adapters)]
        if workload.turns > 1:
            return self._portal.call(self._converse_all, workload, requests)
        return self._portal.call(stream_all, self._runtime, requests, workload.visits)

    def close(self) -> None:
        self._stack.close()

    async def _converse_all(self, workload: Workload, requests: list[Request]) -> Measurement:
        async def converse(number: int) -> None:
            prompt, options = requests[number]
            del options["n"]
            async with self._runtime.session(seed=options.pop("seed")) as session:
                for part in workload.split_into_turns(prompt):
                    reply = await session.send(await self._runtime.detokenize(part), **options)
                    timeline.record(number, len(reply.token_ids))

        timeline = Timeline()
        async with anyio.create_task_group() as callers:
            for number in range(len(requests)):
                callers.start_soon(converse, number)
        return timeline.finish()


class OnAsyncio(OnTrio):
    loop = "asyncio"
