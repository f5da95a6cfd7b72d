"""What happens to each token between two matrix products, in one pass apiece."""

from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from engines.torch.cpu.kernels.compiling import helper, kernel
from engines.torch.cpu.kernels.products import Floats
from engines.torch.cpu.kernels.vectors import narrow, pointer

f32 = np.float32


@helper
def exp_of_negative(x: Any) -> Any:
    """e ** x for x <= 0, to float32's precision, in a form that compiles to vector code."""
    twos = np.floor(x * f32(1.442695041) + f32(0.5))
    rest = x - twos * f32(0.6931471806)
    series = f32(1 / 720) + rest * f32(1 / 5040)
    for factorial in (120, 24, 6, 2, 1, 1):
        series = f32(1 / factorial) + rest * series
    power = np.int32(np.int32(twos * f32(1 << 23)) + (127 << 23)).view(f32)
    return f32(0) if x < f32(-60) else series * power  # smaller ones would slow later products


@kernel()
def normalise(x: Floats, weights: Floats, epsilon: float, out: Floats) -> None:
    """RMS norm of the leading `len(weights)` equal parts of each row. `out` may be `x`."""
    parts, size = weights.shape
    for row in range(len(x)):
        for part in range(parts):
            own = x[row, part * size : (part + 1) * size]
            result = out[row, part * size : (part + 1) * size]
            squares = f32(0)
            for at in range(size):
                squares += own[at] * own[at]
            scale = f32(1 / np.sqrt(squares / size + epsilon))
            for at in range(size):
                result[at] = own[at] * scale * weights[part, at]


@kernel(parallel=True)
def silu_gate(both: Floats, out: Floats) -> None:
    """silu(first half of each row) * second half"""
    for row in prange(len(out)):
        _silu_gate(both[row], out[row])


@helper
def _silu_gate(both: Floats, out: Floats) -> None:
    up = both[len(out) :]
    for at in range(len(out)):
        gate = both[at]
        small = exp_of_negative(-abs(gate))
        out[at] = gate * up[at] * (small if gate < 0 else f32(1)) / (f32(1) + small)


@kernel()
def round_to_pairs(x: Floats) -> NDArray[Any]:
    """Rounds each row to bfloat16, with every two neighbours in one word."""
    flat, out = x.ravel(), np.empty(x.size, np.uint16)
    for at in range(len(out)):
        out[at] = narrow(flat[at], pointer(out))
    return out.view(np.uint32).reshape(len(x), x.shape[1] // 2)


@kernel()
def rotate_and_store(
    heads: Floats,
    cos: Floats,
    sin: Floats,
    slots: NDArray[np.int64],
    cache: NDArray[Any],
    layer: int,
    in_pairs: bool,
) -> None:
    """Applies RoPE in place to queries and keys, and writes keys and values to the cache.

    `heads` is [tokens, queries then keys then values, head_size], with each sequence in order.
    """
    tokens, count, size = heads.shape
    kv_heads, block_size, half = cache.shape[3], cache.shape[4] // size, size // 2
    for token in range(tokens):
        for head in range(count - kv_heads):
            low, high = heads[token, head, :half], heads[token, head, half:]
            for at in range(half):
                first, second = low[at], high[at]
                low[at] = first * cos[token, at] - second * sin[token, at]
                high[at] = second * cos[token, at] + first * sin[token, at]
        block, place = divmod(slots[token], block_size)
        for head in range(kv_heads):
            key = heads[token, count - 2 * kv_heads + head]
            value = heads[token, count - kv_heads + head]
            keys, values = cache[block, layer, 0, head], cache[block, layer, 1, head]
            if in_pairs:
                _store_in_pairs(key, value, keys, values, place)
                continue
            for at in range(size):
                keys[at * block_size + place] = narrow(key[at], pointer(keys))
            for at in range(size):
                values[place * size + at] = narrow(value[at], pointer(values))


@helper
def _store_in_pairs(
    key: Floats, value: Floats, keys: NDArray[Any], values: NDArray[Any], place: int
) -> None:
    """A key's neighbouring elements make a pair, and so do two neighbouring tokens' values."""
    size, block_size, odd = len(key), len(keys) // len(key), place & 1
    for at in range(size):
        keys[(at & ~1) * block_size + 2 * place + (at & 1)] = narrow(key[at], pointer(keys))
    pairs = values[(place - odd) * size :]
    for at in range(size):
        own = narrow(value[at], pointer(pairs))
        pairs[2 * at] = pairs[2 * at] if odd else own
        pairs[2 * at + 1] = own if odd else 0  # what was there may not be finite
