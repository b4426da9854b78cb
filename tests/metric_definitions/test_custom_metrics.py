"""A custom loss receives the columns that its parameters name, or registration raises."""

from functools import partial

import numpy as np
import pytest
from sklearn.metrics import mean_absolute_error
from support.interfaces import call_expr_struct, call_polars_summary, make_frame
from support.merging_interfaces import MERGING_INTERFACES

import fitexpr as fx

pytestmark = pytest.mark.usefixtures("isolated_registry")
DATA = make_frame(y=[5, 7, 9], p=[1, 2, 6])


def scale_error(y, pred, factor):
    return factor * (y - pred)


def subtract_in_place(y, pred):
    y -= pred
    return y


@pytest.mark.parametrize("interface", [call_polars_summary, call_expr_struct])
@pytest.mark.parametrize(
    "loss",
    [
        lambda truth, pred: truth - pred,
        lambda pred, truth: truth - pred,
        lambda y_true, y_pred: y_true - y_pred,
        lambda a, b: a - b,
        lambda x, y: x - y,
        lambda y, pred, k=1, *more, **options: k * (y - pred),
        lambda y, pred, weights: weights * (y - pred),
        np.subtract,
        partial(scale_error, factor=1),
        subtract_in_place,
    ],
)
def test_loss_parameters_receive_truth_and_prediction(interface, loss):
    fx.register_metric("shortfall", loss=loss)
    assert interface(DATA, "shortfall", pred="p") == 4
    assert DATA["y"].to_list() == [5, 7, 9]


@pytest.mark.parametrize("interface", MERGING_INTERFACES)
@pytest.mark.parametrize(
    "loss", [lambda pred, truth, weights: weights * (truth - pred), subtract_in_place]
)
def test_custom_loss_merges(interface, loss):
    fx.register_metric("shortfall", loss=loss)
    assert interface(DATA, "shortfall", pred="p") == 4
    assert DATA["y"].to_list() == [5, 7, 9]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda pred, target: 0, "pred and target would both be pred"),
        (lambda a, truth: 0, "a and truth would both be truth"),
        (lambda y_pred, y_true: 0, "y_pred would be given truth"),
        (lambda yhat, y: 0, "yhat would be given truth"),
        (lambda input, target: 0, "target would be given pred"),
        (lambda sim, obs: 0, "sim would be given truth"),
        (lambda y, sample_weight: 0, "sample_weight would be given pred"),
        (lambda error: 0, "error does not say which column"),
        (lambda *args: 0, "do not say which columns"),
        (lambda y, *rest: 0, "do not say which columns"),
        (lambda: 0, "do not say which columns"),
        (lambda y, pred=0: 0, "pred has a default"),
        (lambda *, truth, pred: 0, "truth takes no positional argument"),
        (lambda y, pred, weights=None: 0, "weights has a default"),
        (lambda y, pred, scale=None: 0, "scale has a default"),
        (partial(scale_error, pred=1, factor=1), "pred has a default"),
        (np.abs, "takes the truth and the prediction"),
        ("mae", "give a function"),
    ],
)
def test_ambiguous_loss_signature_raises(loss, message):
    with pytest.raises(TypeError, match=message):
        fx.register_metric("custom", loss=loss)
    assert "custom" not in fx.metrics()


def test_ambiguous_loss_inside_formula_raises():
    def subtract(pred, target):
        return pred - target

    fx.register_metric("custom", formula=lambda m: m.mean(subtract))
    with pytest.raises(TypeError, match="would both be pred"):
        DATA.fit.summary("y", "p", metrics="custom")


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (mean_absolute_error, TypeError, r"a number for each row, but for 3 rows .* shape \(\)"),
        (lambda y, pred: (y - pred)[:1], TypeError, r"shape \(1,\)"),
        (lambda y, pred: (y - pred)[:, None], TypeError, r"shape \(3, 1\)"),
        (lambda y, pred: None, TypeError, "a number for each row"),
        (lambda y, pred: y.astype(str), TypeError, "a number for each row"),
        (lambda y, pred: y + 1j, TypeError, "complex"),
        (lambda y, pred: abs(y - pred) / y.mean(), ValueError, "depends on other rows"),
    ],
)
@pytest.mark.parametrize("method", ["summary", "expanding", "moments"])
def test_loss_must_return_one_number_per_row(method, loss, error, message):
    fx.register_metric("custom", loss=loss)
    with pytest.raises(error, match=message):
        getattr(DATA.fit, method)("y", "p", metrics="custom")


def test_formula_accepts_list_option():
    fx.register_metric("custom", formula=lambda m, *, costs: sum(costs) * m.sse)
    assert DATA.fit.summary("y", "p", metrics="custom", costs=[1, 2]).item() == 150
