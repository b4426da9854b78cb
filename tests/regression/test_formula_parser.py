"""Column names, operators, size limits and factor levels in formulas."""

import random
import re
import time
from decimal import Decimal

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.regression_cases import to_list

import fitexpr as fx
from fitexpr.regression.formula.parser import parse_formula

RANDOM = np.random.default_rng(0)
A, B, Y = RANDOM.uniform(1, 2, (3, 40))
DATA = pl.DataFrame({"a": A, "b": B, "y": Y})


def join_names(count, separator):
    return separator.join(f"x{index}" for index in range(count))


def assert_matches_lstsq(estimates, columns, truth=Y):
    expected = np.linalg.lstsq(np.column_stack(columns), truth, rcond=None)[0]
    np.testing.assert_allclose(estimates, expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("0", "1"),
        ("cost $", "cost %"),
        ("class", "yield"),
        ("x", "exp"),
        ("m²", "m2"),
        ("\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}"),
        ("price", "price index"),
        ("a ~ b | c", "(."),
        ("back`tick", "back\\"),
        ("it's", '"\n#'),
        ("True", "_1"),
        ("intercept", "start"),
        ("*", "^y.*$"),
        ("", "."),
    ],
)
def test_any_column_name_works(backend, first, second):
    data = backend(pl.DataFrame({first: A, second: B, "y": Y}))
    a, b = (f"`{name.replace('`', '``')}`" for name in (first, second))
    model = data.fit.ols(f"y ~ {a} + {b} + I({a} * {b}) + exp({a})")
    estimates = backend.to_polars(model.coefficients())["estimate"]
    assert_matches_lstsq(estimates, [np.ones(40), A, B, A * B, np.exp(A)])
    model = data.fit.ols(f"log({a}) ~ 0 + {b}")
    assert_matches_lstsq(backend.to_polars(model.coefficients())["estimate"], [B], np.log(A))


@pytest.mark.parametrize("name", ["class", "m²", "कीमत", "Sepal.Length", "2nd"])
def test_name_without_spaces_or_signs_needs_no_backticks(name):
    terms = parse_formula(f"y ~ {name} + log({name}) | C({name})", intercept=True)
    assert (terms.columns, terms.names) == (["y", name], [name, f"log({name})"])


def test_integer_labels_work_in_backticks():
    data = pd.DataFrame(np.column_stack([A, B, Y]))
    model = data.fit.ols("`2` ~ `0` + log(`1`)")
    assert_matches_lstsq(model.coefficients()["estimate"], [np.ones(40), A, np.log(B)])
    pd.testing.assert_series_equal(model.predict(data[[0, 1]]), model.predict())


def test_column_named_like_another_term_keeps_backticks():
    data = DATA.with_columns(pl.Series("log(a)", A**3), pl.Series("a:b", B**3))
    table = data.fit.ols("y ~ 0 + `log(a)` + log( a ) + `a:b` + a:b").coefficients()
    assert table["term"].to_list() == ["`log(a)`", "log(a)", "`a:b`", "a:b"]
    assert_matches_lstsq(table["estimate"], [A**3, np.log(A), B**3, A * B])


def test_intercept_is_renamed_beside_column_named_intercept():
    data = DATA.rename({"a": "intercept"})
    for model in (data.fit.ols("y ~ intercept"), data.fit.ols("y", "intercept")):
        table = model.coefficients()
        assert table["term"].to_list() == ["intercept_fit", "intercept"]
        assert_matches_lstsq(table["estimate"], [np.ones(40), A])
    rolling = data.fit.rolling_ols("y ~ intercept", window=40)
    assert_matches_lstsq(rolling["intercept_fit", "intercept"].row(-1), [np.ones(40), A])


def test_spellings_of_one_term_are_merged():
    terms = parse_formula("y ~ I(a**2) + I((`a`) ** 2) + a:b + `b`:a + a - `a`", intercept=True)
    assert terms.names == ["I(a ** 2)", "a:b"]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("ret - rf ~ mkt", "I(ret - rf)"),
        ("-y ~ a", "I(-y)"),
        ("y^2 ~ a", "I(y ** 2)"),
        ("y * y ~ a", "I(y * y)"),
        ("100 * y ~ a", "I(100 * y)"),
        ("y + 0 ~ a", "I(y + 0)"),
        ("y + b ~ a", "I(y + b)"),
        ("dist ~ speed + speed^2", "I(speed ** 2)"),
        ("dist ~ speed + speed ** 2", "I(speed ** 2)"),
        ("y ~ log(a)**2", "I(log(a) ** 2)"),
        ("y ~ (a:b) ** 2", "I((a*b) ** 2)"),
        ("y ~ (a + b) ** 0.5", "I((a + b) ** 0.5)"),
        ("y ~ (a + b) ** 0", "positive integer, got 0"),
        ("y ~ a ** -1", "inside I(...)"),
        ("y ~ a * a", "I(a * a)"),
        ("y ~ a:b:a", "I(a*b*a)"),
        ("y ~ a * (a + b)", "I(a * (a + b))"),
        ("y ~ a / a", "I(a / a)"),
        ("y ~ a - b", "I(a - b)"),
        ("y ~ c + (a - b) ** 2", "I(a - b)"),
        ("y ~ -a + b", "I(-a)"),
        ("y ~ a * b - a:c", "a:c is not one"),
        ("y ~ (a - a) / b", "has no terms"),
        ("y ~ a * --b", "needs a term before it"),
        ("y ~ a / 100", "I(a / 100)"),
        ("y ~ 1 / a", "I(1 / a)"),
        ("y ~ 2:a", "I(2*a)"),
        ("y ~ a + 2020", "needs backticks"),
        ("y ~ b + (a - 1)", "I(a - 1)"),
        ("y ~ a %in% b", "write b / a"),
        ("y ~ .", "list them"),
        ("y ~ unit price", "needs backticks"),
        ("y ~ a, b", "join terms with +"),
        ("y ~ a +", "needs a term after it"),
        ("y ~ (a", "is not closed"),
        ("y ~ a)", "has no matching"),
        ("y ~ `a", "backtick is not closed"),
        ("y ~", "write y ~ 1"),
        ("~ a", "as in y ~ x"),
        ("y ~ a ~ b", "as in y ~ x"),
        ("C(b) ~ a", "one column of numbers"),
        ("y ~ x | a^b", "write a:b"),
        ("y ~ x | a - b", "b is not one"),
        ("y ~ x | a + 0", "not 0 or 1"),
        ("y ~ x |", "need a term after them"),
        ("y ~ x | a | b", "more than one |"),
        ("y ~ x | log(a)", "only columns can be absorbed"),
        ("y ~ x + (1 | a)", "y ~ x | group"),
    ],
)
def test_invalid_formula_error_says_what_to_write(formula, expected):
    with pytest.raises(ValueError, match=f"cannot read the formula .*: .*{re.escape(expected)}"):
        DATA.fit.ols(formula)


def test_explicit_intercept_conflicts_with_intercept_false():
    with pytest.raises(ValueError, match="`intercept` is False"):
        DATA.fit.rolling_ols("y ~ 1 + a", window=5, intercept=False)


def test_anova_with_formula_points_to_ols(backend):
    with pytest.raises(TypeError, match=re.escape("ols('y ~ a * b').anova()")):
        backend(DATA).fit.anova("y ~ a * b")


def test_accepted_formulas_expand_as_in_formulaic():
    generator = random.Random(0)
    accepted_count = 0
    operands = [*"abcde01", "log(a)", "(a + b)", "(c + d + e)", "(a * d)"]
    operators = [*"++-*:/", "** 2 +", "^ 3 :", "+ -"]
    for _ in range(400):
        pairs = [f"{generator.choice(operands)} {generator.choice(operators)}" for _ in range(3)]
        formula = f"y ~ {' '.join(pairs)} f"
        try:
            terms = parse_formula(formula, intercept=True)
        except ValueError:
            continue
        accepted_count += 1
        expected = [str(term) for term in formulaic.Formula(formula).rhs]
        assert ["1"] * terms.intercept + terms.names == expected, formula
    assert accepted_count > 50


@pytest.mark.parametrize(
    ("predictors", "term_count"),
    [
        (f"({join_names(7, ' + ')}) ** 7", 127),
        (f"({join_names(8, ' + ')}) ** 100000000", 255),
        (f"({join_names(31, ' + ')}) ** 2", 496),
        ("(a + b) ** 20", 3),
        (join_names(500, " + "), 500),
    ],
    ids=range(5),
)
def test_large_formula_within_limits_expands(predictors, term_count):
    assert len(parse_formula(f"y ~ {predictors}", intercept=True).terms) == term_count


def test_call_at_operation_limit_is_evaluated():
    table = DATA.fit.ols(f"y ~ 0 + I({' + '.join(['a'] * 200)})").coefficients()
    assert_matches_lstsq(table["estimate"], [200 * A])


@pytest.mark.parametrize(
    ("predictors", "expected"),
    [
        (join_names(20, " * "), "20,000 products"),
        (f"x | {join_names(9, ' * ')}", "511 terms"),
        (join_names(501, " + "), "501 terms"),
        (join_names(6000, " + "), "10,000 names"),
        (join_names(21, ":"), "20 variables"),
        ("x ** 100000000", "does nothing"),
        (f"I({join_names(600, ' + ')})", "limit is 200"),
        ("(" * 51 + "x" + ")" * 51, "50 levels"),
        (" + ".join(f"poly(x{index}, 20)" for index in range(26)), "500 columns"),
    ],
    ids=range(9),
)
def test_formula_beyond_limits_is_rejected_within_one_second(predictors, expected):
    start = time.thread_time()
    with pytest.raises(ValueError, match=expected) as error:
        parse_formula(f"y ~ {predictors}", intercept=True)
    assert time.thread_time() - start < 1
    assert len(str(error.value)) < 400


def test_product_of_many_factors_is_rejected_before_coding():
    data = pl.DataFrame({"y": [1.0, 2.0]} | {f"x{index}": ["u", "v"] for index in range(20)})
    with pytest.raises(ValueError, match="needs at least 1,048,575 columns"):
        data.fit.ols(f"y ~ {join_names(20, ':')}")


def test_factor_levels_with_equal_text_raise_with_their_types():
    data = pd.DataFrame({"g": [1, "1", 2] * 2, "y": np.arange(6.0)})
    with pytest.raises(TypeError, match="two levels named '1', of types int and str"):
        data.fit.ols("y ~ C(g)")
    with pytest.raises(TypeError, match="two levels named '1', of types int and str"):
        data.fit.anova("y", ["g"])


@pytest.mark.parametrize(
    ("fitted_keys", "new_keys", "expected"),
    [
        ([Decimal("1.00"), Decimal("20.00")], [20, 1, 2], [7, 3, None]),
        ([1, 20], [Decimal("20.0"), Decimal("1.0"), Decimal("1.5")], [7, 3, None]),
        ([Decimal("0.10"), Decimal("2.50")], [2.5, 0.1], [7, 3]),
        ([Decimal("0.1"), Decimal("2.5")], [Decimal("2.500"), Decimal("0.100")], [7, 3]),
        ([1e16, 2e16], [2 * 10**16, 10**16 + 1], [7, None]),
        ([0, 1], [True, False], [7, 3]),
        (["1.0", "2.0"], ["2", "1.0"], [None, 3]),
        (["01", "02"], [2, 1], [None, None]),
    ],
)
def test_numeric_levels_match_by_value(backend, tmp_path, fitted_keys, new_keys, expected):
    model = backend(pl.DataFrame({"k": fitted_keys, "y": [3.0, 7.0]})).fit.ols("y ~ C(k)")
    model.write_parquet(tmp_path / "model.parquet")
    for candidate in (model, fx.read_model(tmp_path / "model.parquet")):
        predictions = candidate.predict(backend(pl.DataFrame({"k": new_keys})))
        assert to_list(predictions) == pytest.approx(expected)


@pytest.mark.parametrize("term", ["center(a)", "scale(a)", "poly(a, 1)"])
@pytest.mark.parametrize("unit", [1, 1e-6])
def test_learned_terms_accept_one_large_value_in_any_unit(backend, term, unit):
    a = np.append(A[1:], 1e13) * unit
    model = backend(DATA.with_columns(a=a)).fit.ols(f"y ~ {term}")
    expected = np.sum((Y[:-1] - Y[:-1].mean()) ** 2)  # the large value fits its own row
    assert backend.to_polars(model.summary())["status", "sse"].row(0) == (
        "ok",
        pytest.approx(expected),
    )
