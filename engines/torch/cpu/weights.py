"""Weights in the order that the kernels read them."""

import sys
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engines.torch.cpu.kernels.products import Floats, Ints, grouped_product
from engines.torch.cpu.kernels.rows import round_to_pairs
from engines.torch.cpu.kernels.vectors import FEATURES, WIDTH, as_array

SLAB_BYTES = 256 << 20
CACHE_LINE = 64
LIBRARY_ROWS = 48  # from here on, matrix hardware outweighs putting the weights back in order


def matrix_hardware(dtype: torch.dtype) -> bool:
    """Whether torch reaches units for large products that are faster than any vectors."""
    if dtype == torch.bfloat16:
        return "+amx-bf16" in FEATURES
    return dtype == torch.float32 and sys.platform == "darwin"  # Accelerate


class Packer:
    """Packs matrices end to end in large slabs, for which NumPy asks for huge pages."""

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self.threads = threads
        self.library_dtype = dtype if matrix_hardware(dtype) else None
        self.in_pairs = dtype == torch.bfloat16 and not self.library_dtype
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = int(np.prod(shape)) * dtype.itemsize
        if len(self._free) < size + CACHE_LINE:
            self._free = torch.from_numpy(np.empty(max(SLAB_BYTES, size + CACHE_LINE), np.uint8))
        start = -self._free.data_ptr() % CACHE_LINE
        taken, self._free = self._free[start : start + size], self._free[start + size :]
        return taken.view(dtype).view(shape)


class Packed:
    """A matrix [outputs, inputs], or one for each expert."""

    def __init__(self, packer: Packer, parts: Sequence[Tensor]) -> None:
        """Joins `parts` along their outputs."""
        joined = parts[0] if len(parts) == 1 else torch.cat(tuple(parts), -2)
        self._outputs, inputs = joined.shape[-2:]
        if padding := -self._outputs % WIDTH:
            joined = torch.nn.functional.pad(joined, (0, 0, 0, padding))
        self._width = self._outputs + padding
        self._in_pairs = packer.in_pairs and inputs % 2 == 0
        if self._in_pairs:
            joined = joined.view(torch.uint32)
        panels = joined.reshape(-1, self._width // WIDTH, WIDTH, joined.shape[-1]).transpose(2, 3)
        self._panels = packer.empty(panels.shape, panels.dtype).copy_(panels)
        self._array = as_array(self._panels)
        self._threads = packer.threads
        self._library_dtype = packer.library_dtype

    def __call__(self, x: Floats, counts: Ints | None = None, rows: Ints | None = None) -> Floats:
        """Multiplies `x[rows]`. `counts` says how many of those, in turn, go to each expert."""
        if self._in_pairs:
            x = round_to_pairs(x)
        if rows is not None:
            x = x[rows]
        if counts is None:
            counts = np.array([len(x)])
        out = np.empty((len(x), self._width), np.float32)
        if self._library_dtype and len(x) >= LIBRARY_ROWS * len(counts):
            self._by_library(torch.from_numpy(x), counts.tolist(), torch.from_numpy(out))
        else:
            grouped_product(x, counts, self._array, out, self._threads)
        return out if self._width == self._outputs else out[:, : self._outputs].copy()

    def _by_library(self, x: Tensor, counts: list[int], out: Tensor) -> None:
        x = x.to(self._library_dtype)
        for rows, panels, result in zip(
            x.split(counts), self._panels, out.split(counts), strict=True
        ):
            result.copy_(rows @ panels.transpose(0, 1).flatten(1).to(x.dtype))
