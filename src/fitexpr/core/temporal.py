"""Parse durations, and do calendar arithmetic in time zones."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import timedelta, timezone, tzinfo
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from fitexpr.runtime.aliases import IntArray

NANOSECONDS_PER_SECOND = 10**9
SECONDS_PER_DAY = 86_400
NANOSECONDS_PER_UNIT = {
    "ns": 1,
    "us": 10**3,
    "ms": 10**6,
    "s": NANOSECONDS_PER_SECOND,
    "day": SECONDS_PER_DAY * NANOSECONDS_PER_SECOND,
}
_NANOSECONDS_PER_NUMPY_UNIT = NANOSECONDS_PER_UNIT | {
    "m": 60 * NANOSECONDS_PER_SECOND,
    "h": 3600 * NANOSECONDS_PER_SECOND,
    "D": NANOSECONDS_PER_UNIT["day"],
    "W": 7 * NANOSECONDS_PER_UNIT["day"],
}


@dataclass(frozen=True)
class Duration:
    """Calendar months, then calendar days, then a fixed time."""

    months: int = 0
    days: int = 0
    nanoseconds: int = 0


# Spellings of one or two letters are case-sensitive, since pandas reads "MS", "M", "Q" and "Y" as
# the start or end of a calendar period.
_UNIT_SPELLINGS = {
    "y year years": Duration(months=12),
    "q quarter quarters": Duration(months=3),
    "mo month months": Duration(months=1),
    "w W week weeks": Duration(days=7),
    "d D day days": Duration(days=1),
    "h H hr hour hours": Duration(nanoseconds=3600 * NANOSECONDS_PER_SECOND),
    "m min minute minutes": Duration(nanoseconds=60 * NANOSECONDS_PER_SECOND),
    "s S sec second seconds": Duration(nanoseconds=NANOSECONDS_PER_SECOND),
    "ms milli millis millisecond milliseconds": Duration(nanoseconds=10**6),
    "us µs micro micros microsecond microseconds": Duration(nanoseconds=10**3),
    "ns nano nanos nanosecond nanoseconds": Duration(nanoseconds=1),
}
_UNITS = {word: unit for words, unit in _UNIT_SPELLINGS.items() for word in words.split()}
_TERM_PATTERN = r"\s*(\d+(?:\.\d+)?)\s*([a-zA-Zµ]+)[\s,]*"
# ISO 8601 without months, since pandas reads "P1M" as 60 seconds.
_ISO_PATTERN = r"^P((?:\d+[WD])*)(?:T((?:[\d.]+[HMS])+))?$"
_CLOCK_PATTERN = r"(\d+):(\d\d):(\d\d(?:\.\d+)?)"

# Python's time zones support only the years 1 to 9999.
_ZONED_SECONDS_RANGE = np.array(["0001-01-03", "9999-12-29"], "M8[s]").view(np.int64)


def parse_duration(value: Any) -> Duration | None:
    """Convert text or a timedelta to a positive duration. Return None if invalid or ambiguous."""
    if isinstance(value, str):
        duration = _parse_duration_text(value)
    elif isinstance(value, timedelta | np.timedelta64):
        duration = Duration(nanoseconds=max(_to_nanoseconds(value), 0))
    else:
        return None
    return None if duration == Duration() else duration


def _parse_duration_text(text: str) -> Duration | None:
    """Parse terms such as "1d 12h", ISO 8601, or "hh:mm:ss". Only fixed units take fractions."""
    text = re.sub(_ISO_PATTERN, lambda match: "".join(match.groups("")).lower(), text)
    text = re.sub(_CLOCK_PATTERN, r"\1h\2m\3s", text)
    if re.sub(_TERM_PATTERN, "", text):
        return None
    months = days = nanoseconds = 0
    for digits, word in re.findall(_TERM_PATTERN, text):
        count = Fraction(digits)
        unit = _UNITS.get(word.lower() if len(word) > 2 else word)
        if unit is None or (count.denominator > 1 and not unit.nanoseconds):
            return None
        months += round(count * unit.months)
        days += round(count * unit.days)
        nanoseconds += round(count * unit.nanoseconds)
    return Duration(months, days, nanoseconds)


def _to_nanoseconds(delta: timedelta | np.timedelta64) -> int:
    """Convert `delta` to a Python integer, which cannot overflow. Months and years give 0."""
    if isinstance(delta, pd.Timedelta):
        delta = delta.to_timedelta64()
    if isinstance(delta, timedelta):
        return delta // timedelta(microseconds=1) * 1000
    unit, multiple = np.datetime_data(delta.dtype)
    return int(delta.astype(np.int64)) * multiple * _NANOSECONDS_PER_NUMPY_UNIT.get(unit, 0)


def floor_to_seconds(ticks: IntArray, tick_nanoseconds: int) -> IntArray:
    """Convert `ticks` to whole seconds, rounding down."""
    if tick_nanoseconds >= NANOSECONDS_PER_SECOND:
        return ticks * (tick_nanoseconds // NANOSECONDS_PER_SECOND)
    return ticks // (NANOSECONDS_PER_SECOND // tick_nanoseconds)


def get_utc_offsets(epoch_seconds: IntArray, time_zone: tzinfo | None) -> IntArray:
    """Return the UTC offset of `time_zone` at each instant, in seconds. None has the offset 0."""
    if time_zone is None:
        return np.zeros_like(epoch_seconds)
    epoch_seconds = epoch_seconds.clip(*_ZONED_SECONDS_RANGE)
    instants = pd.DatetimeIndex(epoch_seconds.view("M8[s]"), tz="UTC")
    local_times = instants.tz_convert(time_zone).tz_localize(None)
    offsets: IntArray = local_times.to_numpy("M8[s]").view(np.int64) - epoch_seconds
    return offsets


def format_utc_offset(offset_seconds: int) -> str:
    """Format an offset as in "UTC+02:00"."""
    return str(timezone(timedelta(seconds=int(offset_seconds))))


def compute_lookback_seconds(
    epoch_seconds: IntArray, time_zone: tzinfo | None, months: int, days: int
) -> IntArray:
    """Return the seconds since the same local time, `months` and `days` before each instant."""
    offsets = get_utc_offsets(epoch_seconds, time_zone)
    local_seconds = epoch_seconds + offsets
    local_days = local_seconds // SECONDS_PER_DAY
    local_lookback = (local_days - _subtract_months(local_days, months) + days) * SECONDS_PER_DAY
    if time_zone is None:
        return local_lookback
    start_offsets = _get_utc_offsets_at_local_times(
        local_seconds - local_lookback, offsets, time_zone
    )
    elapsed = local_lookback + start_offsets - offsets
    return np.where(elapsed > 0, elapsed, local_lookback)  # A zone may have skipped a whole day.


def _subtract_months(epoch_days: IntArray, months: int) -> IntArray:
    """Return the same day `months` earlier, or the last day of that month if it is too short."""
    if not months:
        return epoch_days
    dates = epoch_days.view("M8[D]")
    date_months = dates.astype("M8[M]")
    target_months = date_months - np.timedelta64(months, "M")
    last_days = target_months + np.timedelta64(1, "M") - np.timedelta64(1, "D")
    result: IntArray = np.minimum(target_months + (dates - date_months), last_days).view(np.int64)
    return result


def _get_utc_offsets_at_local_times(
    local_seconds: IntArray, preferred_offsets: IntArray, time_zone: tzinfo
) -> IntArray:
    """Return the UTC offset at each local time, resolving transitions as polars does.

    An ambiguous time keeps its preferred offset, and a nonexistent time takes the other.
    """
    first_estimate = get_utc_offsets(local_seconds - preferred_offsets, time_zone)
    # A second iteration matters only where a zone has had more than two offsets.
    second_estimate = get_utc_offsets(local_seconds - first_estimate, time_zone)
    is_consistent = get_utc_offsets(local_seconds - second_estimate, time_zone) == second_estimate
    return np.where(is_consistent, second_estimate, first_estimate)
