"""Graph algorithms on the levels of absorbed factors, where each row links its levels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fitexpr.runtime.aliases import (
    BoolArray,
    CodeArray,
    IntArray,
    OutBoolArray,
    OutCodeArray,
    OutIntArray,
)
from fitexpr.runtime.jit import jit_inline, jit_kernel


def find_component_root_by_level(
    first_levels: CodeArray, second_levels: CodeArray, level_count: int
) -> CodeArray:
    """Return the lowest level in the component of each of `level_count` levels.

    Row `i` links `first_levels[i]` and `second_levels[i]`.
    """
    parents = np.arange(level_count, dtype=np.int32)
    _union_linked_levels(parents, first_levels, second_levels)
    return parents


@jit_kernel
def _union_linked_levels(
    parents: OutCodeArray, first_levels: CodeArray, second_levels: CodeArray
) -> None:
    """Run union-find on the rows' links, and leave each level's root in `parents`."""
    for row in range(len(first_levels)):
        if parents[first_levels[row]] != parents[second_levels[row]]:
            first_root = _find_root(parents, first_levels[row])
            second_root = _find_root(parents, second_levels[row])
            parents[max(first_root, second_root)] = min(first_root, second_root)
    # No parent is above its child, so one ascending pass compresses every path.
    for level in range(len(parents)):
        parents[level] = parents[parents[level]]


@jit_inline
def _find_root(parents: OutCodeArray, level: int) -> int:
    """Return the root of `level`, and halve the path to it."""
    while parents[level] != level:
        parents[level] = parents[parents[level]]
        level = parents[level]
    return level


def find_singleton_rows(row_levels: Sequence[CodeArray], level_row_counts: IntArray) -> BoolArray:
    """Return which rows are alone in a level, after other such rows are removed repeatedly.

    The effects fit these rows exactly. `row_levels` has each row's level for each factor.
    """
    is_singleton = np.zeros(len(row_levels[0]), np.bool_)
    if np.any(level_row_counts == 1):
        row_index_sums = np.zeros(len(level_row_counts), np.int64)
        stack = np.empty(len(level_row_counts), np.int64)
        remaining_counts = level_row_counts.copy()
        _prune_singletons(is_singleton, remaining_counts, row_index_sums, stack, tuple(row_levels))
    return is_singleton


@jit_kernel
def _prune_singletons(
    is_singleton: OutBoolArray,
    remaining_counts: OutIntArray,
    row_index_sums: OutIntArray,
    stack: OutIntArray,
    row_levels: tuple[CodeArray, ...],
) -> None:
    """Remove the row of each level that has one left, and mark that row in `is_singleton`.

    `stack` holds the pending levels. No adjacency list is needed: once a level has one row, the sum
    of its row indices is the index of that row.
    """
    for levels in row_levels:
        for row in range(len(levels)):
            row_index_sums[levels[row]] += row
    stack_size = 0
    for level in range(len(remaining_counts)):
        if remaining_counts[level] == 1:
            stack[stack_size] = level
            stack_size += 1
    while stack_size:
        stack_size -= 1
        if remaining_counts[stack[stack_size]] != 1:
            continue
        row = row_index_sums[stack[stack_size]]
        is_singleton[row] = True
        for levels in row_levels:
            remaining_counts[levels[row]] -= 1
            row_index_sums[levels[row]] -= row
            if remaining_counts[levels[row]] == 1:
                stack[stack_size] = levels[row]
                stack_size += 1
