"""The calls that the GPU's lane makes, to a fake driver and a mock of `torch.cuda`."""

import ctypes
import re
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from callboard_runtime.backends.cuda import gpu_lane
from callboard_runtime.backends.cuda.driver import SIGNATURES

INVALIDATED = 901


class FakeDriver(dict):
    """Stands in for libcuda. Arguments reach it through ctypes, as they would the real one."""

    def __init__(self):
        self.failing, self._calls = None, []
        functions = {
            "cuGetErrorName": self._name_error,
            "cuMemcpyAsync": partial(self._note, "copy"),
            "cuThreadExchangeStreamCaptureMode": lambda mode: self._note("mode", mode[0]),
            "cuStreamBeginCapture_v2": partial(self._note, "begin"),
            "cuStreamEndCapture": lambda stream, out: self._make(out, 0xA00000000, "end", stream),
            "cuGraphInstantiateWithFlags": lambda out, graph, flags: self._make(
                out, 0xB00000000, "instantiate", graph
            ),
            "cuGraphDestroy": partial(self._note, "discard"),
            "cuGraphLaunch": partial(self._note, "replay"),
            "cuGraphExecDestroy": partial(self._note, "destroy"),
        }
        for name, function in functions.items():
            self[name] = ctypes.CFUNCTYPE(ctypes.c_int, *SIGNATURES[name])(function)

    def _note(self, name, *arguments):
        self._calls.append(" ".join([name, *(f"{argument:x}" for argument in arguments)]))
        return INVALIDATED if name == self.failing else 0

    def _name_error(self, status, out):
        out[0] = b"INVALIDATED" if status == INVALIDATED else None
        return 0

    def _make(self, out, handle, *call):
        status = self._note(*call)
        out[0] = None if status else handle
        return status

    def take_calls(self):
        calls, self._calls = self._calls, []
        return calls


@pytest.fixture
def driver(monkeypatch):
    fake = FakeDriver()
    loaders = SimpleNamespace(CDLL=lambda name: fake, PyDLL=lambda name: fake)
    monkeypatch.setattr("callboard_runtime.backends.cuda.driver.ctypes", loaders)
    return fake


def test_the_signatures_are_those_of_nvidias_header():
    header = (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()
    assert re.search(r"CU_STREAM_CAPTURE_MODE_THREAD_LOCAL += 1", header)
    for symbol, parameters in SIGNATURES.items():
        # The header declares some functions under a name that a macro turns into the symbol.
        alias = re.search(rf"#define (\w+) .*\b{symbol}\b", header)
        name = alias[1] if alias else symbol
        assert alias or not re.search(rf"#define {symbol} ", header), "a newer version exists"
        declared = re.search(rf"CUDAAPI {name} ?\((.*?)\);", header)[1].split(",")
        for text, parameter in zip(declared, parameters, strict=True):
            is_enum = text.split()[0] in ("CUresult", "CUstreamCaptureMode") and "*" not in text
            assert ctypes.sizeof(parameter) == (4 if is_enum else 8)
            assert hasattr(parameter, "contents") == ("*" in text)


@pytest.fixture
def cuda(driver, monkeypatch):
    fake = mock.MagicMock(spec=torch.cuda)
    fake.Stream.return_value.cuda_stream = 0xC00000000
    fake.get_allocator_backend.return_value = "native"
    monkeypatch.setattr(gpu_lane, "_cuda", fake)
    monkeypatch.setattr(gpu_lane, "_in_tape", threading.RLock())
    monkeypatch.setattr(gpu_lane, "_spare_streams", defaultdict(list))
    return fake


@pytest.fixture
def lane(cuda, driver):
    made = gpu_lane.GpuLane(torch.device("cuda", 1))
    driver.take_calls()
    return made


def test_a_lanes_thread_ignores_other_threads_captures_before_it_first_waits(cuda, driver):
    before_waiting = []
    stream = cuda.Stream.return_value
    stream.synchronize.side_effect = lambda: before_waiting.extend(driver.take_calls())
    gpu_lane.GpuLane(torch.device("cuda", 1))
    assert before_waiting == ["mode 1"]


@pytest.mark.parametrize("method", ["run", "capture"])
def test_no_other_thread_can_free_memory_during_a_tape(lane, method):
    taken = []
    with ThreadPoolExecutor(1) as other:
        take = partial(other.submit, gpu_lane._in_tape.acquire, blocking=False)
        getattr(lane, method)([lambda: taken.append(take().result())])
    assert taken == [False]


def test_a_graph_is_captured_replayed_and_destroyed(lane, driver):
    to, source = torch.empty(1), torch.empty(1)
    replay = lane.capture([lambda: lane.copy(to, source, 2**33)])
    assert driver.take_calls() == [
        "begin c00000000 1",
        f"copy {to.data_ptr():x} {source.data_ptr():x} 200000000 c00000000",
        "end c00000000",
        "instantiate a00000000",
        "discard a00000000",
    ]
    replay()
    lane.drop_captures()
    lane.drop_captures()
    assert driver.take_calls() == ["replay b00000000 c00000000", "destroy b00000000"]


@pytest.mark.parametrize(
    ("failing", "calls"),
    [
        ("begin", "begin"),
        ("copy", "begin copy end discard"),
        ("end", "begin copy end"),
        ("instantiate", "begin copy end instantiate discard"),
    ],
)
def test_a_failed_capture_ends_and_leaves_nothing_behind(lane, driver, failing, calls):
    driver.failing = failing
    assert lane.capture([lambda: lane.copy(torch.empty(1), torch.empty(1), 4)]) is None
    lane.drop_captures()
    assert [call.split()[0] for call in driver.take_calls()] == calls.split()


def test_a_failed_call_raises_with_the_drivers_name_for_it(lane, driver):
    driver.failing = "copy"
    with pytest.raises(RuntimeError, match="cuMemcpyAsync failed: INVALIDATED"):
        lane.copy(torch.empty(1), torch.empty(1), 4)


def test_only_a_closed_lane_passes_its_stream_on(lane, cuda):
    gpu_lane.GpuLane(lane.device)
    assert cuda.Stream.call_count == 2
    lane.close()
    gpu_lane.GpuLane(lane.device)
    assert cuda.Stream.call_count == 2
    cuda.empty_cache.assert_called_once()
