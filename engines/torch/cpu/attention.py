"""One step's view of the paged cache."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.torch.architecture import Architecture
from engines.torch.batch import Batch
from engines.torch.cpu.kernels.attention import attend
from engines.torch.cpu.kernels.products import Floats
from engines.torch.cpu.kernels.rows import rotate_and_store

TASK_ROWS = 48  # queries that share one reading of the keys and values
NO_WINDOW = 1 << 40


class PagedAttention:
    def __init__(
        self, cache: NDArray[Any], architecture: Architecture, batch: Batch, threads: int
    ) -> None:
        self._cache = cache
        block_size = cache.shape[4] // architecture.head_size
        self._in_pairs = cache.dtype == np.uint16 and block_size % 2 == 0
        self._read = cache.view(np.uint32) if self._in_pairs else cache
        self._architecture = architecture
        self._batch = batch
        self._threads = threads
        tokens = max(1, TASK_ROWS * architecture.kv_heads // architecture.heads)
        tasks: list[tuple[int, int, int, int]] = []
        blocks: list[int] = []
        for offset, start, end, own in batch.spans:
            tasks += [
                (offset + at - start, at, min(at + tokens, end), len(blocks))
                for at in range(start, end, tokens)
            ]
            blocks += own
        self._tasks = np.array(tasks, np.int64)
        self._blocks = np.array(blocks, np.int64)
        self.wanted = batch.wanted

    def store(self, layer: int, heads: Floats, cos: Floats, sin: Floats) -> None:
        """Rotates `heads` in place, and writes its keys and values to the cache."""
        rotate_and_store(heads, cos, sin, self._batch.slots, self._cache, layer, self._in_pairs)

    def attend(self, layer: int, heads: Floats, window: int | None, scaling: float) -> Floats:
        """[tokens, heads * head_size]"""
        out = np.empty((len(heads), self._architecture.heads, heads.shape[2]), np.float32)
        window, threads = window or NO_WINDOW, self._threads
        attend(heads, self._read, layer, self._tasks, self._blocks, window, scaling, out, threads)
        return out.reshape(len(out), out.shape[1] * out.shape[2])

    def keep_wanted(self) -> None:
        """From now on, the rows that attend are only the wanted tokens, in that order."""
        owners = self._tasks[np.searchsorted(self._tasks[:, 0], self.wanted, "right") - 1]
        positions = self._batch.positions[self.wanted]
        self._tasks = np.stack([np.arange(len(owners)), positions, positions + 1, owners[:, 3]], 1)
