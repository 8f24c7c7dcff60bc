"""The few calls that go straight to the CUDA driver.

`torch.cuda.CUDAGraph` would do for a program that owned the GPU. But while it captures, it puts the
device's default generator in a state in which any other thread's random draw raises, and a capture
that fails leaves it so. A tape needs neither that generator nor torch's allocator.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

_THREAD_LOCAL_CAPTURE = 1

SIGNATURES: dict[str, list[Any]] = {
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuMemcpyAsync": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamEndCapture": [c_void_p, POINTER(c_void_p)],
    "cuGraphInstantiateWithFlags": [POINTER(c_void_p), c_void_p, c_uint64],
    "cuGraphDestroy": [c_void_p],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphExecDestroy": [c_void_p],
}
_KEEP_THE_GIL = ("cuMemcpyAsync", "cuGraphLaunch")
"""These only queue work, which takes less time than winning the GIL back from a busy thread."""


class Driver:
    """Streams and graphs are raw handles. The calling thread needs a current context."""

    def __init__(self, library: str = "libcuda.so.1") -> None:
        keeping, releasing = ctypes.PyDLL(library), ctypes.CDLL(library)
        self._functions = {}
        for name, parameters in SIGNATURES.items():
            function = (keeping if name in _KEEP_THE_GIL else releasing)[name]
            function.argtypes, function.restype = parameters, c_int
            self._functions[name] = function

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        self._call("cuMemcpyAsync", destination, source, size, stream)

    def ignore_other_captures(self) -> None:
        """From now on this thread may wait and allocate while another one captures.

        In the mode that `torch.cuda.graph` defaults to, that would fail and spoil the capture.
        """
        self._call("cuThreadExchangeStreamCaptureMode", byref(c_int(_THREAD_LOCAL_CAPTURE)))

    def capture(self, queue_work: Callable[[], None], stream: int) -> c_void_p:
        """An executable graph of the work, which does not run now. The capture always ends."""
        graph, executable = c_void_p(), c_void_p()
        self._call("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL_CAPTURE)
        try:
            try:
                queue_work()
            finally:
                self._call("cuStreamEndCapture", stream, byref(graph))
            self._call("cuGraphInstantiateWithFlags", byref(executable), graph, 0)
        finally:
            if graph:
                self._call("cuGraphDestroy", graph)
        return executable

    def replay(self, executable: c_void_p, stream: int) -> None:
        self._call("cuGraphLaunch", executable, stream)

    def destroy(self, executable: c_void_p) -> None:
        self._call("cuGraphExecDestroy", executable)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments):
            text = c_char_p()
            self._functions["cuGetErrorName"](status, byref(text))
            raise RuntimeError(f"{name} failed: {text.value.decode() if text.value else status}")
