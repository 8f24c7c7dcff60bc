"""The keywords of `open_cluster`, and what they come to for each replica."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypedDict

import ray

from callboard.checks import apply_checks, checks_of, instance, integer, number
from callboard.errors import InvalidRequest
from callboard.model import LoadSettings, Model, load_model
from callboard.settings import Settings, split_settings

Source: TypeAlias = str | os.PathLike[str] | Callable[[], Model]

_MAX_REPLICAS = 4096
FIXED_RAY_OPTIONS = {"max_restarts": -1, "max_concurrency": 2**20}
_OURS = {*FIXED_RAY_OPTIONS, "lifetime", "max_task_retries", "name", "get_if_exists"}


class _Layout(TypedDict, total=False):
    replicas: Annotated[int | None, integer(1, _MAX_REPLICAS)]
    prefill_replicas: Annotated[int | None, integer(0, _MAX_REPLICAS)]
    ray_options: Annotated[Mapping[str, Any] | None, instance(Mapping, "a mapping")]
    start_timeout: Annotated[float | None, number(0)]


class ClusterSettings(_Layout, Settings, total=False):
    """None means the same as leaving one out."""


_DEFAULTS: _Layout = {"replicas": 1, "prefill_replicas": 0, "ray_options": {}, "start_timeout": 900}
_CHECKS = checks_of(_Layout)


def split_cluster_settings(
    given: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[str, Any], LoadSettings]:
    """Check the settings, and part them: the cluster's, each runtime's and `load_model`'s."""
    own = {name: value for name, value in given.items() if name in _DEFAULTS}
    layout: dict[str, Any] = {**_DEFAULTS, **apply_checks(own, _CHECKS, "setting")}
    if taken := _OURS & layout["ray_options"].keys():
        raise InvalidRequest(f"ray_options: {min(taken)} is the cluster's own to set")
    chosen, loading = split_settings({k: v for k, v in given.items() if k not in own})
    if isinstance(chosen["speculate"], Model):
        raise InvalidRequest("speculate: a draft Model cannot be sent to replicas")
    return layout, chosen, loading


def loader_of(source: Source, loading: LoadSettings) -> Callable[[], Model]:
    if isinstance(source, str | os.PathLike):
        # A replica may have another working directory.
        return partial(
            load_model, Path(source).absolute() if _is_relative(source) else source, **loading
        )
    if not callable(source):
        raise InvalidRequest(
            "each replica loads the model itself, so the source is a name, a path or a function "
            f"that returns a Model, not {type(source).__name__}"
        )
    if loading:
        raise InvalidRequest(f"{min(loading)} belongs to load_model, which the function calls")
    return source


def _is_relative(source: str | os.PathLike[str]) -> bool:
    return os.path.exists(source) and not os.path.isabs(source)


def claim_resources(
    layout: Mapping[str, Any], threads: int | None, loading: LoadSettings, is_local: bool
) -> tuple[dict[str, Any], int]:
    """What each replica asks Ray for, and how many cores it may use. This blocks."""
    count, gpus = (
        layout["replicas"] + layout["prefill_replicas"],
        ray.cluster_resources().get("GPU", 0),
    )
    place = loading.get("device") or loading.get("backend")
    on_gpu = gpus > 0 if place is None else place.startswith("cuda")
    claim = {"num_cpus": 0 if is_local else threads or 1, "num_gpus": int(on_gpu)}
    claim |= layout["ray_options"]
    if not is_local:
        return claim, max(1, int(claim["num_cpus"]))
    if claim["num_gpus"] * count > gpus:
        raise InvalidRequest(
            f"replicas: {count} need {claim['num_gpus'] * count:g} GPUs, and Ray finds {gpus:g}. "
            'Use device="cpu", or share one with ray_options={"num_gpus": 0.5}'
        )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {**claim, "num_cpus": 0}, max(1, (cores or 1) // count)
