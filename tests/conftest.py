import gc
import os
from pathlib import Path

import polars as pl
import pytest
from hypothesis import HealthCheck, settings
from support.interfaces import INTERFACES, to_pandas
from support.regression_cases import ols as ols

from fitexpr.metric_definitions.registry import METRICS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# By default the collector scans thousands of tests and compiled kernels again and again.
gc.set_threshold(100_000)


@pytest.fixture(params=INTERFACES, ids=lambda interface: interface.__name__)
def interface(request):
    return request.param


class FrameBackend:
    """Converts test frames to pandas, eager or lazy polars, and results back to polars."""

    def __init__(self, kind):
        self.kind = kind
        self.column_error = KeyError if kind == "pandas" else pl.exceptions.ColumnNotFoundError

    def __call__(self, frame):
        if self.kind == "pandas":
            return to_pandas(frame)
        return frame.lazy() if self.kind == "lazy" else frame

    def to_polars(self, result):
        if self.kind == "pandas":
            has_keys = any(name is not None for name in result.index.names)
            table = pl.from_pandas(result.reset_index(drop=not has_keys))
            return table.cast({pl.Null: pl.String})  # pandas 2 has no type for text
        return result.collect() if self.kind == "lazy" else result

    def raises(self, *errors, match):
        """Return `pytest.raises`, allowing for the wrapper of errors in lazy polars 1 queries."""
        if self.kind == "lazy" and pl.__version__.startswith("1."):
            errors += (pl.exceptions.ComputeError,)
        return pytest.raises(errors, match=match)


@pytest.fixture(params=["pandas", "polars", "lazy"])
def backend(request):
    return FrameBackend(request.param)


@pytest.fixture(scope="session")
def reference_data():
    """Return the directory of NIST's datasets and published predictions."""
    default = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("FITEXPR_REFERENCE_DATA", default))
    if not directory.is_dir():
        fail_or_skip = pytest.fail if os.environ.get("FITEXPR_REQUIRE_DATA") else pytest.skip
        fail_or_skip(f"no reference data at {directory}; set FITEXPR_REFERENCE_DATA")
    return directory


@pytest.fixture
def isolated_registry():
    """Unregister the metrics that a test registers."""
    built_in = set(METRICS)
    yield
    for name in set(METRICS) - built_in:
        del METRICS[name]
