"""Validate the names and option values that users pass, and build the error messages."""

import re
from collections.abc import Collection, Hashable, Iterable
from decimal import Decimal
from difflib import get_close_matches
from math import isfinite
from numbers import Integral, Real
from typing import Any

MAX_CHOICES_SHOWN = 80

# The names of our metrics in scikit-learn, yardstick, the hydrology packages and elsewhere.
_METRIC_SYNONYMS = {
    "r2": "nse nash_sutcliffe rsq_trad r_squared rsquared coefficient_of_determination",
    "squared_corr": "rsq",
    "adj_r2": "adjusted_r2 r2_adj rsquared_adj",
    "sse": "rss ssq",
    "sst": "tss",
    "mse": "mean_squared_error l2",
    "rmse": "root_mean_squared_error rmsd",
    "mae": "mean_absolute_error l1",
    "bias": "me mbe msd mean_error",
    "median_ae": "median_absolute_error medae mdae",
    "mape": "mean_absolute_percentage_error",
    "smape": "symmetric_mean_absolute_percentage_error",
    "wape": "wmape",
    "msle": "mean_squared_log_error",
    "rmsle": "root_mean_squared_log_error",
    "nrmse": "rsr rrmse cvrmse rmse_relative",
    "huber": "huber_loss",
    "pinball": "mean_pinball_loss pinball_loss quantile_loss",
    "spearman": "spearmanr spearman_r spearman_corr rank_ic",
    "gini": "normalized_gini normalised_gini",
    "percent_bias": "pbias",
    "interval_score": "winkler winkler_score",
    "coverage": "picp",
    "corr": "r pearson pearsonr pearson_r rpearson cor correlation",
    "ccc": "concordance",
    "kge": "kling_gupta kge_2009",
    "poisson_deviance": "mean_poisson_deviance",
    "gamma_deviance": "mean_gamma_deviance",
    "tweedie_deviance": "mean_tweedie_deviance",
    "relative_mae": "rmae",
    "n": "count nobs",
}
_METRIC_BY_SYNONYM = {
    synonym: metric for metric, synonyms in _METRIC_SYNONYMS.items() for synonym in synonyms.split()
}

# Metrics that fitexpr does not have, and whose names resemble a typo of a different metric.
_UNSUPPORTED_METRICS = """
    mpe mspe rmspe mdape maape smdape msse rae rse rrse nmse nmae mnse rnse kgeprime kgenp
    kge_2012 d2_pinball d2_absolute_error huber_loss_pseudo poisson_log_loss aicc
""".split()


def format_unknown_name_message(kind: str, name: object, choices: Iterable[object]) -> str:
    """Return the message for an unknown `name`, with the closest of `choices` or a list of them.

    `kind` is a noun such as "column". For "metric" and "method", synonyms are suggested too.
    """
    choices_by_text = {str(choice).lower(): choice for choice in choices}
    text = str(name).lower()
    if kind in ("metric", "method"):
        suggestions = _find_similar_metrics(text, choices_by_text)
    else:
        suggestions = get_close_matches(text, choices_by_text, n=1, cutoff=0.6)
    if suggestions:
        return f"unknown {kind} {name!r}; did you mean {choices_by_text[suggestions[0]]!r}?"
    listing = ", ".join(map(repr, list(choices_by_text.values())[:MAX_CHOICES_SHOWN]))
    if len(choices_by_text) > MAX_CHOICES_SHOWN:
        listing += f" and {len(choices_by_text) - MAX_CHOICES_SHOWN} more"
    return f"unknown {kind} {name!r}; the choices are: {listing or 'none'}"


def _find_similar_metrics(text: str, metric_names: Collection[str]) -> list[str]:
    """Return the `metric_names` of which `text` is a synonym or a likely typo.

    Different metrics have names that differ by one letter, so only a close match counts.
    """
    text = re.sub(r"^neg_|_(score|vec)$", "", re.sub(r"[ .-]", "_", text))
    metric = text if text in metric_names else _METRIC_BY_SYNONYM.get(text)
    if metric is not None:
        return [metric] if metric in metric_names else []
    if text in _UNSUPPORTED_METRICS:
        return []
    anagrams = [name for name in metric_names if sorted(name) == sorted(text)]
    return anagrams or get_close_matches(text, metric_names, n=1, cutoff=0.8)


def is_number(value: object) -> bool:
    """Return whether `value` is a real scalar other than a boolean."""
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def check_choice(parameter: str, value: object, choices: Collection[object]) -> None:
    """Raise ValueError unless `value` is one of `choices`."""
    if not isinstance(value, Hashable) or value not in choices:
        listing = ", ".join(map(repr, choices))
        raise ValueError(f"{parameter} must be one of {listing}, got {value!r}")


def check_integer_at_least(parameter: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or raise unless it is an integer of `minimum` or more."""
    if not isinstance(value, Integral) or isinstance(value, bool) or value < minimum:
        raise ValueError(f"{parameter} must be a whole number, {minimum} or more, got {value!r}")
    return int(value)


def check_finite_number(parameter: str, value: Any) -> float:
    """Return `value` as a float, or raise unless it is one finite number."""
    if not is_number(value):
        advice = ": make a call for each" if isinstance(value, list | tuple) else ""
        raise TypeError(f"{parameter} must be one number, got {value!r}{advice}")
    if not isfinite(value):
        raise ValueError(f"{parameter} must be finite, got {value!r}")
    return float(value)


def check_confidence_level(parameter: str, value: Any) -> None:
    """Raise ValueError unless `value` is strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{parameter} must be between 0 and 1, such as 0.95, got {value!r}")


def check_distinct(names: Iterable[object], advice: str) -> None:
    """Raise ValueError, ending with `advice`, if any of `names` is repeated."""
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"{name!r} occurs twice: {advice}")
        seen.add(name)


def reject_dependent_options(requirement: str, **options: object) -> None:
    """Raise TypeError if any of `options`, which need an absent `requirement`, is not None."""
    for name, value in options.items():
        if value is not None:
            raise TypeError(f"{name}= has no effect alone: it needs {requirement}")


def make_not_numeric_error(name: object, dtype: object) -> TypeError:
    """Return the error for a column `name` whose `dtype` is not numeric."""
    message = f"{name} must hold numbers, but has type {dtype}"
    if re.match("date|timestamp|timedelta|duration", str(dtype), re.IGNORECASE):
        message += (
            ': convert it, for example with .dt.epoch("s") in polars, or with .dt.total_seconds() '
            "on a difference of times"
        )
    return TypeError(message)


def make_key_dtype_mismatch_error(name: object, dtypes: Iterable[object]) -> ValueError:
    """Return the error for a key `name` whose `dtypes` in different parts have no common type."""
    types = " and ".join(map(str, dtypes))
    return ValueError(f"the key {name!r} does not match: it is {types}, and no type holds them all")
