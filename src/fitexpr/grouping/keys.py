"""Dictionary-encoded key columns: an integer code for each row, and the distinct labels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from fitexpr.grouping.sorting import invert_permutation
from fitexpr.runtime.aliases import AnyIntArray, BoolArray, CodeArray, IntArray, OutCodeArray
from fitexpr.runtime.jit import jit_kernel
from fitexpr.runtime.threads import LARGE_BLOCK_ROWS, map_blocks_in_threads


class Labels(Protocol):
    """A key's distinct values: a polars Series, a pandas Index, a numpy array or a list."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __getitem__(self, indices: Any, /) -> Any: ...


@dataclass(frozen=True)
class Key:
    """A dictionary-encoded column, whose row `i` has the label `labels[codes[i] - code_offset]`.

    In a result, the label index -1 marks a row to which the key does not apply, such as a total.

    Attributes:
        name: The column's name.
        labels: The distinct values. Some may be unused.
        codes: The code of each row. It is often the backend's buffer, so never modify it.
        code_offset: The code of the first label.
        missing_index: The index of the missing label, if there is one. That label sorts last.
        label_ranks: Each label's index in sorted order, or None if `labels` is sorted.
        is_range_estimated: Whether some codes may be out of range. Only `group_by_keys` accepts
            such a key.
    """

    name: Hashable
    labels: Labels
    codes: AnyIntArray
    code_offset: int = 0
    missing_index: int | None = None
    label_ranks: IntArray | None = None
    is_range_estimated: bool = False

    @property
    def label_count(self) -> int:
        """The number of labels."""
        return len(self.labels)

    def get_label_indices(self, rows: AnyIntArray | slice = slice(None)) -> IntArray:
        """Return the index into `labels` of each of `rows`."""
        codes = self.codes[rows].astype(np.int64, copy=False)
        return codes - self.code_offset if self.code_offset else codes

    def get_label(self, row: int) -> Any:
        """Return the label of `row`."""
        return self.labels[int(self.codes[row]) - self.code_offset]

    def get_missing_mask(self) -> BoolArray:
        """Flag the rows whose label is missing, NaN, or a struct with such a field."""
        if self.missing_index is None:
            return np.zeros(len(self.codes), np.bool_)
        missing_mask: BoolArray = self.get_label_indices() == self.missing_index
        return missing_mask

    def with_nan_as_missing(self) -> Key:
        """Return this key with NaN merged into the missing label, if the two are distinct."""
        return self

    def with_label_indices(self, label_indices: AnyIntArray) -> Key:
        """Return a key with the same labels and a row for each of `label_indices`."""
        return type(self)(
            self.name, self.labels, label_indices, 0, self.missing_index, self.label_ranks
        )

    def take(self, rows: AnyIntArray) -> Key:
        """Return the key of `rows`."""
        return self.with_label_indices(self.get_label_indices(rows))

    def argsort_labels(self) -> IntArray:
        """Return the indices that sort `labels`."""
        if self.label_ranks is None:
            return np.arange(self.label_count, dtype=np.int64)
        return invert_permutation(self.label_ranks)

    def sort_labels(self) -> Key:
        """Return an equal key whose `labels` are sorted. The label index -1 is preserved."""
        if self.label_ranks is None:
            return self
        missing_index = None if self.missing_index is None else self.label_count - 1
        codes = np.append(self.label_ranks, -1)[self.get_label_indices()]
        return type(self)(self.name, self.labels[self.argsort_labels()], codes, 0, missing_index)

    def drop_unused_labels(self) -> Self:
        """Return an equal key without the labels that no row has. The index -1 is preserved."""
        label_indices = self.get_label_indices()
        is_used = np.zeros(self.label_count + 1, np.bool_)  # The last entry absorbs the index -1.
        is_used[label_indices] = True
        used_indices = np.flatnonzero(is_used[:-1])
        if len(used_indices) == self.label_count:
            return self
        codes = np.append(is_used[:-1].cumsum() - 1, -1)[label_indices]
        missing_index = next(map(int, np.flatnonzero(used_indices == self.missing_index)), None)
        label_ranks = self.label_ranks
        if label_ranks is not None:
            label_ranks = invert_permutation(label_ranks[used_indices].argsort())
        # polars would scan signed indices for negative values.
        labels = self.labels[used_indices.astype(np.uint32)]
        return type(self)(self.name, labels, codes, 0, missing_index, label_ranks)

    def replace_negative_with_missing_label(
        self, append_missing_label: Callable[[Any], Labels]
    ) -> Self:
        """Return a key that has the missing label wherever this one has the label index -1.

        `append_missing_label(labels)` is called if there is no missing label yet.
        """
        labels = self.labels
        missing_index = self.missing_index
        label_ranks = self.label_ranks
        if missing_index is None:
            labels = append_missing_label(labels)
            missing_index = self.label_count
            if label_ranks is not None:
                label_ranks = np.append(label_ranks, missing_index)
        label_indices = self.get_label_indices()
        codes = np.where(label_indices < 0, missing_index, label_indices)
        return type(self)(self.name, labels, codes, 0, missing_index, label_ranks)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the used labels, since a Categorical's others may come from any frame."""
        return vars(self.drop_unused_labels())


class InternalKey(Key):
    """A key whose labels fitexpr generates, such as model or term names. They keep their order."""

    labels: Sequence[Hashable]

    def drop_unused_labels(self) -> Self:
        return self


def remap_codes(codes: CodeArray, new_codes: CodeArray) -> None:
    """Replace `codes` in place by `new_codes[codes]`. The code -1 selects the last entry."""
    map_blocks_in_threads(
        lambda start, stop: _remap_block(codes[start:stop], new_codes), len(codes), LARGE_BLOCK_ROWS
    )


@jit_kernel
def _remap_block(codes: OutCodeArray, new_codes: CodeArray) -> None:
    for i in range(len(codes)):
        codes[i] = new_codes[codes[i]]
