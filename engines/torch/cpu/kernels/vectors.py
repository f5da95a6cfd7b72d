"""Gives kernels what Numba lacks: vectors, pointers, prefetching and 16-bit floats.

A vector is `WIDTH` float32 numbers, which LLVM maps onto the registers of any processor.
NumPy has no bfloat16 and Numba no float16, so arrays of uint16 and int16 stand for them.
A uint32 is a pair of bfloat16s, which AVX-512 BF16 multiplies by another in one instruction.
"""

# Numba has no annotations.
# mypy: allow-untyped-decorators, allow-subclassing-any

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray

_TARGET = config.CPU_FEATURES  # of another processor, if Numba is told to compile for one
FEATURES = (get_host_cpu_features() if _TARGET is None else _TARGET).split(",")
WIDTH = 32 if "+avx512f" in FEATURES else 16
MULTIPLIES_PAIRS = "+avx512bf16" in FEATURES

_STAND_INS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_I16, _I32, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
_FLOATS, _WORDS = ir.VectorType(_FLOAT, WIDTH), ir.VectorType(_I32, WIDTH)
_HALF = ir.VectorType(_I32, WIDTH // 2)


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    return tensor.view(_STAND_INS.get(tensor.dtype, tensor.dtype)).numpy()


class _Vector(types.Type):
    pass


_VECTOR = _Vector("vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


@intrinsic
def pointer(typing: Any, array: Any) -> Any:
    """The address of an array's first element."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def advance(typing: Any, address: Any, elements: Any) -> Any:
    return address(address, types.intp), lambda _, builder, __, values: builder.gep(
        values[0], values[1:]
    )


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Starts bringing an address into the cache. It may be invalid."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, second_level, data = _I32(0), _I32(2), _I32(1)
        builder.call(function, [builder.bitcast(values[0], kind.args[0]), read, second_level, data])

    return types.void(address), emit


@intrinsic
def zeros(typing: Any) -> Any:
    return _VECTOR(), lambda *_: _FLOATS(None)


@intrinsic
def load(typing: Any, address: Any) -> Any:
    """The vector at an address. 16-bit floats are widened exactly, and pairs keep their bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = {types.int16: ir.HalfType(), types.uint16: _I16}.get(address.dtype, _FLOAT)
        kind = ir.VectorType(element, WIDTH)
        stored = builder.load(builder.bitcast(values[0], kind.as_pointer()), align=2)
        if address.dtype == types.uint16:
            bits = builder.shl(builder.zext(stored, _WORDS), _WORDS([16] * WIDTH))
            return builder.bitcast(bits, _FLOATS)
        return builder.fpext(stored, _FLOATS)

    return _VECTOR(address), emit


@intrinsic
def store(typing: Any, address: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[1], builder.bitcast(values[0], _FLOATS.as_pointer()), align=4)

    return types.void(types.CPointer(types.float32), vector), emit


@intrinsic
def add_product(typing: Any, total: Any, number: Any, vector: Any) -> Any:
    """total + number * vector. A pair multiplies a vector of pairs, and adds both products."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), builder.bitcast(values[1], _FLOAT), _I32(0))
        repeated = builder.shuffle_vector(first, first, _WORDS(None))
        pairs = _add_pairs_at_once if MULTIPLIES_PAIRS else _add_pairs_in_turn
        return (pairs if number == types.uint32 else _add)(builder, values[0], repeated, values[2])

    return _VECTOR(total, number, vector), emit


def _add(builder: Any, total: Any, *factors: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{WIDTH}f32", *factors, total)


def _add_pairs_in_turn(builder: Any, total: Any, *factors: Any) -> Any:
    for widen, bits in ((builder.shl, 16), (builder.and_, -1 << 16)):
        words = (widen(builder.bitcast(each, _WORDS), _WORDS([bits] * WIDTH)) for each in factors)
        total = _add(builder, total, *(builder.bitcast(each, _FLOATS) for each in words))
    return total


def _add_pairs_at_once(builder: Any, *vectors: Any) -> Any:
    """LLVM does not split this instruction over a vector's two registers."""
    halves = []
    for start in (0, _HALF.count):
        lanes = _HALF(list(range(start, start + _HALF.count)))
        total, *factors = (builder.shuffle_vector(each, each, lanes) for each in vectors)
        pairs = (builder.bitcast(each, _HALF) for each in factors)
        halves.append(_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total, *pairs))
    return builder.shuffle_vector(*halves, _WORDS(list(range(WIDTH))))


def _call(builder: Any, name: str, *arguments: Any) -> Any:
    """An LLVM intrinsic whose result is like its first argument."""
    kind = ir.FunctionType(arguments[0].type, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def narrow(typing: Any, number: Any, address: Any) -> Any:
    """A float32 rounded to the nearest number of the kind that an address holds."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if address.dtype == types.float32:
            return values[0]
        if address.dtype == types.int16:
            return builder.bitcast(builder.fptrunc(values[0], ir.HalfType()), _I16)
        bits = builder.bitcast(values[0], _I32)
        odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        rounded = builder.add(bits, builder.add(odd, _I32(0x7FFF)))
        return builder.trunc(builder.lshr(rounded, _I32(16)), _I16)

    return address.dtype(types.float32, address), emit
