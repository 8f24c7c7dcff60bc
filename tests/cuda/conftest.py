"""These tests run on the GPU if there is one, and else under Triton's interpreter."""

import importlib.util
import os
import sys

import torch


def switch_to_interpreter():
    imported_before = "triton" in sys.modules
    os.environ["TRITON_INTERPRET"] = "1"
    if not imported_before:
        return
    # Someone, such as transformers, has had Triton decorate its own library for compiling.
    import triton.language as tl
    from triton import JITFunction, jit

    for module in (tl, tl.standard):
        for name, value in list(vars(module).items()):
            if isinstance(value, JITFunction):
                setattr(module, name, jit(value.fn))


if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]
elif not torch.cuda.is_available():
    switch_to_interpreter()
