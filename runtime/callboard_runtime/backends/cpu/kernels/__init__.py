"""Numba code that runs without the GIL, and the LLVM building blocks that it is written with.

Kernels are generic in two element types, which they take as example values: `stored`, of weights
and cached keys and values, and `operand`, of the activations that are multiplied with them. Either
is float32, or uint16 for bfloat16.
"""
