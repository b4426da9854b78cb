"""The definitions of the metrics, and the resolution of a call's arguments into a request.

A metric is a formula over `Moments`. Its row losses run on numbers, numpy arrays and polars
expressions alike.
"""

# Importing a family of metrics registers it. `registry.BUILT_IN_METRICS` fixes their order.
from fitexpr.metric_definitions import (  # noqa: F401
    agreement,
    deviance,
    errors,
    forecasts,
    ranks,
    relative_errors,
    sums_of_squares,
)
