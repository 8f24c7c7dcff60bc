"""The keywords of `open_runtime`."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict, cast

from callboard.checks import apply_checks, checks_of, flag, instance, integer
from callboard.errors import InvalidRequest
from callboard.model import LoadSettings, Model
from callboard.options import MAX_CHOICES
from callboard_runtime.engine.runner import Footprint
from callboard_runtime.scheduling.plan import PAGE_SIZE
from callboard_runtime.scheduling.scheduler import Limits


class RuntimeSettings(TypedDict, total=False):
    threads: Annotated[int | None, integer(1, 1024)]
    kv_cache_bytes: Annotated[int | None, integer(1)]
    host_cache_bytes: Annotated[int | None, integer(0)]
    max_running: Annotated[int | None, integer(1)]
    max_waiting: Annotated[int | None, integer(0)]
    max_batch_tokens: Annotated[int | None, integer(1, 2**20)]
    max_output_bytes: Annotated[int | None, integer(1)]
    max_backlog: Annotated[int | None, integer(1)]
    prefix_cache: Annotated[bool | None, flag]
    speculate: Annotated[bool | Model | None, instance(bool | Model, "a bool or a draft Model")]
    deterministic: Annotated[bool | None, flag]


class Settings(RuntimeSettings, LoadSettings, total=False):
    """None means the same as leaving one out."""


_DEFAULTS: RuntimeSettings = {
    "max_output_bytes": 4 * 2**20,
    "max_backlog": 1024,
    "prefix_cache": True,
    "speculate": True,
}
_CHECKS = checks_of(Settings)
_MAX_PAGES = 2**30


def split_settings(given: Mapping[str, Any]) -> tuple[dict[str, Any], LoadSettings]:
    """Check the settings, and part the runtime's own from those for `load_model`."""
    settings = {**_DEFAULTS, **apply_checks(given, _CHECKS, "setting")}
    loading = {name: settings.pop(name) for name in LoadSettings.__annotations__ & settings.keys()}
    return settings, cast(LoadSettings, loading)


def choose_limits(settings: Mapping[str, Any], main: Footprint, draft: Footprint | None) -> Limits:
    page_bytes = main.page_bytes + (draft.page_bytes if draft else 0)
    cache_bytes = settings.get("kv_cache_bytes", main.kv_cache_bytes)
    recurrent_bytes = main.recurrent_bytes + (draft.recurrent_bytes if draft else 0)
    if cache_bytes < page_bytes + recurrent_bytes:
        raise InvalidRequest(
            f"kv_cache_bytes={cache_bytes} is less than one page, "
            f"which takes {page_bytes} bytes for {PAGE_SIZE} tokens"
            + (f", and one recurrent state of {recurrent_bytes} bytes" if recurrent_bytes else "")
        )
    host_bytes = settings.get("host_cache_bytes", main.host_cache_bytes)
    max_running = settings.get("max_running", main.max_running)
    states = host_states = 0
    if recurrent_bytes:  # They get up to half of each budget.
        useful = 2 * max_running + MAX_CHOICES
        states = max(1, min(cache_bytes // 2 // recurrent_bytes, useful))
        host_states = host_bytes // 2 // recurrent_bytes
    return Limits(
        pages=min(max(1, (cache_bytes - states * recurrent_bytes) // page_bytes), _MAX_PAGES),
        host_pages=min((host_bytes - host_states * recurrent_bytes) // page_bytes, _MAX_PAGES),
        states=states,
        host_states=host_states,
        max_running=max_running,
        max_batch_tokens=settings.get("max_batch_tokens", main.max_batch_tokens),
        prefix_cache=settings["prefix_cache"],
    )
