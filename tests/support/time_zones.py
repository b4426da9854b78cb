"""Time zones from dateutil."""

import pandas as pd


def get_dateutil_zone(name):
    """Return "dateutil/`name`", or `name` alone where pandas cannot use dateutil's zones."""
    try:
        pd.Timestamp("2026-01-01", tz=f"dateutil/{name}")
    except AttributeError:  # pandas 2.2 with dateutil 4
        return name
    return f"dateutil/{name}"
