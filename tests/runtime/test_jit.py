"""Kernel signatures and fingerprints."""

from types import ModuleType

import numpy as np
import pytest

from fitexpr.runtime import aliases, jit

KERNEL_SOURCE = """
import math, numpy as np
from fitexpr.runtime.jit import define_intrinsic, jit_helper, register_overload
CONSTANT, TABLE, UNUSED, alias = 1.5, np.arange(5000), 10, math.sin
def unused(): return 20
@jit_helper
def nested(x, default=30): return x + CONSTANT + TABLE[2500] + alias(x) + other.USED + nested(x)
def with_options(x): return x
jit_helper(with_options, fastmath=False)
def overloaded(x): return x
register_overload(overloaded, lambda x: x + 40)
@define_intrinsic("int64", lambda *_: 50)
def intrinsic(x): return x
def make_root(captured):
    def root(x):
        calls = [nested(y) for y in x], with_options(x), overloaded(x), intrinsic(x)
        return calls, captured, x in {"a", "b"}
    return root
root = make_root(60)
other.USED, other.UNUSED = 70, 80
"""


@pytest.mark.parametrize(
    ("old", "new", "changes_fingerprint"),
    [
        ("x + CONSTANT", "x - CONSTANT", True),
        ("1.5", "1.5000000000000002", True),
        ("np.arange(5000)", "np.arange(5000) * (np.arange(5000) != 2500)", True),
        ("math.sin", "math.cos", True),
        ("default=30", "default=31", True),
        ("fastmath=False", "fastmath=True", True),
        ("x + 40", "x + 41", True),
        ("_: 50", "_: 51", True),
        ("make_root(60)", "make_root(60.0)", True),
        ("70", "71", True),
        ("80", "81", False),
        ("10", "11", False),
        ("return 20", "return 21", False),
        ("@jit_helper", "# a comment\n@jit_helper", False),
    ],
)
def test_fingerprint_covers_only_referenced_code(monkeypatch, old, new, changes_fingerprint):
    monkeypatch.setattr(jit, "_registrations", {})
    monkeypatch.setattr(jit, "_pending_registrations", [])

    def hash_source(source):
        namespace = {"__name__": "fitexpr.example", "other": ModuleType("fitexpr.other")}
        exec(source, namespace)
        return jit.compute_code_fingerprint(namespace["root"], jit._registrations)

    assert old in KERNEL_SOURCE
    edited_source = KERNEL_SOURCE.replace(old, new)
    assert (hash_source(KERNEL_SOURCE) != hash_source(edited_source)) == changes_fingerprint


def test_helper_rejects_keyword_only_parameter():
    """Before 0.67, numba passes such a parameter the value of another."""
    with pytest.raises(TypeError, match="keyword-only"):
        jit.jit_helper(lambda truth, pred, *, delta: delta)


RenamedInput, RenamedOutput = aliases.FloatArray, aliases.OutFloatArray


def test_kernel_signature_follows_types_and_not_alias_names():
    @jit.jit_kernel
    def add_first(out: "RenamedOutput", columns: "tuple[RenamedInput, ...] | None") -> None:
        if columns is not None:
            out[0] += columns[0][0]

    out, read_only = np.zeros(1), np.broadcast_to(2.0, 1)
    add_first(out, (read_only,))
    add_first(out, None)
    add_first(out, (read_only, read_only))
    assert out[0] == 4
    with pytest.raises(TypeError, match="No matching definition"):
        add_first(read_only, None)
