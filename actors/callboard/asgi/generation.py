"""Runs a call's prompts on the runtime, and sends what comes of them."""

from collections.abc import Sequence
from contextlib import AsyncExitStack, nullcontext

import anyio
import anyio.to_thread
from starlette.requests import ClientDisconnect
from starlette.responses import Response

import callboard
from callboard.asgi.call import Call, Events
from callboard.asgi.encoding import json_response
from callboard.asgi.exchange import Exchange
from callboard.asgi.failures import failure_of
from callboard.asgi.metrics import Metrics

_UNSTREAMED: callboard.Options = {"stream_interval": 50}


class Generation:
    def __init__(self, call: Call, exchange: Exchange, metrics: Metrics) -> None:
        self._call, self._exchange, self._metrics = call, exchange, metrics
        self._sending = anyio.Lock(fast_acquire=True) if len(call.prompts) > 1 else nullcontext()

    async def run(self, runtime: callboard.Runtime, options: callboard.Options) -> Response | None:
        call, exchange = self._call, self._exchange
        if not call.stream:
            options = _UNSTREAMED | options
        try:
            async with AsyncExitStack() as admitted:
                # All go in before anything is sent, so that a refusal of any has its status.
                requests = [
                    await admitted.enter_async_context(runtime.stream(prompt, **options))
                    for prompt in call.prompts
                ]
                await call.prepare(runtime, requests)
                results = await self._follow_all(requests)
        except callboard.CallboardError as error:
            if not exchange.streaming:
                raise
            failure = failure_of(error)
            exchange.status = failure.status
            await self._send(call.on_failure(failure))
            return None
        if call.stream:
            await self._send(call.on_end(results))
            return None
        if "logprobs" in options:  # Wording them can take long enough to stall other streams.
            return await anyio.to_thread.run_sync(lambda: json_response(call.whole(results)))
        return json_response(call.whole(results))

    async def _follow_all(self, requests: Sequence[callboard.Request]) -> list[callboard.Result]:
        """The first error ends them all, and comes out as itself."""
        results: dict[int, callboard.Result] = {}
        errors: list[Exception] = []

        async def follow(prompt: int, request: callboard.Request) -> None:
            try:
                if self._call.stream:
                    await self._relay(prompt, request)
                results[prompt] = await request.result()
                self._metrics.observe(results[prompt])
            except Exception as error:
                errors.append(error)
                async with self._sending:  # Cancelling a send could cut an event in two.
                    tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for prompt, request in enumerate(requests):
                tasks.start_soon(follow, prompt, request)
        if errors:
            raise errors[0]
        return [results[prompt] for prompt in range(len(requests))]

    async def _relay(self, prompt: int, request: callboard.Request) -> None:
        async for event in request:
            if isinstance(event, callboard.Delta):
                await self._send(self._call.on_delta(prompt, event))
            elif isinstance(event, callboard.Finished):
                await self._send(self._call.on_finished(prompt, event))

    async def _send(self, events: Events) -> None:
        if events:
            async with self._sending:
                try:
                    await self._exchange.send_events(events)
                except OSError:  # How servers of ASGI 2.4 report a hang-up.
                    raise ClientDisconnect from None
