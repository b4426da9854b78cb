"""Cached kernels are invalidated by source changes, and a corrupt cache only causes a recompile."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from importlib import import_module
from pathlib import Path

import numba
import numpy as np
import pytest
from support.processes import run_in_subprocess

import fitexpr as fx
from fitexpr.runtime import kernel_cache

# This kernel compiles in a fraction of the time of a metric's.
SMALL_KERNEL_CALL = """
    import numpy as np
    from fitexpr.grouping.keys import remap_codes
    codes = np.array([1, 0], np.int32)
    remap_codes(codes, np.array([5, 7], np.int32))
    print(codes)
"""


@pytest.mark.parametrize(
    "name",
    [
        "llvmlite.binding.ffi:lib._lock.__enter__",
        "numba.core.caching:CompileResultCacheImpl.check_cachable",
        "numba.core.caching:CompileResultCacheImpl.locator",
        "numba.core.caching:CompileResultCacheImpl.rebuild",
        "numba.core.caching:CompileResultCacheImpl.reduce",
        "numba.core.caching:NullCache.load_overload",
        "numba.core.caching:NullCache.save_overload",
        "numba.core.codegen:JITCPUCodegen.magic_tuple",
        "numba.core.compiler_lock:global_compiler_lock.__enter__",
        "numba.core.cpu:CPUContext.refresh",
        "numba.core.dispatcher:Dispatcher.disable_compile",
        "numba.core.serialize:dumps",
    ],
)
def test_undocumented_numba_attribute_exists(name):
    module_name, attribute_path = name.split(":")
    assert reduce(getattr, attribute_path.split("."), import_module(module_name))


def test_numba_dispatcher_has_replaceable_cache_attribute():
    assert type(numba.njit(lambda: 0)._cache).__name__ == "NullCache"


def copy_package(directory):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(fx.__file__).parent, directory / "fitexpr", ignore=ignore)


def replace_in_package(package_directory, old, new):
    (path,) = [path for path in package_directory.rglob("*.py") if old in path.read_text("utf-8")]
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


def get_kernel_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*.kernel")}


def test_editing_loss_recompiles_only_its_kernel(tmp_path):
    package_directory = copy_package(tmp_path)
    code = "import fitexpr as fx; print(fx.bias([1, 2], [4, 5]))"
    environment = {"PYTHONPATH": tmp_path, "NUMBA_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": 1}
    assert run_in_subprocess(code, **environment) == "3.0"
    previous_mtimes = get_kernel_mtimes(package_directory)
    replace_in_package(package_directory, "return pred - truth\n", "return 2 * (pred - truth)\n")
    assert run_in_subprocess(code, **environment) == "6.0"
    assert len(get_kernel_mtimes(package_directory).items() - previous_mtimes.items()) == 1


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def multiply_seven(factor):
    """Return `7 * factor` from a cached kernel, and whether the kernel was compiled."""
    kernel = kernel_cache.load_or_compile(
        lambda x: factor * x, (numba.int64,), {}, f"times{factor}"
    )
    return kernel(7), bool(kernel.stats.cache_misses)


CORRUPTIONS = {
    "empty": lambda content, other_content: b"",
    "truncated": lambda content, other_content: content[:-100],
    "swapped": lambda content, other_content: other_content,
    "bit flip": lambda content, _: content[:2000] + bytes([content[2000] ^ 1]) + content[2001:],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_file_is_recompiled_once(cache_directory, corruption):
    expected = [(14, True), (21, True), (14, False)]
    assert list(map(multiply_seven, [2, 3, 2])) == expected
    paths = list(cache_directory.rglob("*.kernel"))
    contents = [path.read_bytes() for path in paths]
    for path, content, other_content in zip(paths, contents, contents[::-1], strict=True):
        path.write_bytes(CORRUPTIONS[corruption](content, other_content))
    assert list(map(multiply_seven, [2, 3, 2])) == expected


@pytest.mark.parametrize("library", [numba, np])
def test_dependency_upgrade_invalidates_cache(cache_directory, monkeypatch, library):
    multiply_seven(2)
    monkeypatch.setattr(library, "__version__", library.__version__ + "1")
    assert multiply_seven(2) == (14, True)


def test_oldest_files_are_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MAX_CACHE_FILES", 2)
    for factor in range(4):
        multiply_seven(factor)
        for path in cache_directory.rglob("*.kernel"):
            os.utime(path, (0, path.stat().st_mtime - 60))
    assert len([path for path in cache_directory.rglob("*") if path.is_file()]) == 2
    assert list(map(multiply_seven, [3, 2, 1])) == [(21, False), (14, False), (7, True)]


def test_concurrent_processes_share_one_cache(tmp_path):
    """Each process compiles the same kernels apart from its loss, and a third loads them all."""
    calls = ["fx.mae([2], [5])", "fx.mape([2], [5])"]

    def evaluate_in_subprocess(expression):
        code = f"import fitexpr as fx; print({expression})"
        return run_in_subprocess(code, NUMBA_CACHE_DIR=tmp_path)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(evaluate_in_subprocess, calls)) == ["3.0", "1.5"]
    mtimes = get_kernel_mtimes(tmp_path)
    assert evaluate_in_subprocess(", ".join(calls)) == "3.0 1.5"
    assert mtimes
    assert get_kernel_mtimes(tmp_path) == mtimes


@pytest.fixture
def read_only_install(tmp_path):
    """A copy of the package in which files block the cache directories, even for root."""
    for path in copy_package(tmp_path).rglob("__init__.py"):
        (path.parent / "__pycache__").touch()
    return tmp_path


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux uses XDG_CACHE_HOME")
def test_read_only_install_uses_user_cache_directory(read_only_install):
    user_cache = read_only_install / "cache"
    environment = {"XDG_CACHE_HOME": user_cache, "NUMBA_CACHE_DIR": ""}
    output = run_in_subprocess(SMALL_KERNEL_CALL, PYTHONPATH=read_only_install, **environment)
    assert output == "[7 5]"
    assert get_kernel_mtimes(user_cache)


def test_kernels_run_without_writable_cache_directory(read_only_install):
    regular_file = read_only_install / "fitexpr" / "py.typed"
    environment = {"XDG_CACHE_HOME": regular_file, "HOME": regular_file, "NUMBA_CACHE_DIR": ""}
    output = run_in_subprocess(SMALL_KERNEL_CALL, PYTHONPATH=read_only_install, **environment)
    assert output == "[7 5]"
