"""Simulate numpy 1.x on Windows, whose default integer is int32.

`install_import_hook()` rewrites fitexpr's modules on import, so that each numpy call that infers
its integer dtype returns int32 where Windows would. It must run before fitexpr is imported. Index
results, such as those of `argsort` and `bincount`, are `intp` and stay 64 bits wide on Windows too.
"""

import ast
import sys
from importlib.machinery import PathFinder, SourceFileLoader

import numpy as np

REDUCTIONS = {"sum", "cumsum", "prod", "cumprod"}
# The arguments whose dtypes determine the result's, and the position of `dtype`, if any.
CONSTRUCTORS = {
    "append": (slice(0, 2), None),
    "arange": (slice(0, 3), 3),
    "array": (slice(0, 1), 1),
    "asarray": (slice(0, 1), 1),
    "ascontiguousarray": (slice(0, 1), 1),
    "concatenate": (slice(0, 1), None),
    "full": (slice(1, 2), 2),
    "repeat": (slice(0, 1), None),
    "select": (slice(1, 3), None),
    "tile": (slice(0, 1), None),
    "where": (slice(1, 3), None),
}
ALLOCATORS = {"astype", "empty", "fromiter", "ones", "to_numpy", "zeros"}
REWRITTEN_CALLS = REDUCTIONS | CONSTRUCTORS.keys() | ALLOCATORS
COMPILING_DECORATORS = {"jit_kernel", "jit_helper", "jit_inline"}


def requires_int64(value):
    if isinstance(value, list | tuple):
        return any(map(requires_int64, value))
    if isinstance(value, int):
        return not -(2**31) <= value < 2**31
    return not isinstance(value, range) and not np.can_cast(np.asarray(value).dtype, np.int32)


def call_with_int32_default(function, /, *args, **kwargs):
    name, owner = function.__name__, getattr(function, "__self__", None)
    args = [np.int32 if argument is int else argument for argument in args]
    kwargs = {key: np.int32 if value is int else value for key, value in kwargs.items()}
    result = function(*args, **kwargs)
    is_int64 = isinstance(result, np.ndarray | np.generic) and result.dtype == np.int64
    if not is_int64 or "dtype" in kwargs or name in ALLOCATORS:
        return result
    operands = [owner, *args] if isinstance(owner, np.ndarray | np.generic) else args
    inputs, dtype_index = CONSTRUCTORS.get(name, (slice(0, 1), 2))
    has_dtype = dtype_index is not None and len(operands) > dtype_index
    if has_dtype or not operands[inputs] or requires_int64(operands[inputs]):
        return result
    return result.astype(np.int32)


class CallRewriter(ast.NodeTransformer):
    def visit_FunctionDef(self, node):
        is_compiled = COMPILING_DECORATORS & set(map(ast.unparse, node.decorator_list))
        return node if is_compiled else self.generic_visit(node)

    def visit_Call(self, node):
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in REWRITTEN_CALLS:
            node.args.insert(0, node.func)
            node.func = ast.Name(call_with_int32_default.__name__, ast.Load())
        return node


class RewritingLoader(SourceFileLoader):
    def exec_module(self, module):
        tree = CallRewriter().visit(ast.parse(self.get_source(self.name)))
        vars(module)[call_with_int32_default.__name__] = call_with_int32_default
        exec(compile(ast.fix_missing_locations(tree), self.path, "exec"), vars(module))


class RewritingFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name.partition(".")[0] != "fitexpr":
            return None
        spec = super().find_spec(name, path, target)
        if spec is not None:
            spec.loader = RewritingLoader(name, spec.origin)
        return spec


def install_import_hook():
    assert "fitexpr" not in sys.modules
    sys.meta_path.insert(0, RewritingFinder)
