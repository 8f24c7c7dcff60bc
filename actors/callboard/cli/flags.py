"""The groups of flags that several commands take."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import attrs
import typer

import callboard


@attrs.frozen
class ModelFlags:
    model: Annotated[
        str,
        typer.Option(
            "--model", "-m", help="A name on the Hugging Face hub, a folder or a GGUF file."
        ),
    ]
    device: Annotated[
        str | None, typer.Option(help="A torch device.", show_default="a GPU if there is one")
    ] = None
    dtype: Annotated[
        str | None,
        typer.Option(help="bfloat16, float16 or float32.", show_default="the checkpoint's"),
    ] = None
    quantize: Annotated[
        str | None, typer.Option(help="int8 or int4.", show_default="the checkpoint's weights")
    ] = None

    def settings(self) -> dict[str, Any]:
        return {"device": self.device, "dtype": self.dtype, "quantize": self.quantize}

    def load(self) -> callboard.Model:
        return callboard.load_model(self.model, **self.settings())


@attrs.frozen
class EngineFlags:
    max_running: Annotated[
        int | None, typer.Option(help="The most requests in a batch.", show_default="the device's")
    ] = None
    kv_cache_gib: Annotated[
        float | None,
        typer.Option(min=0, max=2**20, help="The KV cache's size.", show_default="the device's"),
    ] = None
    threads: Annotated[
        int | None, typer.Option(help="On a CPU.", show_default="one for each core")
    ] = None
    speculate: Annotated[bool, typer.Option(help="Draft tokens from a request's own text.")] = True

    def settings(self) -> dict[str, Any]:
        settings = attrs.asdict(self)
        if (gib := settings.pop("kv_cache_gib")) is not None:
            # NaN gets past Typer, and is left for the runtime to refuse.
            settings["kv_cache_bytes"] = int(gib * 2**30) if gib >= 0 else gib
        return settings


def with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """Typer finds flags only in a command's own signature, so each group's are put there."""
    parameters = inspect.signature(command).parameters.values()
    groups = {each.name: each.annotation for each in parameters if attrs.has(each.annotation)}
    flags = [each for each in parameters if each.name not in groups]
    for group in groups.values():
        flags += inspect.signature(group).parameters.values()

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{flag: given.pop(flag) for flag in attrs.fields_dict(group)})
        command(**given)

    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    vars(run)["__signature__"] = signature
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run
