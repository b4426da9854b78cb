"""Interfaces that compute a metric by merging the states of partitions."""

import polars as pl
import pytest

import fitexpr as fx
from support.interfaces import INTERFACES

COLUMNS = ("weights", "baseline", "scale", "low", "high")


def assign_partitions(frame):
    """Add the column `part`: the first row alone, then runs of 3 rows cycling over 4 parts."""
    return frame.with_columns(part=(pl.int_range(pl.len()) + 2) // 3 % 4)


def call_subtotal(frame, name, pred, **arguments):
    table = assign_partitions(frame).fit.summary(
        "y", pred, by="part", metrics=name, totals=True, **arguments
    )
    return table[name][-1]


def call_expanding(frame, name, pred, **arguments):
    return frame.fit.expanding("y", pred, metrics=name, **arguments)[name][-1]


def call_rolling(frame, name, pred, **arguments):
    longer = pl.concat([frame.reverse(), frame[:1], frame])
    return longer.fit.rolling("y", pred, window=len(frame), metrics=name, **arguments)[name][-1]


def summarize_state(state, name, arguments):
    options = {key: value for key, value in arguments.items() if key not in (*COLUMNS, "missing")}
    return state.summary(by=[], metrics=name, **options).item()


def call_added_states(frame, name, pred, **arguments):
    parts = assign_partitions(frame).partition_by("part")
    state = sum(part.fit.moments("y", pred, metrics=name, **arguments) for part in parts)
    return summarize_state(state, name, arguments)


def call_batches(frame, name, pred, **arguments):
    slices = assign_partitions(frame).iter_slices(max(2, len(frame) // 5))
    state = fx.moments(slices, "y", pred, by="part", metrics=name, **arguments)
    return summarize_state(state, name, arguments)


MERGING_INTERFACES = [call_subtotal, call_expanding, call_rolling, call_added_states, call_batches]
parametrize_all_interfaces = pytest.mark.parametrize(
    "interface", INTERFACES + MERGING_INTERFACES, ids=lambda interface: interface.__name__
)
