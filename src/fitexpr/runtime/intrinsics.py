"""LLVM intrinsics that numba does not expose.

Each consists of an `_emit_*` function, which generates the LLVM IR, and a Python function, which
gives it a name and runs under `NUMBA_DISABLE_JIT=1`.
"""

from __future__ import annotations

import ctypes
from fractions import Fraction
from typing import Any

import numpy as np

from fitexpr.runtime.aliases import FloatArray, FloatMatrix
from fitexpr.runtime.jit import define_intrinsic


def _emit_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    from llvmlite import ir

    pointer_type = ir.IntType(8).as_pointer()
    int32 = ir.IntType(32)
    function_type = ir.FunctionType(ir.VoidType(), [pointer_type, int32, int32, int32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer_type], function_type)
    write_access, max_locality, data_cache = int32(1), int32(3), int32(1)
    pointer = builder.inttoptr(arguments[0], pointer_type)
    builder.call(function, [pointer, write_access, max_locality, data_cache])
    return context.get_dummy_value()


@define_intrinsic("none", _emit_prefetch)
def prefetch(address: Any) -> None:
    """Start loading the cache line at `address`, which need not be valid."""


def _emit_unlikely(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    from llvmlite import ir

    boolean = ir.IntType(1)
    function_type = ir.FunctionType(boolean, [boolean, boolean])
    function = builder.module.declare_intrinsic("llvm.expect", [boolean], function_type)
    return builder.call(function, [arguments[0], boolean(0)])


@define_intrinsic("boolean", _emit_unlikely)
def unlikely(condition: Any) -> Any:
    """Return `condition`, with a hint to the compiler that it is usually false."""
    return condition


def _emit_disable_vectorization(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    from llvmlite import ir

    # LLVM does not vectorize a loop that contains inline assembly, even an empty block.
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
    return context.get_dummy_value()


@define_intrinsic("none", _emit_disable_vectorization)
def disable_vectorization() -> None:
    """Keep the enclosing loop scalar. Vectorizing a short loop slows both it and the compiler."""


def _emit_fused_multiply_add(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.fma(*arguments)


@define_intrinsic("float64", _emit_fused_multiply_add)
def fused_multiply_add(a: float, b: float, c: float) -> float:
    """Return `a * b + c` with a single rounding."""
    try:
        return float(Fraction(a) * Fraction(b) + Fraction(c))
    except (OverflowError, ValueError):  # An operand or the result is infinite or NaN.
        return a * b + c


def _emit_load_integer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    from llvmlite import ir

    address, prototype = arguments
    value = builder.load(builder.inttoptr(address, prototype.type.as_pointer()), align=1)
    return value if value.type.width == 64 else builder.zext(value, ir.IntType(64))


@define_intrinsic("int64", _emit_load_integer)
def load_integer(address: int, prototype: np.integer[Any]) -> int:
    """Return the integer of `prototype`'s width at `address`, which must be valid."""
    content = ctypes.string_at(int(address), prototype.itemsize)
    return int(np.frombuffer(content, prototype.dtype)[0])


def _emit_load_float(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    from llvmlite import ir

    address, index = arguments
    pointer = builder.inttoptr(address, ir.DoubleType().as_pointer())
    return builder.load(builder.gep(pointer, [index]))


@define_intrinsic("float64", _emit_load_float)
def load_float(address: int, index: Any) -> float:
    """Return element `index` of the Float64 array at `address`, which must be valid."""
    return ctypes.c_double.from_address(int(address) + 8 * int(index)).value


def _emit_load_row(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    columns, row = arguments
    values = []
    for j, array_type in enumerate(signature.args[0]):
        column = context.make_array(array_type)(context, builder, builder.extract_value(columns, j))
        values.append(builder.load(builder.gep(column.data, [row])))
    return context.make_tuple(builder, signature.return_type, values)


@define_intrinsic(
    lambda types, columns, row: types.UniTuple(types.float64, len(columns)), _emit_load_row
)
def load_row(columns: tuple[FloatArray, ...], row: Any) -> tuple[float, ...]:
    """Return the value of each of `columns` at `row`. numba cannot build a tuple in a loop."""
    return tuple(column[row] for column in columns)


def _emit_select_items(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    values, indices = arguments
    value_count, index_count = map(len, signature.args)
    items = []
    for k in range(index_count):
        index = builder.extract_value(indices, k)
        item = builder.extract_value(values, 0)
        for j in range(1, value_count):
            is_selected = builder.icmp_signed("==", index, index.type(j))
            item = builder.select(is_selected, builder.extract_value(values, j), item)
        items.append(item)
    return context.make_tuple(builder, signature.return_type, items)


@define_intrinsic(
    lambda types, values, indices: types.Tuple([types.float64] * len(indices)), _emit_select_items
)
def select_items(values: tuple[float, ...], indices: tuple[int, ...]) -> tuple[float, ...]:
    """Return the `values` at `indices`. Constant indices are resolved at compile time."""
    return tuple(values[index] for index in indices)


def _emit_add_products(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    from llvmlite import ir

    sums, row, first_column, left, right = arguments
    vector_type = ir.VectorType(ir.DoubleType(), len(signature.args[3]))

    def to_vector(values: Any) -> Any:
        vector = ir.Constant(vector_type, ir.Undefined)
        for k in range(vector_type.count):
            value = builder.extract_value(values, k)
            vector = builder.insert_element(vector, value, ir.IntType(32)(k))
        return vector

    products = builder.fmul(to_vector(left), to_vector(right))
    matrix = context.make_array(signature.args[0])(context, builder, sums)
    offset = builder.add(builder.mul(row, builder.extract_value(matrix.shape, 1)), first_column)
    pointer = builder.bitcast(builder.gep(matrix.data, [offset]), vector_type.as_pointer())
    builder.store(builder.fadd(builder.load(pointer, align=8), products), pointer, align=8)
    return context.get_dummy_value()


@define_intrinsic("none", _emit_add_products)
def add_products(
    sums: FloatMatrix,
    row: Any,
    first_column: int,
    left: tuple[float, ...],
    right: tuple[float, ...],
) -> None:
    """Add the elementwise product of `left` and `right` to `sums[row, first_column:]` with SIMD."""
    sums[row, first_column : first_column + len(left)] += np.multiply(left, right)
