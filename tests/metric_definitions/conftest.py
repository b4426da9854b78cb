"""Fixtures that evaluate a formula once with each implementation of `Moments`.

A formula cannot tell two interfaces apart if they share an engine, so tests of formulas use these
rather than `interface`. Each is a function with the signature of those in `support.interfaces`.
"""

import pytest
from support.interfaces import call_expr_lazy_agg, call_expr_select, call_function, call_polars_by
from support.merging_interfaces import MERGING_INTERFACES

# The kernel and polars' aggregates, each without and with groups.
ENGINES = [call_function, call_polars_by, call_expr_select, call_expr_lazy_agg]


@pytest.fixture(params=ENGINES, ids=lambda engine: engine.__name__)
def engine(request):
    return request.param


@pytest.fixture(params=ENGINES + MERGING_INTERFACES, ids=lambda engine: engine.__name__)
def engine_or_merge(request):
    """An engine, or an interface that merges the states of parts of the rows."""
    return request.param
