"""Prometheus metrics, in a registry of the app's own so that two apps can share a process."""

from collections.abc import Iterator

import attrs
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

import callboard

_ONLY_GROW = {
    "forward_passes",
    "tokens_computed",
    "tokens_generated",
    "requests",
    "retractions",
    "restarts",
}
_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self, runtime: callboard.Runtime) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_Statistics(runtime))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"callboard_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            name = f"callboard_{name}_seconds"
            return Histogram(name, meaning, buckets=_SECONDS, registry=registry)

        self._responses = counter("http_responses", "HTTP responses.", "route", "status")
        self._tokens = counter("usage_tokens", "Tokens of completed requests.", "kind")
        self._queue = seconds("queue", "From a request's arrival to its first tick.")
        self._first_token = seconds("first_token", "From a request's arrival to its first token.")
        self._token_gap = seconds("token_gap", "The mean time between a request's tokens.")
        self._total = seconds("request", "From a request's arrival to its end.")

    def count_response(self, route: str, status: int) -> None:
        self._responses.labels(route, status).inc()

    def observe(self, result: callboard.Result) -> None:
        usage, timings = result.usage, result.timings
        self._tokens.labels("prompt").inc(usage.prompt_tokens)
        self._tokens.labels("cached").inc(usage.cached_tokens)
        self._tokens.labels("output").inc(usage.output_tokens)
        self._queue.observe(timings.queue)
        self._total.observe(timings.total)
        if timings.first_token is not None:
            self._first_token.observe(timings.first_token)
        gaps = max(len(choice.token_ids) for choice in result.choices) - 1
        if timings.decode is not None and gaps > 0:
            self._token_gap.observe(timings.decode / gaps)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")


class _Statistics(Collector):
    def __init__(self, runtime: callboard.Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        for name, value in attrs.asdict(self._runtime.statistics()).items():
            family = CounterMetricFamily if name in _ONLY_GROW else GaugeMetricFamily
            yield family(f"callboard_{name}", f"runtime.statistics().{name}", value)
