"""Metrics across units: each unit, such as a series or a fold, is scored, and the scores combined.

The scores are combined by the same kernels as any data, with one input row per state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf
from typing import Literal, TypeAlias

import numpy as np

from fitexpr.aggregation.accumulation import accumulate_states
from fitexpr.aggregation.cases import format_row_keys, is_case_incomplete
from fitexpr.aggregation.evaluation import StateMoments, evaluate_metrics
from fitexpr.aggregation.layout import COUNT, MISSING, PREDICTED, StateLayout, get_state_layout
from fitexpr.aggregation.merge import StateMerger, mark_states_missing
from fitexpr.core.inputs import InputRows, check_weights, make_array_reader
from fitexpr.core.tables import GroupedState, ResultTable
from fitexpr.core.validation import check_choice, check_distinct
from fitexpr.grouping.groups import count_rows_by_group, group_by_keys, make_groups_from_codes
from fitexpr.grouping.sorting import argsort_by_group, compute_midranks_within_groups
from fitexpr.metric_definitions.elementwise import Values
from fitexpr.metric_definitions.moments import Moments
from fitexpr.metric_definitions.registry import Metric, orient_lower_is_better
from fitexpr.metric_definitions.request import MetricOutput, MetricRequest
from fitexpr.runtime.aliases import BoolArray, CodeArray, Column, FloatArray, FloatMatrix, IntArray

CombineMethod: TypeAlias = Literal["mean", "median"]

ConfidenceLimitFunction: TypeAlias = Callable[
    [MetricRequest, InputRows, CodeArray, GroupedState], FloatMatrix
]
"""Returns the lower and upper limits of one metric, from its rows, their groups and the states."""

UNIT_WEIGHTS = "across_weights"

RANK_PRECISION_BITS = 36
"""Scores that agree in this many bits tie. It is about 11 digits, and a score has at least 12."""


# Losses receive their inputs by parameter name. Here `truth` is a score, and `scale` a unit weight.
def _get_score(truth: Values) -> Values:
    return truth


def _get_unit_weight(scale: Values) -> Values:
    return scale


def _negate_unit_weight(scale: Values) -> Values:
    return -scale


def _compute_mean_score(m: Moments) -> Values:
    return m.mean(_get_score)


def _compute_median_score(m: Moments) -> Values:
    return m.median(_get_score)


def _compute_max_unit_weight(m: Moments) -> Values:
    return m.largest(_get_unit_weight)


def _compute_min_unit_weight(m: Moments) -> Values:
    return -m.largest(_negate_unit_weight)


def _make_internal_output(formula: Callable[[Moments], Values], **inputs: str) -> MetricOutput:
    name = formula.__name__
    return MetricOutput(Metric(name, formula, "", None, (-inf, inf)), name, inputs=inputs)


_COMBINE_REQUESTS = {
    "mean": MetricRequest((_make_internal_output(_compute_mean_score),), "drop"),
    "median": MetricRequest((_make_internal_output(_compute_median_score),), "drop"),
}
# A unit's weight is accumulated as a minimum and a maximum, which merge, and which must be equal.
_MIN_UNIT_WEIGHT = _make_internal_output(_compute_min_unit_weight, scale=UNIT_WEIGHTS)
_MAX_UNIT_WEIGHT = _make_internal_output(_compute_max_unit_weight, scale=UNIT_WEIGHTS)


@lru_cache(maxsize=64)
def _add_unit_weight_outputs(request: MetricRequest) -> MetricRequest:
    return MetricRequest((*request.outputs, _MIN_UNIT_WEIGHT, _MAX_UNIT_WEIGHT), request.missing)


@dataclass(frozen=True)
class AcrossUnits:
    """The arguments `across`, `combine` and `across_weights`.

    Attributes:
        unit_columns: The keys of a unit. They are the last keys of a grouped state.
        combine: The statistic that combines the units' scores.
        weights: The column with each unit's weight.
    """

    unit_columns: Sequence[Column]
    combine: CombineMethod = "mean"
    weights: Column | None = None

    def __post_init__(self) -> None:
        check_choice("combine", self.combine, _COMBINE_REQUESTS)
        if not self.unit_columns:
            raise ValueError("`across` is empty: name at least one column")

    @property
    def inputs(self) -> dict[str, Column]:
        """The inputs to read in addition to those of the metrics."""
        return {} if self.weights is None else {UNIT_WEIGHTS: self.weights}

    def extend_request(self, request: MetricRequest) -> MetricRequest:
        """Return `request` with the additional outputs that accumulate the unit weights."""
        return request if self.weights is None else _add_unit_weight_outputs(request)

    def build_metric_table(
        self,
        grouped_state: GroupedState,
        request: MetricRequest,
        merger: StateMerger,
        compute_limits: ConfidenceLimitFunction | None = None,
    ) -> ResultTable:
        """Return the combined scores of the units, with one row per group and model.

        Counts are summed. Other metrics also get confidence limits if `compute_limits` is set, and
        a mean rank if there are several models.
        """
        units = UnitGrouping(grouped_state, len(self.unit_columns))
        states = grouped_state.states
        is_usable = is_present = states[:, COUNT] + states[:, MISSING] > 0
        weights = None
        if self.weights is not None:
            weights = units.get_unit_weights(grouped_state, merger.layout)
            is_usable = is_present & (weights > 0)
            is_present = is_present & (weights != 0)  # a unit with a NaN weight is undefined
        if merger.uses_common_cases:
            is_incomplete = ~units.get_common_unit_mask(states[:, PREDICTED] > 0)
            if is_incomplete.any():
                states = mark_states_missing(states, is_incomplete)

        unit_scores = evaluate_metrics(
            replace(grouped_state, states=states), request, merger.layout
        )
        is_used_by_all_metrics = is_usable.copy()
        columns: list[tuple[str, FloatArray | IntArray]] = []
        for output in request.outputs:
            scores = unit_scores[output.name]
            if output.metric.is_count:
                counts = units.sum_counts_by_result(np.where(is_present, scores, 0))
                columns.append((output.name, counts))
                continue
            is_defined = is_usable & ~np.isnan(scores)
            is_common = units.get_common_unit_mask(is_defined)
            is_used = is_common if merger.uses_common_cases else is_defined
            is_used_by_all_metrics &= is_used
            score_rows = _make_score_rows(scores, is_used, weights)
            columns += self._build_combined_score_columns(output, score_rows, units, compute_limits)
            if units.model_key is not None and output.metric.better:
                losses = orient_lower_is_better(scores, output.metric.better)
                ranks = units.rank_losses_within_units(losses, is_common)
                _, mean_ranks = units.combine_scores(
                    _make_score_rows(ranks, is_common, weights), _COMBINE_REQUESTS["mean"]
                )
                columns.append((f"{output.name}_rank", mean_ranks))

        used_counts = units.sum_counts_by_result(is_used_by_all_metrics)
        columns.append(("n_units", used_counts))
        columns.append(
            ("n_units_undefined", units.count_present_units_in_group(is_present) - used_counts)
        )
        check_distinct((name for name, _ in columns), "across= makes it, so choose another alias")
        return ResultTable(units.keys, dict(columns))

    def _build_combined_score_columns(
        self,
        output: MetricOutput,
        score_rows: InputRows,
        units: UnitGrouping,
        compute_limits: ConfidenceLimitFunction | None,
    ) -> list[tuple[str, FloatArray]]:
        """Return the named column of the combined `score_rows`, and those of its limits."""
        request = _COMBINE_REQUESTS[self.combine]
        combined_state, values = units.combine_scores(score_rows, request)
        if compute_limits is None:
            return [(output.name, values)]
        combined_state = replace(combined_state, model_key=units.model_key)
        limits = compute_limits(request, score_rows, units.result_codes, combined_state)
        low, high = limits.clip(*output.metric.bounds)
        return [
            (output.name, values),
            (f"{output.name}_low", np.minimum(low, values)),
            (f"{output.name}_high", np.maximum(high, values)),
        ]


def _make_score_rows(
    scores: FloatArray, is_used: BoolArray, weights: FloatArray | None
) -> InputRows:
    """Return input rows whose truth is `scores` where `is_used`, and missing elsewhere."""
    readers = {"truth": make_array_reader(np.where(is_used, scores, np.nan))}
    if weights is not None:
        readers["weights"] = make_array_reader(weights)
    return InputRows(len(scores), readers)


class UnitGrouping:
    """The unit, the group and the result row of each state of a `GroupedState`.

    A result row is a combination of a group and a model. Array arguments have one value per state.

    Attributes:
        result_codes: The result row of each state.
        result_count: The number of result rows.
        keys: The keys of the result rows.
        model_key: The model of each result row, if there are several.
    """

    def __init__(self, grouped_state: GroupedState, unit_key_count: int) -> None:
        state_count = len(grouped_state.states)
        group_keys = grouped_state.keys[:-unit_key_count]
        model_keys = [] if grouped_state.model_key is None else [grouped_state.model_key]
        units = group_by_keys(grouped_state.keys)
        results = group_by_keys([*group_keys, *model_keys])
        self._unit_codes, self._unit_count, self._unit_keys = units.factorize(state_count)
        self._group_codes, self._group_count, _ = group_by_keys(group_keys).factorize(state_count)
        self.result_codes, self.result_count, self.keys = results.factorize(state_count)
        self.model_key = self.keys[-1] if model_keys else None
        self._result_group_codes = np.zeros(self.result_count, np.int64)
        self._result_group_codes[self.result_codes] = self._group_codes
        has_predictions = self.sum_counts_by_result(grouped_state.states[:, PREDICTED]) > 0
        self._model_counts = count_rows_by_group(
            self._result_group_codes[has_predictions], self._group_count
        )

    def sum_by_result(self, values: FloatArray | IntArray | BoolArray) -> FloatArray:
        """Return the sum of `values` in each result row."""
        return np.bincount(self.result_codes, values, self.result_count).astype(np.float64)

    def sum_counts_by_result(self, counts: FloatArray | IntArray | BoolArray) -> IntArray:
        """Return the sum of `counts` in each result row, as integers."""
        return self.sum_by_result(counts).astype(np.int64)

    def average_by_result(self, values: FloatArray, weights: FloatArray) -> FloatArray:
        """Return the weighted mean of `values` in each result row, skipping NaN in either array."""
        is_used = ~np.isnan(values + weights)
        totals = self.sum_by_result(np.where(is_used, values * weights, 0))
        return totals / self.sum_by_result(np.where(is_used, weights, 0))

    def count_present_units_in_group(self, is_present: BoolArray) -> IntArray:
        """Return the number of units in each result row's group that are present for any model."""
        unit_group_codes = np.full(self._unit_count, -1)
        unit_group_codes[self._unit_codes[is_present]] = self._group_codes[is_present]
        return count_rows_by_group(unit_group_codes, self._group_count)[self._result_group_codes]

    def get_common_unit_mask(self, is_defined: BoolArray) -> BoolArray:
        """Return the mask of states whose unit `is_defined` for every participating model."""
        defined_counts = count_rows_by_group(self._unit_codes[is_defined], self._unit_count)
        return is_defined & ~is_case_incomplete(
            defined_counts[self._unit_codes], self._group_codes, self._model_counts
        )

    def combine_scores(
        self, score_rows: InputRows, request: MetricRequest
    ) -> tuple[GroupedState, FloatArray]:
        """Return the states of `score_rows` by result row, and the one metric of `request`."""
        groups = make_groups_from_codes(self.result_codes, self.result_count, [])
        grouped_state = accumulate_states(score_rows, groups, request)
        (values,) = evaluate_metrics(grouped_state, request, get_state_layout(request)).values()
        return grouped_state, values

    def rank_losses_within_units(self, losses: FloatArray, is_ranked: BoolArray) -> FloatArray:
        """Return the rank of each state's loss within its unit, from 1, or NaN unless `is_ranked`.

        Losses that are equal up to rounding error share their mean rank.
        """
        mantissas, exponents = np.frexp(losses)
        mantissas = np.rint(np.ldexp(mantissas, RANK_PRECISION_BITS))
        rounded_losses = np.ldexp(mantissas, exponents - RANK_PRECISION_BITS)
        unit_codes = np.where(is_ranked, self._unit_codes, np.int32(-1))
        order, bounds = argsort_by_group(unit_codes, self._unit_count)
        ranks = np.full(len(losses), np.nan)
        ranks[order] = compute_midranks_within_groups(rounded_losses[order], None, bounds) + 0.5
        return ranks

    def get_unit_weights(self, grouped_state: GroupedState, layout: StateLayout) -> FloatArray:
        """Return the weight of each state's unit, or NaN if no used row of the unit has one.

        Raises:
            ValueError: If a weight varies within a unit, or is negative or infinite.
        """
        moments = StateMoments(grouped_state.states, layout, {})
        has_rows = moments.n > 0
        unit_codes = self._unit_codes[has_rows]
        minima, maxima = np.full(self._unit_count, inf), np.full(self._unit_count, -inf)
        with np.errstate(all="ignore"):
            np.minimum.at(minima, unit_codes, _MIN_UNIT_WEIGHT.evaluate(moments)[has_rows])
            np.maximum.at(maxima, unit_codes, _MAX_UNIT_WEIGHT.evaluate(moments)[has_rows])
        if (minima < maxima).any():
            unit = int(np.argmax(minima < maxima))
            raise ValueError(
                f"{UNIT_WEIGHTS} must have one value in each unit, but "
                f"{format_row_keys(self._unit_keys, unit)} has {minima[unit]:g} and "
                f"{maxima[unit]:g}. To weigh by a total, put it in each row. "
                "An expression that sums does that within each segment, so not for subtotals."
            )
        weights = np.where(minima == maxima, maxima, np.nan)
        check_weights(weights, UNIT_WEIGHTS)
        return weights[self._unit_codes]
