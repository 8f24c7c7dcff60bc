"""The calls that the GPU's lane makes, to a fake driver and a mock of `torch.cuda`."""

import ctypes
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton

from callboard_runtime.backends.cuda import gpu_lane
from callboard_runtime.backends.cuda.driver import Driver

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


class FakeDriver:
    def __init__(self, path):
        self.path, library = str(path), ctypes.CDLL(str(path))
        self.failing = (ctypes.c_char * 64).in_dll(library, "failing")
        self._calls = (ctypes.c_char * 4096).in_dll(library, "calls")

    def take_calls(self):
        calls, self._calls.value = self._calls.value.decode().splitlines(), b""
        return [call.replace(" 0", "") for call in calls]


@pytest.fixture
def driver(tmp_path):
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    source, library = Path(__file__).with_name("fake_driver.c"), tmp_path / "fake.so"
    flags = ["-shared", "-fPIC", "-Werror=missing-prototypes"]
    subprocess.run(["cc", *flags, "-I", headers, source, "-o", library], check=True)
    return FakeDriver(library)


@pytest.fixture
def cuda(driver, monkeypatch):
    fake = mock.MagicMock(spec=torch.cuda)
    fake.Stream.return_value.cuda_stream = 0xC00000000
    fake.get_allocator_backend.return_value = "native"
    monkeypatch.setattr(gpu_lane, "_cuda", fake)
    monkeypatch.setattr(gpu_lane, "_spare_streams", defaultdict(list))
    monkeypatch.setattr(gpu_lane, "Driver", lambda: Driver(driver.path))
    return fake


@pytest.fixture
def lane(cuda):
    return gpu_lane.GpuLane(torch.device("cuda", 1))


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
    driver.failing.value = failing.encode()
    assert lane.capture([lambda: lane.copy(torch.empty(1), torch.empty(1), 4)]) is None
    lane.drop_captures()
    assert [call.split()[0] for call in driver.take_calls()] == calls.split()


def test_a_failed_call_raises_with_the_drivers_name_for_it(lane, driver):
    driver.failing.value = b"copy"
    with pytest.raises(RuntimeError, match="cuMemcpyAsync failed: INVALIDATED"):
        lane.copy(torch.empty(1), torch.empty(1), 4)


def test_only_a_closed_lane_passes_its_stream_on(lane, cuda):
    gpu_lane.GpuLane(lane.device)
    assert cuda.Stream.call_count == 2
    lane.close()
    gpu_lane.GpuLane(lane.device)
    assert cuda.Stream.call_count == 2
    cuda.empty_cache.assert_called_once()
