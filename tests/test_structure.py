"""Imports point one way between the packages, in the order that the docs give."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "fitexpr"
ORDER = """
    runtime grouping core metric_definitions aggregation regression inference backends storage
    plotting report api dask spark
""".split()


def iter_imports(node, package):
    """Yield the qualified names that `node` imports at run time, inside functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = package[: len(package) - node.level + 1] if node.level else ()
        yield from (".".join(filter(None, [*base, node.module, a.name])) for a in node.names)
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from iter_imports(child, package)


def test_order_lists_every_package():
    actual = {
        path.relative_to(SOURCE).parts[0].removesuffix(".py") for path in SOURCE.rglob("*.py")
    }
    assert actual - {"__init__"} == set(ORDER)


def test_architecture_page_lists_packages_in_order():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    cells = re.findall(r"^\| (`[a-z].*?) \|", page, re.MULTILINE)
    assert re.findall(r"\w+", " ".join(cells)) == ORDER


@pytest.mark.parametrize("layer", ORDER)
def test_package_imports_only_lower_layers(layer):
    allowed = [["fitexpr", name] for name in ORDER[: ORDER.index(layer) + 1]]
    violations = [
        f"{path.name} imports {name}"
        for path in [*SOURCE.glob(f"{layer}.py"), *SOURCE.glob(f"{layer}/**/*.py")]
        for name in iter_imports(
            ast.parse(path.read_text("utf-8")), path.parent.relative_to(SOURCE.parent).parts
        )
        if name.split(".")[0] == "fitexpr" and name.split(".")[:2] not in allowed
    ]
    assert violations == []
