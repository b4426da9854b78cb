"""Platforms and installations that CI does not have are simulated in subprocesses."""

import json
import tomllib
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from packaging.requirements import Requirement
from support.int32_default import call_with_int32_default
from support.processes import run_in_subprocess

import fitexpr as fx

TESTS_DIRECTORY = Path(__file__).parents[1]


def test_simulation_narrows_only_inferred_integers():
    flags, wide = np.ones(2, np.bool_), np.ones(2, np.int64)
    inferred = [(np.arange, 2), (np.full, 2, -1), (flags.cumsum,), (wide.astype, int)]
    explicit = [(np.full, 2, -1, np.int64), (np.append, 0, wide), (wide.cumsum,)]
    assert {call_with_int32_default(*call).dtype.name for call in inferred} == {"int32"}
    assert {call_with_int32_default(*call).dtype.name for call in explicit} == {"int64"}


def test_int32_default_integer_gives_same_results():
    code = f"""
        import os, sys
        sys.path.insert(0, {str(TESTS_DIRECTORY)!r})
        from support import int32_default
        if os.environ["DEFAULT_INTEGER"] == "int32":
            int32_default.install_import_hook()
        import numpy as np, polars as pl, fitexpr as fx
        assert hasattr(fx, "call_with_int32_default") == (os.environ["DEFAULT_INTEGER"] == "int32")

        rng, row_count = np.random.default_rng(0), 600
        df = pl.DataFrame(
            dict(zip("yxp", rng.normal(size=(3, row_count))), t=range(row_count))
            | dict(g=rng.integers(3, size=row_count), h=rng.integers(40, size=row_count))
        ).with_columns(sparse=pl.when(pl.col("h") > 2).then("x"), exact=2 * pl.col("x"))
        state = df.fit.moments("y", "p", by=["g", "h"])
        large = pl.concat([df] * 200)
        results = [
            df.fit.rolling("y", "p", window=9),
            df.fit.rolling_ols("y", "sparse", window=9),
            df.fit.rolling_ols("exact", "x", window=9, by="g", on="t"),
            df.fit.ols("y ~ x | g + h").coefficients(errors="cluster", cluster="h"),
            df.fit.summary("y", "p", by="g", ci=0.9, cluster="h"),
            df.fit.summary("y", ["p", "x"], by="h", ci=0.9, totals=True),
            df.fit.compare("y", "p", baseline="x", by="g", cluster="h"),
            df.select(pl.col("y").fit.residuals("x").over("g")),
            (state + state).summary(by="g"),
            large.fit.summary("y", "p", by="g"),
            large.fit.ols("y ~ x", by="g").coefficients(),
            large.fit.expanding("y", "p", by="g").tail(),
        ]
        for table in results:
            print(table.schema, table.write_csv())
    """
    actual, expected = (
        run_in_subprocess(code, DEFAULT_INTEGER=name) for name in ("int32", "int64")
    )
    assert actual.splitlines() == expected.splitlines()


def test_text_keys_without_jit():
    code = """
        import json, pandas as pd, polars as pl, fitexpr
        labels = [None, "", "é", *(f"{i}ÿ" * (i % 13 + 1) for i in range(300))]
        df = pl.DataFrame({"text": labels * 20, "y": 1.0, "pred": 3.0}).with_columns(
            sparse=pl.col("text").hash().reinterpret(signed=True)
        )
        pandas_df = pd.DataFrame(df.to_dict(as_series=False))
        tables = [df.fit.sse("y", "pred", by=key) for key in ("text", "sparse")]
        series = pandas_df.groupby("text", dropna=False).fit.sse("y", "pred")
        print(json.dumps([*(table["sse"].to_list() for table in tables), series.tolist()]))
    """
    assert json.loads(run_in_subprocess(code, NUMBA_DISABLE_JIT=1)) == [[20 * 2**2] * 303] * 3


def test_report_from_zipped_package(tmp_path):
    package_directory, archive_path = Path(fx.__file__).parent, tmp_path / "fitexpr.zip"
    with ZipFile(archive_path, "w") as archive:
        for path in package_directory.rglob("*"):
            if "__pycache__" not in path.parts:
                archive.write(path, path.relative_to(package_directory.parent))
    code = """
        import polars as pl, fitexpr
        assert "fitexpr.zip" in fitexpr.__file__
        print(pl.DataFrame({"y": [1, 2, 4], "pred": [1, 3, 4]}).fit.report("y", "pred").html)
    """
    html = run_in_subprocess(code, PYTHONPATH=archive_path, NUMBA_DISABLE_JIT=1, PYTHONUTF8=1)
    for name in ("page.css", "page.js"):
        assert (package_directory / "report" / name).read_text("utf-8").strip() in html


@pytest.mark.parametrize(
    ("system", "machine", "has_recent_wheels"),
    [("darwin", "x86_64", False), ("darwin", "arm64", True), ("linux", "x86_64", True)],
)
def test_numba_is_capped_only_on_intel_macs(system, machine, has_recent_wheels):
    project = tomllib.loads((TESTS_DIRECTORY.parent / "pyproject.toml").read_text("utf-8"))
    environment = {"sys_platform": system, "platform_machine": machine}
    specifiers = [
        requirement.specifier
        for requirement in map(Requirement, project["project"]["dependencies"])
        if requirement.name == "numba"
        and (requirement.marker is None or requirement.marker.evaluate(environment))
    ]
    assert all("0.62.1" in specifier for specifier in specifiers)
    assert all("0.63.0" in specifier for specifier in specifiers) == has_recent_wheels
