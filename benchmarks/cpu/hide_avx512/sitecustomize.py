"""Makes torch deny AVX-512 and AMX in each process that has this folder on its PYTHONPATH.

vLLM chooses its kernels by these answers, in processes of its own, and no variable changes them.
"""

import torch

_NEWER = ("avx512", "avx10", "avx_", "amx")
_capabilities = {
    name: False if name.startswith(_NEWER) else value
    for name, value in torch.cpu.get_capabilities().items()
}
torch.cpu.get_capabilities = _capabilities.copy
