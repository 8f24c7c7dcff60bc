"""A GGUF file's header, checked against the file's size, and the bytes of its tensors.

The `gguf` package's reader makes arrays for each string, which takes ten seconds and more for a
large vocabulary, and trusts every count.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, TypeVar

import attrs
import gguf
import numpy as np
import numpy.typing as npt
from gguf import GGMLQuantizationType, GGUFValueType

from callboard_runtime.errors import ModelError, as_model_error

Kind = TypeVar("Kind")

_SCALARS = {
    value_type: np.dtype(scalar).newbyteorder("<")
    for value_type, scalar in gguf.GGUFReader.gguf_scalar_to_np.items()
}
_LENGTH = struct.Struct("<Q")
_MOST_DIMENSIONS = 4
_MOST_ITEMS = 2**21
_LARGEST_HEADER = 2**26
"""A damaged count would otherwise turn gigabytes of weights into Python objects."""


@attrs.frozen
class Entry:
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    offset: int
    size: int


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}
        with (
            as_model_error(f"cannot read {path}"),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            self._read_header(_Cursor(data))
            self._check_extents(len(data))

    def get(self, key: str, kind: type[Kind], default: Kind | None = None) -> Kind:
        value = self.metadata.get(key, default)
        if not isinstance(value, kind):
            problem = "is missing" if value is None else f"is not of type {kind.__name__}"
            raise ModelError(f"{self.path}: {key} {problem}")
        return value

    def read(self, name: str) -> npt.NDArray[np.uint8]:
        """A tensor's bytes, with one row for each index of its first dimension."""
        entry = self.entries[name]
        with as_model_error(f"cannot read {name} from {self.path}"):
            data = np.fromfile(self.path, np.uint8, entry.size, offset=self._start + entry.offset)
            return data.reshape(entry.shape[0], entry.size // entry.shape[0])

    def _read_header(self, cursor: "_Cursor") -> None:
        if cursor.take(4) != b"GGUF":
            raise ValueError("it is not a GGUF file")
        version, tensor_count, key_count = cursor.unpack("<IQQ")
        if version not in (2, 3):
            raise ValueError(f"GGUF version {version} is not supported; little-endian 2 and 3 are")
        for _ in range(key_count):
            if (key := cursor.string()) in self.metadata:
                raise ValueError(f"it has the key {key!r} twice")
            self.metadata[key] = cursor.value(GGUFValueType(*cursor.unpack("<I")))
        for _ in range(tensor_count):
            if (name := cursor.string()) in self.entries:
                raise ValueError(f"it has the tensor {name!r} twice")
            self.entries[name] = cursor.entry(name)
        alignment = self.get("general.alignment", int, gguf.GGUF_DEFAULT_ALIGNMENT)
        if alignment < 1 or alignment.bit_count() != 1:
            raise ValueError(f"general.alignment is {alignment}, and must be a power of two")
        self._start = cursor.position + -cursor.position % alignment

    def _check_extents(self, file_size: int) -> None:
        end = 0
        for name, entry in sorted(self.entries.items(), key=lambda item: item[1].offset):
            if entry.offset < end:
                raise ValueError(f"the tensor {name} overlaps the one before it")
            end = entry.offset + entry.size
            if self._start + end > file_size:
                raise ValueError(f"it is truncated: its {file_size:,} bytes do not hold {name}")


@attrs.define
class _Cursor:
    data: mmap.mmap
    position: int = 0

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise ValueError("it is truncated inside its header")
        if self.position > _LARGEST_HEADER:
            raise ValueError(f"its header is larger than the limit of {_LARGEST_HEADER:,} bytes")
        return self.data[start : self.position]

    def unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack(fields, self.take(struct.calcsize(fields)))

    def string(self) -> str:
        return self.take(*_LENGTH.unpack(self.take(_LENGTH.size))).decode(errors="replace")

    def value(self, kind: GGUFValueType) -> Any:
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        element, count = self.unpack("<IQ")
        return self._values(GGUFValueType(element), count)

    def entry(self, name: str) -> Entry:
        (dimensions,) = self.unpack("<I")
        if not 1 <= dimensions <= _MOST_DIMENSIONS:
            raise ValueError(f"the tensor {name} has {dimensions} dimensions")
        *sizes, number, offset = self.unpack(f"<{dimensions}QIQ")
        if number not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"the tensor {name} has the unknown type {number}")
        kind = GGMLQuantizationType(number)
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if sizes[0] % block or not all(sizes):
            raise ValueError(f"the tensor {name} has sizes {sizes}, which {kind.name} cannot")
        return Entry(tuple(sizes[::-1]), kind, offset, math.prod(sizes) // block * block_bytes)

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if count > _MOST_ITEMS:
            raise ValueError(f"an array's {count:,} items exceed the limit of {_MOST_ITEMS:,}")
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError("arrays of arrays are not supported")
        scalar = _SCALARS[kind]
        return list(np.frombuffer(self.take(count * scalar.itemsize), scalar).tolist())
