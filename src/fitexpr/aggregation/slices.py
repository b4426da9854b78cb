"""Slices: several independent groupings of the same rows in one result table.

The segment of a slice has three representations:

- In memory, two keys: the slice's name, and a `UnionKey` of the segment.
- In a stored state, the slice's name and one key per column of each slice. Such a key is missing in
  the rows of the other slices.
- In a result table, the text keys `slice` and `segment`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitexpr.aggregation.models import RowSampleGetter
from fitexpr.core.arguments import expand_grouping_sets
from fitexpr.core.columns import get_column_name
from fitexpr.core.inputs import InputRows
from fitexpr.core.tables import GroupedState, ResultTable, format_key_labels
from fitexpr.core.validation import check_distinct
from fitexpr.grouping.groups import GroupingSet, UnionKey, argsort_keys
from fitexpr.grouping.keys import InternalKey, Key
from fitexpr.grouping.sorting import argsort_by_group, invert_permutation
from fitexpr.runtime.aliases import CodeArray, Column, IntArray

OVERALL_SLICE = "overall"
OVERALL_SEGMENT = "all"

PACKED_KEY_COUNT = 2
"""The number of keys that slices add to a grouped state in memory."""


@dataclass(frozen=True)
class Slices:
    """The groupings that `slices=` requests.

    Attributes:
        column_indices: The indices in `columns` of each slice's columns, by slice name. The overall
            slice is first and has none.
        columns: The columns of all slices. It is empty for a stored state.
    """

    column_indices: Mapping[str, Sequence[int]]
    columns: Sequence[Column] = ()

    @classmethod
    def from_argument(
        cls, slices: Any, resolve_keys: Callable[[Any], list[Column]]
    ) -> Slices | None:
        """Parse the `slices` argument: None, keys, or tuples of keys to cross.

        `resolve_keys` expands one item of `slices` to its columns.
        """
        if slices is None:
            return None
        return cls.from_groupings(expand_grouping_sets("slices", slices, resolve_keys))

    @classmethod
    def from_groupings(cls, groupings: Sequence[Sequence[Column]]) -> Slices:
        """Return the overall slice, and one slice for each list of columns in `groupings`."""
        names = [", ".join(map(_require_column_name, grouping)) for grouping in groupings]
        check_distinct(
            [OVERALL_SLICE, *names], "each slice needs a name of its own, so alias its column"
        )
        bounds = pairwise(accumulate(map(len, groupings), initial=0))
        column_indices = {name: range(*pair) for name, pair in zip(names, bounds, strict=True)}
        columns = [column for grouping in groupings for column in grouping]
        return cls({OVERALL_SLICE: [], **column_indices}, columns)

    @property
    def stored_key_count(self) -> int:
        """The number of keys that slices add to a stored state: the name, and one per column."""
        return 1 + sum(map(len, self.column_indices.values()))

    def accumulate_slices(
        self,
        accumulate_slice: Callable[[list[Key]], tuple[GroupedState, RowSampleGetter]],
        encode_key: Callable[[Column], Key],
        name_key: Key,
        unit_key_count: int,
    ) -> tuple[GroupedState, RowSampleGetter]:
        """Return the concatenated states of all slices, and the getter of the rows behind them.

        Args:
            accumulate_slice: Accumulates the rows by one slice's keys. In its result, those keys
                must come directly before the last `unit_key_count` keys.
            encode_key: Encodes one of `columns`.
            name_key: The slice names as a key of the backend, with one row per slice.
            unit_key_count: The number of keys of `across=`.
        """
        keys = self._encode_columns(encode_key)
        results = [
            accumulate_slice([keys[index] for index in indices])
            for indices in self.column_indices.values()
        ]
        slice_states = [slice_state for slice_state, _ in results]

        def get_samples() -> list[tuple[InputRows, CodeArray]]:
            samples, offset = [], 0
            for slice_state, get_slice_samples in results:
                for rows, codes in get_slice_samples():
                    samples.append((rows, np.where(codes < 0, codes, codes + offset)))
                offset += len(slice_state.states)
            return samples

        return self._concatenate_states(slice_states, name_key, unit_key_count), get_samples

    def _encode_columns(self, encode_key: Callable[[Column], Key]) -> list[Key]:
        """Return the key of each of `columns`. A column of several slices is encoded once."""
        # Expressions and arrays are unhashable, so they are compared by identity.
        identities = [column if isinstance(column, str) else id(column) for column in self.columns]
        keys = {
            identity: encode_key(column).with_nan_as_missing()
            for identity, column in dict(zip(identities, self.columns, strict=True)).items()
        }
        return [keys[identity] for identity in identities]

    def _concatenate_states(
        self, slice_states: Sequence[GroupedState], name_key: Key, unit_key_count: int
    ) -> GroupedState:
        """Return `slice_states` as one grouped state with the two in-memory slice keys."""
        overall = slice_states[0]
        by_key_count = len(overall.keys) - unit_key_count
        state_counts = [len(slice_state.states) for slice_state in slice_states]

        def concatenate_shared_key(key_index: int) -> Key:
            indices = [state.all_keys[key_index].get_label_indices() for state in slice_states]
            return overall.all_keys[key_index].with_label_indices(np.concatenate(indices))

        def make_grouping_set(slice_state: GroupedState, indices: Sequence[int]) -> GroupingSet:
            keys = [
                replace(key, name=f"slice {index + 1}: {_require_column_name(self.columns[index])}")
                for index, key in zip(indices, slice_state.keys[by_key_count:], strict=False)
            ]
            return GroupingSet(keys, len(slice_state.states))

        grouping_sets = list(map(make_grouping_set, slice_states, self.column_indices.values()))
        all_keys = [
            *map(concatenate_shared_key, range(by_key_count)),
            name_key.take(np.repeat(np.arange(len(slice_states)), state_counts)),
            UnionKey.concatenate(grouping_sets),
            # The unit and model keys follow each slice's keys, so index them from the end.
            *map(concatenate_shared_key, range(by_key_count - len(overall.all_keys), 0)),
        ]
        states = np.vstack([slice_state.states for slice_state in slice_states])
        non_mergeable_values = {
            name: np.concatenate([state.non_mergeable_values[name] for state in slice_states])
            for name in overall.non_mergeable_values
        }
        return replace(
            overall.with_states(all_keys, states), non_mergeable_values=non_mergeable_values
        )

    def pack_into_union_key(self, keys: Sequence[Key], trailing_key_count: int) -> list[Key]:
        """Return `keys` with a stored state's slice columns replaced by one `UnionKey`.

        `trailing_key_count` keys follow the slice columns. Keys that are already packed are kept.
        """
        stop = len(keys) - trailing_key_count
        if isinstance(keys[stop - 1], UnionKey):
            return list(keys)
        start = stop - self.stored_key_count + 1
        slice_indices = self._get_slice_indices(keys[start - 1]).astype(np.int32)
        order, bounds = argsort_by_group(slice_indices, len(self.column_indices))
        slice_rows = np.split(order, bounds[1:-1])
        grouping_sets = [
            GroupingSet([keys[start + index].take(rows) for index in indices], len(rows))
            for indices, rows in zip(self.column_indices.values(), slice_rows, strict=True)
        ]
        union_key = UnionKey.concatenate(grouping_sets).take(invert_permutation(order))
        return [*keys[:start], union_key, *keys[stop:]]

    def format_keys_as_text(self, table: ResultTable, by_key_count: int) -> ResultTable:
        """Return `table`, sorted, with the text keys `slice` and `segment` as its slice keys.

        The slice keys of `table`, packed or stored, follow its first `by_key_count` keys.
        """
        keys = table.keys
        if not isinstance(keys[by_key_count + 1], UnionKey):
            keys = self.pack_into_union_key(keys, len(keys) - by_key_count - self.stored_key_count)
        by_keys = keys[:by_key_count]
        name_key, union_key, *trailing_keys = keys[by_key_count:]
        assert isinstance(union_key, UnionKey)
        order = argsort_keys([*by_keys, union_key, *trailing_keys])

        slice_indices = self._get_slice_indices(name_key)
        slice_key = InternalKey("slice", list(self.column_indices), slice_indices)
        label_texts = np.concatenate(list(map(_format_segment_labels, union_key.groupings)))
        row_texts = label_texts[union_key.get_label_indices()]
        labels = list(dict.fromkeys([OVERALL_SEGMENT, *row_texts[order]]))
        code_by_text = {text: code for code, text in enumerate(labels)}
        codes = np.array([code_by_text[text] for text in row_texts], np.int64)
        text_keys = [*by_keys, slice_key, InternalKey("segment", labels, codes), *trailing_keys]
        return ResultTable(text_keys, table.columns).take(order)

    def _get_slice_indices(self, name_key: Key) -> IntArray:
        """Return the index in `column_indices` of each row's slice name."""
        index_by_name = {name: index for index, name in enumerate(self.column_indices)}
        indices = np.array([index_by_name[name] for name in name_key.labels], np.int64)
        return indices[name_key.get_label_indices()]


def _format_segment_labels(grouping_set: GroupingSet) -> NDArray[np.object_]:
    """Return the comma-separated key labels of each row of `grouping_set`."""
    key_texts = [format_key_labels(key)[key.get_label_indices()] for key in grouping_set.keys]
    if not key_texts:
        return np.full(grouping_set.row_count, OVERALL_SEGMENT, object)
    return reduce(lambda left, right: left + ", " + right, key_texts)


def _require_column_name(column: Column) -> str:
    """Return the name of a slice's `column`, or raise if it has none."""
    name = get_column_name(column)
    if name is None:
        raise TypeError(
            f"a column in `slices` needs a name, got an unnamed {type(column).__name__}: "
            "pass a named Series"
        )
    return str(name)
