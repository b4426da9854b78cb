"""The disk cache of compiled kernels. Only this module uses numba's undocumented API.

numba's cache detects changes only in a kernel's source file, and does not validate what it loads.
Here a cache file is named by a digest of all compilation inputs, and has a checksum.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from types import FunctionType
from typing import Any
from uuid import uuid4

import llvmlite
import numba
import numpy as np
from llvmlite.binding import ffi
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps

MAX_CACHE_FILES = 400
"""Several times the number of kernels, so that different machines can share a cache directory."""

# Any thread may hold llvmlite's lock while it garbage-collects the objects of a compilation.
COMPILER_LOCKS: list[AbstractContextManager[Any]] = [global_compiler_lock, ffi.lib._lock]


def load_or_compile(
    function: Callable[..., Any], signature: Any, numba_options: Any, fingerprint: str
) -> Any:
    """Return `function` compiled for `signature` alone, from the cache if possible."""
    if numba.config.DISABLE_JIT:
        return partial(_call_interpreted, function)
    # Variants that were compiled by different processes must not share a symbol when loaded.
    renamed = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    renamed.__qualname__ = f"{function.__name__}_{fingerprint[:16]}"
    dispatcher = numba.njit(**numba_options)(renamed)
    with suppress(RuntimeError):  # numba found no writable cache directory.
        dispatcher._cache = _KernelCache(function.__name__, fingerprint)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def _call_interpreted(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` as compiled code runs: without warnings on overflow or division by zero."""
    with np.errstate(all="ignore"):
        return function(*args)


class _KernelCache(NullCache):  # type: ignore[misc]
    """A numba cache with one file for each kernel variant: a checksum line, then the payload."""

    def __init__(self, kernel_name: str, fingerprint: str) -> None:
        self._kernel_name = kernel_name
        self._fingerprint = fingerprint
        # numba derives the directory from a function's file, so all kernels share this module's.
        self._serializer = CompileResultCacheImpl(load_or_compile)
        self._directory = Path(self._serializer.locator.get_cache_path())

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached compile result for `signature`, or None if it is absent or corrupt."""
        context.refresh()
        path = self._get_cache_path(signature, context.codegen())
        try:
            checksum, _, payload = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != _compute_checksum(path, payload):
            return None
        return self._serializer.rebuild(context, pickle.loads(payload))

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        """Write `compile_result` atomically, and delete the files beyond `MAX_CACHE_FILES`."""
        if not self._serializer.check_cachable(compile_result):
            return
        path = self._get_cache_path(signature, compile_result.codegen)
        payload = dumps(self._serializer.reduce(compile_result))
        temporary_path = path.with_stem(uuid4().hex)
        with suppress(OSError):  # The disk is full, or another process is deleting files too.
            self._directory.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(_compute_checksum(path, payload) + b"\n" + payload)
            temporary_path.replace(path)
            files = sorted(self._directory.glob("*.kernel"), key=lambda file: file.stat().st_mtime)
            for file in files[:-MAX_CACHE_FILES]:
                file.unlink()

    def _get_cache_path(self, signature: Any, codegen: Any) -> Path:
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        processor = codegen.magic_tuple()
        key = repr((self._fingerprint, list(map(str, signature)), versions, processor))
        digest = sha256(key.encode()).hexdigest()[:32]
        return self._directory / f"{self._kernel_name}-{digest}.kernel"


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    """Hash `payload` with the file name, so that another kernel's content fails the check."""
    return sha256(path.name.encode() + payload).hexdigest().encode()
