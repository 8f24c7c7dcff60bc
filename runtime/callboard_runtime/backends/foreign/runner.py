"""A transformers model as the engine sees it."""

import torch
from torch import Tensor

from callboard_runtime.backends.eager import EagerRunner, refuse_tuned_settings, tokens_of
from callboard_runtime.backends.footprint import GIB
from callboard_runtime.backends.foreign.model import ForeignConfig, ForeignModel
from callboard_runtime.backends.foreign.paged import PagedPasses
from callboard_runtime.backends.foreign.probe import check_causal, switch_to_pages
from callboard_runtime.backends.foreign.separate import SeparatePasses
from callboard_runtime.engine.runner import Footprint, RunnerSettings
from callboard_runtime.scheduling.plan import PAGE_SIZE, Plan, pages_for

_LEAST_TOKEN_BYTES = 1024


class ForeignNetwork:
    def __init__(
        self, config: ForeignConfig, device: torch.device, dtype: torch.dtype, context_length: int
    ) -> None:
        self._model = model = ForeignModel(config, device, dtype)
        logits = check_causal(model)
        self.vocab_size = logits.shape[1]
        page_bytes = switch_to_pages(model, logits)
        self.is_paged = page_bytes is not None
        # Pages stand for a model's own cache too, so that `kv_cache_bytes` still bounds it.
        page_bytes = page_bytes or PAGE_SIZE * max(config.token_bytes(dtype), _LEAST_TOKEN_BYTES)
        self._footprint = Footprint(
            page_bytes=page_bytes,
            weight_bytes=model.weight_bytes,
            kv_cache_bytes=min(max(GIB, pages_for(context_length) * page_bytes), 4 * GIB),
            host_cache_bytes=0,
            max_running=64 if self.is_paged else 8,
            max_batch_tokens=384 if self.is_paged else 2048,  # There each chunk starts over.
            free_rows=8 if self.is_paged else 0,
        )

    def footprint(self) -> Footprint:
        return self._footprint

    def open_runner(self, settings: RunnerSettings) -> "ForeignRunner":
        refuse_tuned_settings(settings, "transformers")
        limits, kind = settings.limits, PagedPasses if self.is_paged else SeparatePasses
        return ForeignRunner(kind(self._model, limits.pages + limits.host_pages))


class ForeignRunner(EagerRunner):
    def __init__(self, passes: PagedPasses | SeparatePasses) -> None:
        super().__init__()
        self._passes: PagedPasses | SeparatePasses | None = passes

    def close(self) -> None:
        super().close()
        self._passes = None

    def _compute(self, plan: Plan, previous_tokens: list[int]) -> Tensor:
        assert self._passes is not None
        return self._passes.logits(plan, tokens_of(plan.segments, previous_tokens))

    def _head(self, states: Tensor) -> Tensor:
        return states  # The model has applied its own, with whatever it does around it.
