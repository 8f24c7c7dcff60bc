"""What a caller can demand of a checkpoint before it is loaded: digests and sizes."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from callboard_runtime.errors import ModelError, as_model_error
from callboard_runtime.models.quantize import layout_for
from callboard_runtime.models.stored import Header


def verify_digests(sha256: str | Mapping[str, str], weight_files: Sequence[Path]) -> None:
    """A lone digest is that of the one file of weights. A mapping may name its neighbours too."""
    folder = weight_files[0].parent
    if isinstance(sha256, str):
        sha256 = {weight_files[0].name: sha256}
    if missing := [path.name for path in weight_files if path.name not in sha256]:
        raise ModelError(f"sha256 has no digest for {missing[0]}; map each file's name to its own")
    for name, expected in sha256.items():
        with (
            as_model_error(f"sha256: cannot read {folder / name}"),
            open(folder / name, "rb") as file,
        ):
            actual = hashlib.file_digest(file, "sha256").hexdigest()
        if actual != expected.lower():
            raise ModelError(f"sha256: {folder / name} has the digest {actual}, not {expected}")


def planned_sizes(
    headers: Mapping[str, Header], dtype: np.dtype[Any], quantize: str | None, keeps_halves: bool
) -> Iterator[tuple[str, int]]:
    """The format that each tensor will have in memory, and its bytes there without padding."""
    for name, header in headers.items():
        layout, label = header.layout, header.format
        is_matrix = len(header.shape) == 2
        if layout is None and quantize and is_matrix:
            layout = layout_for(name, quantize)
            label = f"int{layout.bits}"
        if layout is not None and is_matrix:
            yield label, header.shape[0] * layout.row_bytes(header.shape[1])
            continue
        stays_half = keeps_halves and is_matrix and header.dtype == np.float16
        held = np.dtype(np.float16) if stays_half else dtype
        yield held.name, header.values * held.itemsize


def check_cap(setting: str, cap: int | None, what: str, needed: int) -> None:
    if cap is not None and needed > cap:
        raise ModelError(f"{setting}={cap:,} is less than the {needed:,} bytes of {what}")
