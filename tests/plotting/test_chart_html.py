"""Labels that look like markup stay text in a chart's HTML."""

import io
import json

import altair as alt
import numpy as np
import polars as pl
import pytest

import fitexpr as fx

KEY, OTHER_KEY, TRUTH, PRED, TIME = (f"</script>{name}" for name in "kjypt")
LABELS = ["</ScRiPt><b>", "<!--<script>"]
DATA = pl.DataFrame(
    {KEY: LABELS * 12, OTHER_KEY: np.repeat(LABELS, 12), TRUTH: range(24), TIME: range(24)}
).with_columns((pl.col(TRUTH) + pl.col(TRUTH) % 5).alias(PRED))


def create_chart(name):
    if name == "coverage":
        table = DATA.fit.quantiles(TRUTH, {0.25: TIME, 0.75: PRED}, by=KEY, intervals=[0.5])
        return table.fit.plot.coverage()
    if name == "change":
        before, after = (rows.fit.moments(TRUTH, PRED, by=KEY) for rows in (DATA[:12], DATA[12:]))
        return fx.explain_change(before, after).fit.plot.change()
    if name == "coefficients":
        return DATA.fit.ols(TRUTH, PRED, by=KEY).coefficients().fit.plot.coefficients()
    options = {"segments": {"ci": None}, "over_time": {"time": TIME}}.get(name, {})
    return getattr(DATA.fit.plot, name)(TRUTH, [PRED, TIME], by=[KEY, OTHER_KEY], **options)


def assert_labels_are_text(html):
    """Assert that no label in `html` ends the script element of the specification."""
    script = html[html.rindex("<script", 0, html.index('"$schema"')) :]
    assert script.lower().count("</script") == 1
    assert "<!--" not in script
    assert "<\\u2060/script>" in script.lower()


@pytest.mark.parametrize(
    "name",
    "segments predicted residuals over_time heatmap squares lift "
    "coverage change coefficients".split(),
)
def test_to_html_keeps_labels_as_text(name):
    assert_labels_are_text(create_chart(name).to_html())


def test_saved_page_and_notebook_output_of_composed_chart_keep_labels_as_text():
    chart = alt.vconcat(create_chart("segments"), create_chart("squares"))
    chart.save(page := io.StringIO(), format="html")
    assert_labels_are_text(page.getvalue())
    assert_labels_are_text(chart._repr_mimebundle_()["text/html"])


def test_escaped_data_matches_scale_domain():
    specification = json.loads(create_chart("segments").to_json())
    rows = [row for dataset in specification["datasets"].values() for row in dataset]
    domain = specification["layer"][0]["encoding"]["y"]["scale"]["domain"]
    assert {row["label"] for row in rows if "label" in row} == set(domain)
    assert len(domain) == 4
