"""Configuration shared by the tests and the doctests."""

import pandas as pd
import polars as pl
import pytest

import fitexpr as fx
from fitexpr.metric_definitions.registry import BUILT_IN_METRICS, METRICS

pl.Config.warn_unstable(True)  # warnings are errors, so none can reach a user who asks for them


@pytest.fixture(autouse=True)
def add_doctest_imports(doctest_namespace):
    """Make `fx`, `pd` and `pl` available in every doctest."""
    # With the package's `__name__`, a loss that a doctest defines would count as built in.
    doctest_namespace.update(fx=fx, pd=pd, pl=pl, __name__="__main__")


@pytest.fixture(autouse=True)
def restore_registry_after_doctest(request):
    """Unregister the metrics that a doctest registers."""
    yield
    if isinstance(request.node, pytest.DoctestItem):
        for name in METRICS.keys() - BUILT_IN_METRICS:
            del METRICS[name]
