"""States of format 1 get the current terms when they are loaded."""

from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import fitexpr as fx

FIXTURE_PATH = Path(__file__).parents[1] / "fixtures" / "state_v1.parquet"
OPTIONS = {"metrics": ["n", "mae", "skill", "mase", "d2_tweedie"], "power": 1.5}


def test_pooled_null_deviance_matches_release_0_2():
    table = fx.read_moments(FIXTURE_PATH).summary(by=[], **OPTIONS)
    assert table["d2_tweedie"].item() == pytest.approx(0.25271176833417763, rel=1e-13)


def test_migrated_state_is_written_with_current_terms(tmp_path):
    state = fx.read_moments(FIXTURE_PATH)
    state.write_parquet(tmp_path / "state")
    columns = pl.read_parquet_schema(tmp_path / "state")
    assert "fit.spread(null_deviance,power=1.5)" in columns
    assert not any("potential" in name for name in columns)
    rewritten = fx.read_moments(tmp_path / "state")
    assert_frame_equal((rewritten + state).summary(**OPTIONS), (state + state).summary(**OPTIONS))


def test_current_states_with_different_loss_powers_do_not_add():
    rows = pl.DataFrame({"y": [1, 2], "p": [1, 3]})
    with_mae, without_mae = (
        rows.fit.moments("y", "p", metrics=metrics) for metrics in (["wape", "mae"], "wape")
    )
    with pytest.raises(ValueError, match="do not match"):
        with_mae + without_mae
