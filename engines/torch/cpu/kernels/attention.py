"""Attention straight from the paged cache, for decodes and chunks alike.

The cache is [block, layer, keys or values, KV head, block_size * head_size]. A block's values lie
token by token and its keys transposed, so each is the right-hand side of a product as it stands.
A cache of pairs has half the rows in both.
"""

from typing import Any

import numpy as np
from numba import prange, types
from numba.extending import overload
from numpy.typing import NDArray

from engines.torch.cpu.kernels.compiling import helper, kernel
from engines.torch.cpu.kernels.products import Floats, Ints, multiply
from engines.torch.cpu.kernels.rows import exp_of_negative, f32, round_to_pairs
from engines.torch.cpu.kernels.vectors import WIDTH, advance, pointer

LAYOUT = "cpu-2"
OVERREAD_BYTES = 4 * WIDTH  # past the last block, since rows are read in whole vectors
PADDING = 32  # scores are processed in multiples of this, so that no loop has a slow tail


@kernel(parallel=True)
def attend(
    heads: Floats,
    cache: NDArray[Any],
    layer: int,
    tasks: Ints,
    blocks: Ints,
    window: int,
    scaling: float,
    out: Floats,
    threads: int,
) -> None:
    """`heads` and `out` are [tokens, heads, head_size], and `heads` starts with the queries.

    A task is a few neighbouring tokens: their first row, their first and end positions, and where
    their sequence's blocks start in `blocks`.
    """
    kv_heads = cache.shape[3]
    for thread in prange(threads):
        for job in range(np.int64(thread), len(tasks) * kv_heads, threads):
            head, task = divmod(job, len(tasks))
            _attend(heads, cache, layer, head, tasks[task], blocks, window, scaling, out)


@helper
def _attend(
    heads: Floats,
    cache: NDArray[Any],
    layer: int,
    kv_head: int,
    task: Ints,
    blocks: Ints,
    window: int,
    scaling: float,
    out: Floats,
) -> None:
    """The query heads that share one KV head are rows of the same products."""
    offset, start, end, table = task[0], task[1], task[2], task[3]
    size, group = heads.shape[2], out.shape[1] // cache.shape[3]
    rows = (end - start) * group
    queries = np.empty((rows, size), f32)
    for row in range(rows):
        query = heads[offset + row // group, kv_head * group + row % group]
        for at in range(size):
            queries[row, at] = query[at] * f32(scaling)
    asked = _operand(queries, cache)
    depth = asked.shape[1]
    numbers, block_size = size // depth, cache.shape[4] // depth  # in an element, and in a block

    first, last = max(0, start + 1 - window) // block_size, (end - 1) // block_size
    origin = first * block_size  # the position of the first score
    length = -(-(end - origin) // PADDING) * PADDING
    scores = np.empty((rows, length + WIDTH + WIDTH // 2), f32)
    sums = np.empty((rows, size + WIDTH), f32)
    totals = np.empty(rows, f32)

    keys, values = pointer(cache[0, layer, 0, kv_head]), pointer(cache[0, layer, 1, kv_head])
    own = blocks[table + first : table + last + 1]
    apart = cache.strides[0] // cache.itemsize
    for index in range(len(own)):
        at = index * block_size
        following = advance(values, own[0] * apart)
        if index + 1 < len(own):
            following = advance(keys, own[index + 1] * apart)
        multiply(
            (pointer(asked), depth),
            (advance(keys, own[index] * apart), block_size),
            (advance(pointer(scores), at), scores.shape[1]),
            (rows, depth, min(block_size, end - origin - at)),
            np.bool_(False),
            following,
        )

    for row in range(rows):
        seen = start + row // group + 1 - origin
        totals[row] = _exponentials(scores[row, :length], max(0, seen - window), seen)

    shares = _operand(scores, cache)
    for index in range(len(own)):
        at = index * block_size
        tokens = min(block_size, end - origin - at)  # the rest of a block is stale
        multiply(
            (advance(pointer(shares), at // numbers), shares.shape[1]),
            (advance(values, own[index] * apart), size),
            (pointer(sums), sums.shape[1]),
            (rows, -(-tokens // numbers), size),
            index > 0,
            advance(values, own[min(index + 1, len(own) - 1)] * apart),
        )

    for row in range(rows):
        result = out[offset + row // group, kv_head * group + row % group]
        share = f32(1) / totals[row]
        for at in range(size):
            result[at] = sums[row, at] * share


def _operand(x: Floats, cache: NDArray[Any]) -> NDArray[Any]:
    """`x` in the form that multiplies what the cache holds. Only kernels can call it."""
    raise NotImplementedError


@overload(_operand)  # type: ignore[untyped-decorator]
def _choose_operand(x: Any, cache: Any) -> Any:
    def rounded(x: Any, cache: Any) -> Any:
        return round_to_pairs(x)

    def unchanged(x: Any, cache: Any) -> Any:
        return x

    return rounded if cache.dtype == types.uint32 else unchanged


@helper
def _exponentials(scores: Floats, start: int, end: int) -> Any:
    """Softmax of `scores[start:end]`, with zeros around it. Returns the sum to divide by."""
    for at in range(start):
        scores[at] = -np.inf
    for at in range(end, len(scores)):
        scores[at] = -np.inf
    # Floats with their lower bits flipped if negative sort as integers, whose maximum vectorises.
    top = np.int32(-(1 << 31))
    for at in range(len(scores)):
        top = max(top, _flipped(f32(scores[at]).view(np.int32)))
    highest = np.int32(_flipped(top)).view(f32)
    total = f32(0)
    for at in range(len(scores)):
        scores[at] = exp_of_negative(scores[at] - highest)
        total += scores[at]
    return total


@helper
def _flipped(bits: Any) -> Any:
    return np.int32(bits ^ (bits >> 31) & 0x7FFFFFFF)
