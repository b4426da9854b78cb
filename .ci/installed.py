"""Check a bare install: its data files are there, and the README's example runs."""

import doctest
import re
import sys
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import polars as pl

import fitexpr as fx

assert Path(fx.__file__).is_relative_to(sys.prefix), "this is the checkout, not an install"
for extra in ("pyarrow", "altair", "dask", "pyspark"):
    assert find_spec(extra) is None, f"{extra} is installed"
for name in ("py.typed", *(f"report/page.{end}" for end in ("html.jinja", "css", "js"))):
    assert files(fx).joinpath(name).is_file(), f"{name} was not shipped"

readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
source = "\n".join(re.findall(r"```pycon\n(.*?)```", readme, re.DOTALL))
runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
result = runner.run(doctest.DocTestParser().get_doctest(source, {}, "", "", 0))
assert result.attempted > 0
assert result.failed == 0

# Text keys and crossing from pandas to polars are where a need for pyarrow would hide.
stores = pd.DataFrame({"store": "a", "y": [1, 2, 3], "pred": [1, 2, 4]}).groupby("store")
assert stores.fit.r2("y", "pred").to_dict() == {"a": 0.5}
assert stores.fit.agg(r2=fx.r2("y", "pred"))["r2"].to_dict() == {"a": 0.5}

print(f"ok: Python {sys.version.split()[0]}, polars {pl.__version__}, pandas {pd.__version__}")
