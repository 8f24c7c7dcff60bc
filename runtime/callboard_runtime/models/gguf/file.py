"""A GGUF file's header, checked against the file's size, and the bytes of its tensors.

The `gguf` package's reader makes arrays for each string, which takes ten seconds and more for a
large vocabulary, and trusts every count.
"""

import enum
import math
import mmap
import struct
from pathlib import Path
from typing import Any, TypeVar

import attrs
import numpy as np

from callboard_runtime.errors import ModelError, as_model_error
from callboard_runtime.models.gguf.formats import TensorType, dequantize, tensor_type
from callboard_runtime.models.open_file import OpenFile
from callboard_runtime.models.raw import RawMatrix

Kind = TypeVar("Kind")


class GGUFValueType(enum.IntEnum):
    UINT8, INT8, UINT16, INT16, UINT32, INT32, FLOAT32, BOOL = 0, 1, 2, 3, 4, 5, 6, 7
    STRING, ARRAY, UINT64, INT64, FLOAT64 = 8, 9, 10, 11, 12


_SCALARS = {
    kind: np.dtype(kind.name.lower()).newbyteorder("<")
    for kind in GGUFValueType
    if kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY)
}
_DEFAULT_ALIGNMENT = 32
_LENGTH = struct.Struct("<Q")
_MOST_DIMENSIONS = 4
_MOST_ITEMS = 2**21
_LARGEST_HEADER = 2**26
"""A damaged count would otherwise turn gigabytes of weights into Python objects."""


@attrs.frozen
class Entry:
    shape: tuple[int, ...]
    type: TensorType
    offset: int
    size: int


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}
        with as_model_error(f"cannot read {path}"):
            self._file = OpenFile(path)
            with mmap.mmap(self._file.descriptor, 0, access=mmap.ACCESS_READ) as data:
                self._read_header(_Cursor(data))
                self._check_extents(len(data))

    def get(self, key: str, kind: type[Kind], default: Kind | None = None) -> Kind:
        value = self.metadata.get(key, default)
        if not isinstance(value, kind):
            problem = "is missing" if value is None else f"is not of type {kind.__name__}"
            raise ModelError(f"{self.path}: {key} {problem}")
        return value

    def matrix(self, name: str) -> RawMatrix:
        """A tensor, with one row for each index of its first dimension.

        Raises `NotImplementedError` if its type cannot be read in that shape.
        """
        entry = self.entries[name]
        kind, offset = entry.type, self._start + entry.offset
        outputs, inputs = entry.shape[0], math.prod(entry.shape[1:])
        if inputs % kind.block_values:
            raise NotImplementedError("a vector's blocks would cross its rows")
        if kind.encoding:
            return RawMatrix.in_file(kind.encoding, (outputs, inputs), self._file, offset)
        data = np.empty((outputs, entry.size // outputs), np.uint8)
        self._file.read_into(offset, data)
        return dequantize(data, kind)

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
        alignment = self.get("general.alignment", int, _DEFAULT_ALIGNMENT)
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
        if (kind := tensor_type(number)) is None:
            raise ValueError(f"the tensor {name} has the unknown type {number}")
        block, block_bytes = kind.block_values, kind.block_bytes
        if sizes[0] % block or not all(sizes):
            raise ValueError(f"the tensor {name} has sizes {sizes}, which {kind.name} cannot")
        return Entry(tuple(sizes[::-1]), kind, offset, math.prod(sizes) // block * block_bytes)

    def _strings(self, count: int) -> list[str]:
        """What `string` gives, several times faster, since a vocabulary has so many."""
        data, end, strings = self.data, self.position, []
        limit, length_at = min(len(data), _LARGEST_HEADER), _LENGTH.unpack_from
        for _ in range(count):
            start = end + 8
            if start > limit or (end := start + length_at(data, end)[0]) > limit:
                self.position = start - 8
                self.string()  # It raises, and says which limit was passed.
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if count > _MOST_ITEMS:
            raise ValueError(f"an array's {count:,} items exceed the limit of {_MOST_ITEMS:,}")
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind not in _SCALARS:
            raise ValueError("arrays of arrays are not supported")
        scalar = _SCALARS[kind]
        return list(np.frombuffer(self.take(count * scalar.itemsize), scalar).tolist())
