"""Type aliases for the arrays and column arguments that pass between packages.

`jit_kernel` derives a kernel's numba signature from the `KernelArray` metadata of these aliases.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray


class KernelArray(NamedTuple):
    """The metadata from which `jit_kernel` builds the numba type of a C-contiguous array."""

    dtype: type[np.generic]
    ndim: int = 1
    is_writable: bool = False


FloatArray: TypeAlias = Annotated[NDArray[np.float64], KernelArray(np.float64)]
IntArray: TypeAlias = Annotated[NDArray[np.int64], KernelArray(np.int64)]
BoolArray: TypeAlias = Annotated[NDArray[np.bool_], KernelArray(np.bool_)]
FloatMatrix: TypeAlias = Annotated[NDArray[np.float64], KernelArray(np.float64, ndim=2)]
CodeArray: TypeAlias = Annotated[NDArray[np.int32], KernelArray(np.int32)]

# The types of the arrays that a kernel writes to.
OutFloatArray: TypeAlias = Annotated[NDArray[np.float64], KernelArray(np.float64, is_writable=True)]
OutIntArray: TypeAlias = Annotated[NDArray[np.int64], KernelArray(np.int64, is_writable=True)]
OutBoolArray: TypeAlias = Annotated[NDArray[np.bool_], KernelArray(np.bool_, is_writable=True)]
OutFloatMatrix: TypeAlias = Annotated[
    NDArray[np.float64], KernelArray(np.float64, ndim=2, is_writable=True)
]
OutCodeArray: TypeAlias = Annotated[NDArray[np.int32], KernelArray(np.int32, is_writable=True)]

AnyIntArray: TypeAlias = NDArray[np.integer[Any]]

BlockReader: TypeAlias = Callable[[int, int], FloatArray]
"""Returns rows `start` to `stop` of a column as contiguous Float64, with NaN for missing values."""

Column: TypeAlias = Any
"""Anything that a backend accepts as a column: a name, an expression, a Series or an array."""

Columns: TypeAlias = Column | Sequence[Column] | None

Missing: TypeAlias = Literal["drop", "propagate"]
"""The values of the `missing` option."""
