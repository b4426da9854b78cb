"""The mergeable state of one group's least-squares fit: a centered Gram matrix.

A state is a square matrix of double-double cells over the columns (1, predictors..., truth), in
row-major order, followed by the three `TOTAL_SLOTS`:

    weight               mean 1         mean 2         ...
    noise, typical 1     product 1, 1   product 1, 2   ...
    noise, typical 2     product 2, 1   product 2, 2   ...

The products are weighted sums about the means. A cell of the first column holds two plain floats,
that column's noise and typical squares (see `precision.py`). Stored models use this layout.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fitexpr.regression.double_double import (
    ZERO,
    add,
    add_scaled_cells,
    divide,
    load_cell,
    multiply,
    store_cell,
    subtract,
)
from fitexpr.regression.precision import merge_typical_squares
from fitexpr.runtime.aliases import FloatArray, FloatMatrix, IntArray, OutFloatArray, OutFloatMatrix
from fitexpr.runtime.intrinsics import disable_vectorization
from fitexpr.runtime.jit import jit_helper, jit_kernel
from fitexpr.runtime.limits import get_memory_limit_bytes

# The number of used rows, the number of missing rows, and the sum of the weights' logarithms.
COUNT, MISSING, LOG_WEIGHTS = TOTAL_SLOTS = (-3, -2, -1)

RUN_LENGTH = 1024
"""The number of rows whose products are summed in Float64 before they merge into a state."""

MAX_UNCHECKED_SLOTS = 1 << 24
"""Smaller allocations skip the query of the memory limit."""


def get_state_width(dimension: int) -> int:
    """Return the number of slots in a state whose Gram matrix has `dimension` columns."""
    return 2 * dimension * dimension + len(TOTAL_SLOTS)


def get_cell_slot(row: Any, column: Any, dimension: int) -> Any:
    """Return the slot of the high part of a cell. `row` and `column` may be index arrays."""
    return 2 * (row * dimension + column)


def get_typical_square_slots(dimension: int) -> IntArray:
    """Return the slots of the typical squares of the predictors and the truth."""
    slots: IntArray = get_cell_slot(np.arange(1, dimension), 0, dimension) + 1
    return slots


def check_memory(slot_count: int, group_count: int, predictor_count: int) -> None:
    """Raise MemoryError if `slot_count` floats exceed the memory limit of this process."""
    if slot_count <= MAX_UNCHECKED_SLOTS:
        return
    required_bytes, usable_bytes = 8 * slot_count, get_memory_limit_bytes()
    if required_bytes > usable_bytes:
        raise MemoryError(
            f"{group_count:,} groups with {predictor_count} predictors need "
            f"{required_bytes / 1e9:.1f} GB, and this process may use {usable_bytes / 1e9:.1f} GB: "
            "fit fewer groups at a time or, in `rolling_ols`, use a shorter `window`"
        )


@jit_helper
def center_products(sums: OutFloatArray, origins: FloatArray, dimension: int) -> None:
    """Convert `sums`, in place, from an upper triangle of products about `origins` to a state."""
    for i in range(1, dimension):
        mean_offset = divide(load_cell(sums, i), load_cell(sums, 0))
        for j in range(i, dimension):
            correction = multiply(mean_offset, load_cell(sums, j))
            centered = subtract(load_cell(sums, i * dimension + j), correction)
            store_cell(sums, i * dimension + j, centered)
            store_cell(sums, j * dimension + i, centered)
            disable_vectorization()
        store_cell(sums, i, add(mean_offset, (origins[i], 0.0)))
        store_cell(sums, i * dimension, ZERO)


@jit_helper
def merge_state(
    target: OutFloatArray, source: FloatArray, dimension: int, mean_differences: OutFloatArray
) -> None:
    """Merge the state `source` into `target`, by the update of Chan, Golub and LeVeque (1979).

    `mean_differences` is scratch space for `dimension` cells.
    """
    target_weight, source_weight = load_cell(target, 0), load_cell(source, 0)
    if target_weight[0] == 0 or source_weight[0] == 0:
        for slot in range(len(target)):
            target[slot] += source[slot]
            disable_vectorization()
        return
    for slot in TOTAL_SLOTS:
        target[slot] += source[slot]
    merge_typical_squares(target, source, dimension, source[COUNT] / target[COUNT])

    total_weight = add(target_weight, source_weight)
    source_share = divide(source_weight, total_weight)
    store_cell(target, 0, total_weight)
    for j in range(1, dimension):
        difference = subtract(load_cell(source, j), load_cell(target, j))
        store_cell(mean_differences, j, difference)
        store_cell(target, j, add(load_cell(target, j), multiply(source_share, difference)))
        disable_vectorization()
    for i in range(1, dimension):
        noise_slot = 2 * i * dimension
        target[noise_slot] += source[noise_slot]
        scale = multiply(multiply(target_weight, source_share), load_cell(mean_differences, i))
        for j in range(1, dimension):
            cell_index = i * dimension + j
            within = add(load_cell(target, cell_index), load_cell(source, cell_index))
            between = multiply(scale, load_cell(mean_differences, j))
            store_cell(target, cell_index, add(within, between))
            disable_vectorization()


@jit_kernel
def merge_states_into(
    targets: OutFloatMatrix,
    target_indices: IntArray,
    states: FloatMatrix,
    dimension: int,
    scratch: OutFloatArray,
) -> None:
    """Merge each `states[i]` into `targets[target_indices[i]]`."""
    for i in range(len(target_indices)):
        merge_state(targets[target_indices[i]], states[i], dimension, scratch)


@jit_kernel
def fill_linearly_transformed_states(
    transformed_states: OutFloatMatrix,
    states: FloatMatrix,
    transforms: FloatMatrix,
    dimension: int,
    row_products: OutFloatArray,
) -> None:
    """Fill `transformed_states` with the states of linear combinations of the columns.

    In group `g`, new column `j` is the sum over `i` of `transforms[g, j * dimension + i]` times old
    column `i`. Column 0 stays the constant 1. `row_products` is scratch for `dimension` cells.
    """
    for g in range(len(states)):
        state, transformed, transform = states[g], transformed_states[g], transforms[g]
        store_cell(transformed, 0, load_cell(state, 0))
        for slot in TOTAL_SLOTS:
            transformed[slot] = state[slot]
        for j in range(1, dimension):
            mean = transform[j * dimension], 0.0
            noise = 0.0
            for slot in range(2 * dimension):
                row_products[slot] = 0.0
            # First the products of new column j with the old columns, then with the new ones.
            for i in range(1, dimension):
                scale = transform[j * dimension + i]
                if scale != 0:
                    mean = add(mean, multiply((scale, 0.0), load_cell(state, i)))
                    noise += scale * scale * state[2 * i * dimension]
                    add_scaled_cells(
                        row_products, 1, (scale, 0.0), state, i * dimension + 1, dimension - 1
                    )
            store_cell(transformed, j, mean)
            store_cell(transformed, j * dimension, (noise, 0.0))
            for k in range(1, dimension):
                product = ZERO
                for i in range(1, dimension):
                    scale = transform[k * dimension + i]
                    if scale != 0:
                        product = add(product, multiply((scale, 0.0), load_cell(row_products, i)))
                store_cell(transformed, j * dimension + k, product)
