"""Numba code that runs without the GIL, and the LLVM building blocks that it is written with.

`isa` says what the processor can do, and all else is written once over it. A function whose name
starts with `emit`, or that is a `primitive`, runs at compile time and writes LLVM instructions.
"""
