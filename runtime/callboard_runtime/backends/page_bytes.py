"""Moves pages between a torch tensor, whose first axis counts them, and plain bytes."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

PageRows: TypeAlias = npt.NDArray[np.uint8]


def read_pages(cache: Tensor, pages: Sequence[int]) -> PageRows:
    return cache[list(pages)].flatten(1).contiguous().cpu().view(torch.uint8).numpy()


def write_pages(cache: Tensor, pages: Sequence[int], rows: PageRows) -> None:
    values = torch.tensor(rows).view(cache.dtype).view(len(pages), *cache.shape[1:])
    cache[list(pages)] = values.to(cache.device)
