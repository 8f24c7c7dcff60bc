"""Device work as data: launches whose arguments are fixed, so that a CUDA graph can hold them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import attrs

Tape: TypeAlias = list[Callable[[], object]]
"""Steps that neither allocate device memory nor wait for the device."""


@attrs.frozen(eq=False)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    @property
    def variant(self) -> tuple[object, ...]:
        """Launches that agree in this share a compiled kernel."""
        types = [getattr(argument, "dtype", type(argument)) for argument in self.arguments]
        return (self.kernel, *types, *self.constants.items())

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants)

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.constants)

    def load(self) -> None:
        """Do all that a first call would have to, so that no tick waits for it or fails in it."""
        if (compiled := self.compile()) is not None:  # The interpreter compiles nothing.
            compiled[self.grid]  # Runs the C compiler for a launcher, and loads the code.


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> Launch:
    # Left to fuse multiplies with adds, the compiler may do so for only some of a tile's rows.
    return Launch(kernel, grid, arguments, constants | {"enable_fp_fusion": False})
