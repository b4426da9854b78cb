"""Variances and covariances from flat polars aggregates, with a bound on their rounding error.

The error of polars' `var` grows with the row count and with |mean| / sd, and subtracting a group's
mean first would stop a query from streaming. So each group takes the best of three estimates:

- `var` of the values, for a group with a small offset.
- Exact integer sums of the bit patterns, for a group within one binade (the floats that share a
  sign and an exponent), where the value is linear in the bit pattern.
- `var` of the distance to the nearest power of two, for a group that straddles one.

No step has a unit, so scaling the values by a power of two scales the results exactly.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from fitexpr.backends.polars.compat import sum_bit_pattern_products, sum_bit_patterns
from fitexpr.runtime.aliases import FloatArray

MAX_RELATIVE_ERROR = 1e-6
"""An estimate with a larger error bound is undefined."""

_NEGLIGIBLE_RELATIVE_ERROR = 1e-12  # the kernel's bound: such an estimate is not refined
_UNIT_ROUNDOFF = 2.0**-53
_MANTISSA_BITS = 52
_HALF_BINADE = 1 << (_MANTISSA_BITS - 1)
_SIGN_AND_EXPONENT_MASK = -(1 << _MANTISSA_BITS)


class Estimate(NamedTuple):
    """A variance or covariance for each group, and a bound on its relative error."""

    value: FloatArray
    relative_error: FloatArray

    def select_more_accurate(self, other: Estimate) -> Estimate:
        """Return the estimate with the smaller bound in each group. A NaN bound keeps `self`."""
        is_better = other.relative_error < self.relative_error
        return Estimate(
            np.where(is_better, other.value, self.value),
            np.where(is_better, other.relative_error, self.relative_error),
        )

    def mask_inaccurate(self) -> FloatArray:
        """Return `value`, with NaN where the bound exceeds `MAX_RELATIVE_ERROR`."""
        return np.where(self.relative_error > MAX_RELATIVE_ERROR, np.nan, self.value)


def build_variance_aggregates(values: pl.Expr) -> dict[str, pl.Expr]:
    """Return the aggregates of the Float64 `values` that `ColumnStatistics` reads."""
    bits = values.reinterpret(dtype=pl.Int64)
    nearest_power = ((bits + _HALF_BINADE) & _SIGN_AND_EXPONENT_MASK).reinterpret(dtype=pl.Float64)
    return {
        "mean": values.mean(),
        "min": values.min(),
        "max": values.max(),
        "var": values.var(ddof=0),
        "residue_var": (values - nearest_power).var(ddof=0),
        "bit_sum": sum_bit_patterns(values),
        "bit_square_sum": sum_bit_pattern_products(values, values),
    }


def build_covariance_aggregates(truth: pl.Expr, pred: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
    """Return the aggregates that are the first two arguments of `estimate_covariance`."""
    return pl.cov(truth, pred, ddof=0), sum_bit_pattern_products(truth, pred)


class _CenteredBits(NamedTuple):
    """Each group's bit patterns, as integer deviations from an origin."""

    origin: pl.Series  # Int128: the integer nearest to their mean
    deviation_sum: pl.Series  # Int128
    ulp: FloatArray  # the signed change in value for a deviation of 1
    range_in_ulps: FloatArray  # inf unless the group is within one binade


class ColumnStatistics:
    """One column's range, mean and `variance`, from the results of `build_variance_aggregates`."""

    def __init__(self, aggregates: Mapping[str, pl.Series], row_count: FloatArray) -> None:
        self._aggregates, self.row_count = aggregates, row_count
        self.minimum, self.maximum = aggregates["min"].to_numpy(), aggregates["max"].to_numpy()
        self.mean = np.clip(aggregates["mean"].to_numpy(), self.minimum, self.maximum)
        self.is_constant = self.maximum - self.minimum == 0
        self.variance = self._estimate_variance()

    def _estimate_variance(self) -> Estimate:
        value = np.where(self.is_constant, 0.0, self._aggregates["var"].to_numpy())
        error = _bound_welford_relative_error(self.row_count, abs(self.mean) / np.sqrt(abs(value)))
        error[self.is_constant] = 0.0
        indices = np.flatnonzero(error > _NEGLIGIBLE_RELATIVE_ERROR)
        if len(indices):
            direct = Estimate(value[indices], error[indices])
            best = direct.select_more_accurate(self._estimate_from_power_of_two_residues(indices))
            bits, square_sum = self.center_bit_patterns(indices), self._aggregates["bit_square_sum"]
            exact = _estimate_covariance_from_bit_patterns(
                bits,
                bits,
                square_sum.gather(indices),
                self.row_count[indices],
                direct,
                direct.value,
            )
            value[indices], error[indices] = best.select_more_accurate(exact)
        return Estimate(value, error)

    def _estimate_from_power_of_two_residues(self, indices: np.ndarray) -> Estimate:
        """Estimate the groups at `indices`: valid where all rows round to one power of two."""
        minimum, maximum, mean = self.minimum[indices], self.maximum[indices], self.mean[indices]
        power, power_of_maximum = (
            ((limit.view(np.int64) + _HALF_BINADE) & _SIGN_AND_EXPONENT_MASK).view(np.float64)
            for limit in (minimum, maximum)
        )
        row_count = self.row_count[indices]
        value = self._aggregates["residue_var"].to_numpy()[indices]
        max_mean_residue = np.minimum(
            abs(mean - power) + row_count * _UNIT_ROUNDOFF * abs(mean),
            np.maximum(maximum - power, power - minimum),
        )
        error = _bound_welford_relative_error(row_count, max_mean_residue / np.sqrt(value))
        return Estimate(value, np.where(power == power_of_maximum, error, np.inf))

    def center_bit_patterns(self, indices: np.ndarray) -> _CenteredBits:
        """Center the groups at `indices`. `bit_sum` has wrapped, but a sum of deviations fits."""
        row_count = self.row_count[indices].astype(np.int64)
        origin = self.mean[indices].view(np.int64)
        deviation_sum = self._aggregates["bit_sum"].gather(indices).to_numpy() - row_count * origin
        correction = (deviation_sum + row_count // 2) // row_count
        minimum, maximum = self.minimum[indices], self.maximum[indices]
        ulp = np.spacing(minimum)
        is_one_binade = (minimum.view(np.int64) ^ maximum.view(np.int64)) >> _MANTISSA_BITS == 0
        return _CenteredBits(
            pl.Series(origin + correction).cast(pl.Int128),
            pl.Series(deviation_sum - row_count * correction).cast(pl.Int128),
            ulp,
            np.where(is_one_binade, (maximum - minimum) / abs(ulp), np.inf),
        )


def estimate_covariance(
    polars_covariance: pl.Series,
    bit_pattern_product_sum: pl.Series,
    truth: ColumnStatistics,
    pred: ColumnStatistics,
    gap: ColumnStatistics,
) -> Estimate:
    """Return the best of three estimates, with its error relative to sd(truth) · sd(pred).

    They come from polars' `cov`, from the bit patterns, and from the variances of `truth`, `pred`
    and `gap`, which describes `pred - truth`.
    """
    truth_sd, pred_sd = np.sqrt(truth.variance.value), np.sqrt(pred.variance.value)
    offset = (abs(truth.mean) / truth_sd + abs(pred.mean) / pred_sd) / 2
    value = polars_covariance.to_numpy()
    is_zero = (truth.is_constant | pred.is_constant) & np.isfinite(value)
    value = np.where(is_zero, 0.0, value)
    error = np.where(is_zero, 0.0, _bound_welford_relative_error(truth.row_count, offset))
    indices = np.flatnonzero(error > _NEGLIGIBLE_RELATIVE_ERROR)
    if not len(indices):
        return Estimate(value, error)
    direct = Estimate(value[indices], error[indices])
    exact = _estimate_covariance_from_bit_patterns(
        truth.center_bit_patterns(indices),
        pred.center_bit_patterns(indices),
        bit_pattern_product_sum.gather(indices),
        truth.row_count[indices],
        direct,
        (truth_sd * pred_sd)[indices],
    )
    value[indices], error[indices] = direct.select_more_accurate(exact)
    return Estimate(value, error).select_more_accurate(
        _estimate_covariance_from_variances(truth, pred, gap)
    )


def _estimate_covariance_from_bit_patterns(
    first: _CenteredBits,
    second: _CenteredBits,
    product_sum: pl.Series,
    row_count: FloatArray,
    direct: Estimate,
    sd_product: FloatArray,
) -> Estimate:
    """Estimate a covariance, or a variance if `first` is `second`, by modular arithmetic.

    `direct` is polars' estimate, whose error is relative to `sd_product`.
    """
    origin_products = pl.Series(row_count).cast(pl.Int128) * first.origin * second.origin
    cross_products = first.origin * second.deviation_sum + second.origin * first.deviation_sum
    mean_product, first_mean, second_mean = (
        total.cast(pl.Float64).to_numpy() / row_count
        for total in (
            product_sum - origin_products - cross_products,
            first.deviation_sum,
            second.deviation_sum,
        )
    )
    value = (mean_product - first_mean * second_mean) * first.ulp * second.ulp

    range_in_ulps = np.maximum(first.range_in_ulps, second.range_in_ulps)
    fits_int128 = row_count * range_in_ulps**2 < 2.0**127
    # In a wide group, the deviations' sum fits Int64 only if polars' mean is accurate, and in
    # `rolling` it may not be. An overflow would show as a disagreement with `direct`.
    is_consistent = abs(value - direct.value) <= direct.relative_error * sd_product
    fits_int64 = (row_count * range_in_ulps < 2.0**62) | is_consistent
    return Estimate(value, np.where(fits_int128 & fits_int64, 8 * _UNIT_ROUNDOFF, np.inf))


def _estimate_covariance_from_variances(
    truth: ColumnStatistics, pred: ColumnStatistics, gap: ColumnStatistics
) -> Estimate:
    """Estimate the covariance as (var(truth) + var(pred) − var(gap)) / 2."""
    truth_sd, pred_sd, gap_sd = (np.sqrt(column.variance.value) for column in (truth, pred, gap))
    # Floats within a factor of 2 subtract exactly (Sterbenz, 1974). Other gaps are rounded.
    minimum = np.minimum(truth.minimum, pred.minimum)
    maximum = np.maximum(truth.maximum, pred.maximum)
    is_gap_exact = maximum - minimum <= np.minimum(abs(minimum), abs(maximum))
    gap_rounding = np.where(is_gap_exact, 0.0, _UNIT_ROUNDOFF * (abs(gap.mean) + gap_sd))
    absolute_error = gap_rounding * (2 * gap_sd + gap_rounding)
    for column in (truth, pred, gap):
        absolute_error += column.variance.value * (column.variance.relative_error + _UNIT_ROUNDOFF)
    return Estimate(
        (truth.variance.value + pred.variance.value - gap.variance.value) / 2,
        absolute_error / (2 * truth_sd * pred_sd),
    )


def _bound_welford_relative_error(row_count: FloatArray, offset: FloatArray) -> FloatArray:
    """Bound the relative error of a running variance, to first order. `offset` is |mean| / sd.

    With unit roundoff u, the running mean is within k·u·|mean| / 2 after k rows, and that error
    multiplies twice the next deviation. By Cauchy-Schwarz the total is at most n·u·offset / √3.
    The other roundings add 2·n·u. Compare Chan, Golub and LeVeque (1983), "Algorithms for
    computing the sample variance". The 10 extra rows cover the lower-order terms in small groups.
    """
    bound: FloatArray = _UNIT_ROUNDOFF * (row_count + 10) * (offset / np.sqrt(3) + 2)
    return bound
