"""How kernels are declared."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., Any]) -> Any:
    """`triton.jit`, with one compiled kernel for all values of the `tl.int32` parameters.

    Triton would compile again, in the middle of a tick, on meeting a 1 or a multiple of 16.
    """
    varying = [name for name, kind in function.__annotations__.items() if kind is tl.int32]
    return triton.jit(function, do_not_specialize=varying)
