"""Runs steps on a CPU, in one thread beside the event loop."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engines.settings import EngineSettings
from engines.torch import draws
from engines.torch.architecture import Architecture
from engines.torch.backend import Backend, Finished, Limits
from engines.torch.batch import Batch, Span
from engines.torch.cpu import host
from engines.torch.cpu.attention import PagedAttention
from engines.torch.cpu.kernels.attention import LAYOUT, OVERREAD_BYTES
from engines.torch.cpu.kernels.compiling import first_use
from engines.torch.cpu.kernels.vectors import MULTIPLIES_PAIRS, as_array
from engines.torch.cpu.layers import accelerate
from engines.torch.cpu.weights import Packer, matrix_hardware
from engines.torch.logprobs import SLICE_LOGITS
from engines.torch.model import Model

# For each core. Longer steps are no more efficient, and leave the decodes more steps without a
# prompt's arithmetic to hide the reading of the weights.
STEP_TOKENS = 128


class CpuBackend(Backend):
    device = torch.device("cpu")
    layout = LAYOUT
    plans_ahead = False  # the cores that would plan are the ones that compute
    block_size = 32
    cache_bytes = 2 << 30
    overread_bytes = OVERREAD_BYTES

    def __init__(self, settings: EngineSettings) -> None:
        self._torch_threads = torch.get_num_threads()
        wanted = host.threads(len(settings.cores) or self._torch_threads, settings.memory_share)
        self._threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
        self._thread = ThreadPoolExecutor(1, "step", _use_threads, (self._threads,))
        # With a second team of threads, OpenMP's would sleep between kernels and be slow to wake.
        torch.set_num_threads(1)
        speed = self._threads * (6 if matrix_hardware(torch.bfloat16) else 1)
        self.step_tokens = min(2048, STEP_TOKENS * speed)

    def dtype(self, checkpoint: torch.dtype) -> torch.dtype:
        native = checkpoint == torch.bfloat16 and MULTIPLIES_PAIRS
        return checkpoint if native else torch.float32

    def weight_dtype(self, checkpoint: torch.dtype, dtype: torch.dtype) -> torch.dtype:
        """The kernels widen 16-bit weights exactly, so float32 reads only half the bytes."""
        return checkpoint if dtype == torch.float32 else dtype

    def free_bytes(self, share: float) -> int:
        return host.free_bytes(share)

    def working_bytes(self, architecture: Architecture, limits: Limits) -> int:
        config = architecture.config
        inner = getattr(config, "moe_intermediate_size", config.intermediate_size)
        expert = 2 * config.hidden_size + 3 * inner
        token = 8 * config.hidden_size + getattr(config, "num_experts_per_tok", 1) * expert
        logits = 4 * max(SLICE_LOGITS, limits.sequences * config.vocab_size)
        # A tied model holds this twice: as embeddings, and packed for its logits.
        head = config.vocab_size * config.hidden_size * architecture.weight_dtype.itemsize
        return int(4 * (limits.step_tokens * token + logits) + head)

    def adopt(self, model: Model) -> None:
        packer = Packer(model.architecture.dtype, self._threads)
        self._thread.submit(accelerate, model, packer).result()
        self._model = model

    def attach(self, memory: Tensor, limits: Limits) -> None:
        shape = self._model.architecture
        tiles = memory.view(shape.dtype).view(len(memory), shape.layers, 2, shape.kv_heads, -1)
        self._cache = as_array(tiles)
        zero = np.zeros(1, np.int64)
        batch = Batch(zero, zero, zero, [Span(0, 0, 1, [0])], 1, zero, zero[:0])
        with first_use():
            self.launch(lambda: {"hidden": self.forward(batch, None)}).result()

    def launch(self, step: Callable[[], dict[str, Tensor]]) -> Future[Finished]:
        return self._thread.submit(_run, step)

    def forward(self, batch: Batch, drawn: Tensor | None) -> Tensor:
        attention = PagedAttention(self._cache, self._model.architecture, batch, self._threads)
        return self._model.hidden(
            self.upload(batch.tokens), self.upload(batch.positions), attention
        )

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        torch.set_num_threads(self._torch_threads)

    def floors(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        """NumPy sorts with vector instructions, and torch does not."""
        descending = torch.from_numpy(np.sort(-scores.numpy())).neg_()
        return draws.floors(descending, top_k, top_p)


def _use_threads(count: int) -> None:
    numba.set_num_threads(count)
    torch.set_num_threads(count)


@torch.inference_mode()
def _run(step: Callable[[], dict[str, Tensor]]) -> Finished:
    started = time.perf_counter()
    arrays = {name: tensor.numpy() for name, tensor in step().items()}
    return Finished(arrays, time.perf_counter() - started)
