"""Matrix products that fetch the next weights while they compute with these.

A BLAS library first copies the weights into its own order, then computes. For the few rows of
a decode step, those two take about as long as each other, and here only the longer one counts.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from engines.torch.cpu.kernels.compiling import helper, kernel
from engines.torch.cpu.kernels.vectors import (
    WIDTH,
    add_product,
    advance,
    load,
    pointer,
    prefetch,
    store,
    zeros,
)

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Matrix = tuple[Any, Any]  # the address of its first element, and the elements from row to row

TILE_ROWS = 6  # as many vectors of sums as stay in registers
# So much of the input stays in the second-level cache while the weights stream past it.
BAND_ROWS = 96
BAND_DEPTH = 768
SHORT_DEPTH = 256  # a matrix with no more rows is best fetched in order
LINE = 16  # the fewest elements in a cache line


def _tile(rows: int) -> Callable[..., None]:
    @helper
    def tile(x: Matrix, w: Matrix, out: Matrix, depth: int, add: bool, ahead: Any) -> None:
        """out (+)= x @ w, for `rows` rows and one vector of columns."""
        (inputs, apart), (sums, stride), (following, pace, jump, wide) = x, out, ahead
        a = b = c = d = e = f = zeros()
        if add:
            a = load(sums)
            b = load(advance(sums, stride)) if rows > 1 else b
            c = load(advance(sums, 2 * stride)) if rows > 2 else c
            d = load(advance(sums, 3 * stride)) if rows > 3 else d
            e = load(advance(sums, 4 * stride)) if rows > 4 else e
            f = load(advance(sums, 5 * stride)) if rows > 5 else f
        for k in range(depth):
            coming = advance(following, (k >> 1) * pace + (k & 1) * jump)
            prefetch(coming)
            if wide:
                prefetch(advance(coming, LINE))
            weights = load(advance(w[0], k * w[1]))
            a = add_product(a, inputs[k], weights)
            b = add_product(b, inputs[k + apart], weights) if rows > 1 else b
            c = add_product(c, inputs[k + 2 * apart], weights) if rows > 2 else c
            d = add_product(d, inputs[k + 3 * apart], weights) if rows > 3 else d
            e = add_product(e, inputs[k + 4 * apart], weights) if rows > 4 else e
            f = add_product(f, inputs[k + 5 * apart], weights) if rows > 5 else f
        totals = (a, b, c, d, e, f)
        for row in range(rows):
            store(advance(sums, row * stride), totals[row])

    return tile


_tile1, _tile2, _tile3, _tile4, _tile5, _tile6 = map(_tile, range(1, TILE_ROWS + 1))


@helper
def multiply(
    x: Matrix, w: Matrix, out: Matrix, shape: tuple[Any, ...], add: Any, following: Any
) -> None:
    """out (+)= x @ w, while it prefetches a matrix like `w` from the address `following`.

    `shape` is rows, depth and columns. Columns are read and written in whole vectors.
    """
    rows, depth, columns = shape
    tiles = -(-rows // TILE_ROWS)
    fewest, larger = divmod(rows, tiles)  # even tiles keep the arithmetic units busier
    pace = -(-w[1] // (tiles * -(-columns // WIDTH)))
    for column in range(0, columns, WIDTH):
        row = 0
        for index in range(tiles):
            count = fewest + (index < larger)
            own_x = advance(x[0], row * x[1]), x[1]
            own_w = advance(w[0], column), w[1]
            own_out = advance(out[0], row * out[1] + column), out[1]
            # Memory delivers more from two distant places at once than from one.
            far = depth * pace // 2
            order = (pace, far) if depth > SHORT_DEPTH else (2 * pace, pace)
            ahead = (following, *order, pace > LINE)
            if count == 6:
                _tile6(own_x, own_w, own_out, depth, add, ahead)
            elif count == 5:
                _tile5(own_x, own_w, own_out, depth, add, ahead)
            elif count == 4:
                _tile4(own_x, own_w, own_out, depth, add, ahead)
            elif count == 3:
                _tile3(own_x, own_w, own_out, depth, add, ahead)
            elif count == 2:
                _tile2(own_x, own_w, own_out, depth, add, ahead)
            else:
                _tile1(own_x, own_w, own_out, depth, add, ahead)
            following = advance(following, depth * pace)
            row += count


@kernel(parallel=True)
def grouped_product(
    x: NDArray[Any], counts: Ints, weights: NDArray[Any], out: Floats, threads: int
) -> None:
    """Multiplies the first `counts[0]` rows of `x` by `weights[0]`, the next by `weights[1]`, ...

    `weights` is [groups, panels, depth, WIDTH]: each panel is `WIDTH` columns of the result.
    `x` holds pairs if `weights` does, and otherwise float32s.
    """
    for thread in prange(threads):
        _share_of_product(x, counts, weights, out, np.int64(thread), threads)


@helper
def _share_of_product(
    x: NDArray[Any],
    counts: Ints,
    weights: NDArray[Any],
    out: Floats,
    thread: Any,
    threads: int,
) -> None:
    # np.int64 spares Numba from compiling `multiply` again for each constant that it is given.
    groups, panels, depth, _ = weights.shape
    columns = panels * WIDTH
    end = 0
    for group in range(groups):
        start, end = end, end + counts[group]
        for row in range(start, end, BAND_ROWS):
            for k in range(0, depth, BAND_DEPTH):
                shape = min(BAND_ROWS, end - row), min(BAND_DEPTH, depth - k), np.int64(WIDTH)
                for panel in range(thread * panels // threads, (thread + 1) * panels // threads):
                    own = advance(pointer(weights), ((group * panels + panel) * depth + k) * WIDTH)
                    multiply(
                        (advance(pointer(x), row * depth + k), depth),
                        (own, np.int64(WIDTH)),
                        (advance(pointer(out), row * columns + panel * WIDTH), columns),
                        shape,
                        k > 0,
                        advance(own, depth * WIDTH),
                    )
