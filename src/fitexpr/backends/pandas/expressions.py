"""Record `pd.col` expressions as trees, analyze them, and evaluate them within each group.

pandas stores an expression as nested closures, so it is evaluated on proxies to recover a tree.
Elementwise nodes then run on whole columns, and nodes with a group-by equivalent use it. A tree
with any other node runs on one group at a time.

Traversals use an explicit stack, because a long sum is a deep tree.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fitexpr.backends.arrays import align_series, check_length
from fitexpr.backends.pandas.compat import ColumnProxy, Expression, evaluate_on_proxies
from fitexpr.core.columns import (
    copy_column_data,
    format_unaliased_expression,
    get_column_name,
    get_expression_root_names,
    is_column_label,
)
from fitexpr.grouping.sorting import argsort_by_group, invert_permutation
from fitexpr.runtime.aliases import CodeArray, Column, IntArray

ARITHMETIC_OPERATOR_NAMES = "add sub mul truediv floordiv mod pow and or xor".split()
COMPARISON_AND_UNARY_OPERATOR_NAMES = "eq ne lt le gt ge neg pos abs invert".split()
ELEMENTWISE_OPERATORS = {
    getattr(operator, f"__{name}__")
    for name in ARITHMETIC_OPERATOR_NAMES + COMPARISON_AND_UNARY_OPERATOR_NAMES
}
# Elementwise methods whose arguments may have a value for each row.
BROADCASTING_METHODS = """add sub mul div truediv floordiv mod pow radd rsub rmul rdiv rtruediv
    rfloordiv rmod rpow subtract multiply divide eq ne lt le gt ge between clip combine_first fillna
    mask where""".split()
# Elementwise methods whose arguments apply to every row alike.
MAPPING_METHODS = "abs astype copy isin isna isnull map notna notnull replace round".split()
# Every other member of `.dt` and `.str` is elementwise.
NON_ELEMENTWISE_ACCESSOR_MEMBERS = """cat extract extractall freq get_dummies isocalendar components
    tz unit""".split()

# Series methods with a group-by equivalent, and the keywords for which the two agree.
AGGREGATE_METHODS = {
    **dict.fromkeys("all any count max mean median min skew".split(), ()),
    **dict.fromkeys(["sem", "std", "var"], ("ddof",)),
    **dict.fromkeys(["prod", "sum"], ("min_count",)),
    "nunique": ("dropna",),
    "quantile": ("q", "interpolation"),
}
TRANSFORM_METHODS = {
    **dict.fromkeys(["cummax", "cummin", "cumprod", "cumsum"], ("skipna",)),
    **dict.fromkeys(["bfill", "ffill"], ("limit",)),
    **dict.fromkeys(["diff", "pct_change"], ("periods",)),
    "rank": ("method", "ascending", "na_option", "pct"),
    "shift": ("periods", "fill_value"),
}
WINDOW_METHODS = {
    "rolling": ("window", "min_periods", "center", "closed"),
    "expanding": ("min_periods",),
    "ewm": ("com", "span", "halflife", "alpha", "min_periods", "adjust", "ignore_na"),
}
WINDOW_STATISTICS = "count max mean median min std sum var".split()
CAUSAL_TRANSFORMS = TRANSFORM_METHODS.keys() - {"bfill", "rank"}
METHODS_WITH_POSITIONAL_OPTION = "diff ewm expanding pct_change quantile rolling shift".split()


@dataclass(frozen=True, eq=False)
class ExpressionNode:
    """One operation in an expression tree.

    Attributes:
        action: A function, the name of a method of `args[0]`, or None for the column whose label
            is `args[0]`.
        args: Positional arguments, each a constant or a node.
        kwargs: Keyword arguments, each a constant or a node.
        text: On the root node, pandas' repr of the expression.
    """

    action: Callable[..., Any] | str | None
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    text: str = ""

    @property
    def arguments(self) -> list[Any]:
        """The positional arguments, followed by the keyword arguments."""
        return [*self.args, *self.kwargs.values()]

    @property
    def children(self) -> list[ExpressionNode]:
        """The arguments that are nodes."""
        return [argument for argument in self.arguments if isinstance(argument, ExpressionNode)]

    def list_postorder(self) -> list[ExpressionNode]:
        """Return the nodes of this tree from left to right, each after its children."""
        nodes, pending = [], [self]
        while pending:
            node = pending.pop()
            nodes.append(node)
            pending += node.children
        return nodes[::-1]

    def list_column_labels(self) -> list[Hashable]:
        """Return the labels of the columns that this tree reads, from left to right."""
        return [node.args[0] for node in self.list_postorder() if node.action is None]

    def evaluate_bottom_up(self, evaluate_node: Callable[[ExpressionNode, list[Any]], Any]) -> Any:
        """Return the value of this tree, where a node's is `evaluate_node(node, child_values)`."""
        stack: list[Any] = []
        for node in self.list_postorder():
            first_child = len(stack) - len(node.children)
            stack[first_child:] = [evaluate_node(node, stack[first_child:])]
        return stack[0]

    def map_arguments(self, convert: Callable[[Any], Any]) -> ExpressionNode:
        """Return this node with `convert` applied to each of `arguments`, in order."""
        args = list(map(convert, self.args))
        kwargs = {name: convert(value) for name, value in self.kwargs.items()}
        return ExpressionNode(self.action, args, kwargs, self.text)

    def call_action(self, child_values: Sequence[Any]) -> Any:
        """Return the result of `action`, with `child_values` substituted for `children`."""
        assert self.action is not None
        values = iter(child_values)
        call = self.map_arguments(
            lambda argument: next(values) if isinstance(argument, ExpressionNode) else argument
        )
        if isinstance(self.action, str):
            return getattr(call.args[0], self.action)(*call.args[1:], **call.kwargs)
        return self.action(*call.args, **call.kwargs)


def is_pandas_expression(column: Any) -> bool:
    """Return whether `column` is a `pd.col` expression or its recorded tree."""
    return isinstance(column, Expression | ExpressionNode)


def to_expression_tree(expression: Any) -> ExpressionNode:
    """Return the root node of the `pd.col` `expression`, which may already be a tree."""
    if isinstance(expression, ExpressionNode):
        return expression
    try:
        recorder = evaluate_on_proxies(
            expression, lambda label: _Recorder(ExpressionNode(None, [label]))
        )
    except RecursionError:
        limit = sys.getrecursionlimit()
        raise ValueError(
            f"the pd.col expression is nested too deeply: pandas evaluates it recursively, so the "
            f"recursion limit of {limit} allows fewer than {limit // 2} chained operations. "
            "Assign part of it to a column first"
        ) from None
    root: ExpressionNode = recorder._node
    return replace(root, text=repr(expression))


class _Recorder(ColumnProxy):
    """A proxy for a column, which records each operation on it as a node."""

    def __init__(self, node: ExpressionNode) -> None:
        self._node = node

    def record_call(self, function: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
        return _Recorder(ExpressionNode(function, args, kwargs).map_arguments(_unwrap_recorder))

    def __getattr__(self, name: str) -> Any:
        return self.record_call(getattr, self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        receiver, method = self._node.args if self._node.action is getattr else (self, "__call__")
        return self.record_call(method, receiver, *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self.record_call(ufunc, *inputs, **kwargs)

    def case_when(self, cases: Sequence[tuple[Any, Any]]) -> Any:
        """Record `cases` as nested masks, in reverse so that the first match takes precedence."""
        result = self
        for condition, replacement in reversed(cases):
            result = self.record_call("mask", result, condition, replacement)
        return result


def _unwrap_recorder(value: Any) -> Any:
    return value._node if isinstance(value, _Recorder) else value


def _add_recorder_operator(name: str, *, is_reflected: bool = False) -> None:
    function = getattr(operator, f"__{name}__")

    def record_operator(self: _Recorder, *others: Any) -> Any:
        operands = (*others, self) if is_reflected else (self, *others)
        return self.record_call(function, *operands)

    setattr(_Recorder, f"__r{name}__" if is_reflected else f"__{name}__", record_operator)


for _name in [*ARITHMETIC_OPERATOR_NAMES, "matmul"]:
    _add_recorder_operator(_name)
    _add_recorder_operator(_name, is_reflected=True)
for _name in [*COMPARISON_AND_UNARY_OPERATOR_NAMES, "getitem"]:
    _add_recorder_operator(_name)


@get_column_name.register(Expression)
@get_column_name.register(ExpressionNode)
def _get_output_name(expression: Any) -> Hashable:
    """Return the name of the leftmost column, as polars does, unless `expression` renames it."""
    node = to_expression_tree(expression)
    while node.action is not None and not (node.action == "rename" and len(node.args) == 2):
        node = node.children[0]
    name: Hashable = node.args[-1]
    return name


@get_expression_root_names.register(Expression)
@get_expression_root_names.register(ExpressionNode)
def _list_input_labels(expression: Any) -> list[Hashable]:
    return to_expression_tree(expression).list_column_labels()


@format_unaliased_expression.register(Expression)
def _format_expression_unless_named(expression: Any) -> str:
    """Return the repr of `expression`, or "" if its name already identifies it."""
    text, name = str(expression), get_column_name(expression)
    return "" if text == f"col({name!r})" or text.endswith(f".rename({name!r})") else text


copy_column_data.register(Expression, to_expression_tree)  # a tree can be pickled, unlike closures


class Dependency(IntEnum):
    """What an expression's value in one row depends on, from narrowest to widest."""

    ROW = 0
    POSITION = 1  # also the row's position in an array or Series argument
    GROUP = 2  # other rows of its group, through methods that have a group-by equivalent
    UNKNOWN = 3


def get_widest_row_dependency(root: ExpressionNode) -> Dependency:
    """Return the widest dependency of any node in the tree at `root`."""
    dependency = Dependency.ROW
    pending = [root]
    while pending:
        node = pending.pop()
        if node.action is None:
            continue
        if _is_elementwise(node):
            if _has_array_operand(node):
                dependency = max(dependency, Dependency.POSITION)
            pending += node.children
            continue
        if _is_window_statistic(node):
            operand = node.args[0].args[0]
        elif _has_groupby_equivalent(node, AGGREGATE_METHODS | TRANSFORM_METHODS):
            operand = node.args[0]
        else:
            return Dependency.UNKNOWN
        if _is_scalar_per_group(operand):  # the group-by would see it repeated in every row
            return Dependency.UNKNOWN
        dependency = Dependency.GROUP
        pending.append(operand)
    return dependency


def is_causal_tree(root: ExpressionNode) -> bool:
    """Return whether the tree at `root` is known to read only the current and earlier rows."""
    pending = [root]
    while pending:
        operands = _get_causal_operands(pending.pop())
        if operands is None:
            return False
        pending += operands
    return True


def _get_causal_operands(node: ExpressionNode) -> list[ExpressionNode] | None:
    """Return the operands of `node` if it reads no later row, or else None."""
    if node.action is None or _is_elementwise(node):
        return node.children
    receiver = node.arguments[0]
    if not isinstance(receiver, ExpressionNode) or len(node.children) > 1:
        return None
    if receiver.action in WINDOW_METHODS:  # any statistic of a trailing window is causal
        is_supported = _has_groupby_equivalent(receiver, WINDOW_METHODS) and node.action != "pipe"
        return [receiver.args[0]] if is_supported and not receiver.kwargs.get("center") else None
    if node.action not in CAUSAL_TRANSFORMS or not _has_groupby_equivalent(node, TRANSFORM_METHODS):
        return None
    periods = node.args[1] if len(node.args) > 1 else node.kwargs.get("periods", 1)
    return [receiver] if periods >= 0 else None


def _combines_arguments_row_wise(node: ExpressionNode) -> bool:
    """Return whether `node` combines its arguments row by row."""
    if isinstance(node.action, np.ufunc):
        return node.action.signature is None
    return node.action in ELEMENTWISE_OPERATORS or node.action in BROADCASTING_METHODS


def _is_array_like(argument: Any) -> bool:
    return pd.api.types.is_list_like(argument) and not isinstance(argument, dict)


def _has_array_operand(node: ExpressionNode) -> bool:
    return _combines_arguments_row_wise(node) and any(map(_is_array_like, node.arguments))


def _is_dt_or_str_accessor(argument: Any) -> bool:
    is_attribute = isinstance(argument, ExpressionNode) and argument.action is getattr
    return is_attribute and argument.args[1] in ("dt", "str")


def _is_elementwise(node: ExpressionNode) -> bool:
    if _combines_arguments_row_wise(
        node
    ):  # a method such as `where` passes the whole column to a callable
        return not any(callable(value) or isinstance(value, dict) for value in node.arguments)
    receiver, *options = node.arguments
    if any(isinstance(option, ExpressionNode) for option in options):
        return False
    if node.action == "rename":  # any argument but a name would relabel the index
        return all(map(is_column_label, options))
    if _is_dt_or_str_accessor(receiver):
        member = options[0] if node.action is getattr else node.action
        has_column_wide_option = "ambiguous" in node.kwargs or "expand" in node.kwargs
        return member not in NON_ELEMENTWISE_ACCESSOR_MEMBERS and not has_column_wide_option
    return _is_dt_or_str_accessor(node) or node.action in MAPPING_METHODS


def _has_groupby_equivalent(node: ExpressionNode, methods: Mapping[str, Any]) -> bool:
    """Return whether `node` calls one of `methods`, with only the scalar options listed there."""
    max_arg_count = 2 if node.action in METHODS_WITH_POSITIONAL_OPTION else 1
    return (
        node.action in methods
        and len(node.args) <= max_arg_count
        and set(node.kwargs) <= set(methods[str(node.action)])
        and all(map(pd.api.types.is_scalar, node.arguments[1:]))
    )


def _is_window_statistic(node: ExpressionNode) -> bool:
    """Return whether `node` is like `x.rolling(3).mean()`, with a group-by equivalent."""
    if node.action not in WINDOW_STATISTICS or len(node.arguments) > 1:
        return False
    window = node.args[0]
    if not _has_groupby_equivalent(window, WINDOW_METHODS):
        return False
    length = window.args[1] if len(window.args) > 1 else window.kwargs.get("window")
    return window.action != "rolling" or isinstance(length, int)  # a duration needs the index


def _is_scalar_per_group(root: ExpressionNode) -> bool:
    """Return whether the tree at `root` reads its columns only through aggregates."""
    pending = [root]
    while pending:
        node = pending.pop()
        if node.action is None or _has_array_operand(node):
            return False
        if node.action not in AGGREGATE_METHODS:
            pending += node.children
        elif _is_window_statistic(node):
            return False
    return True


@dataclass(frozen=True)
class ExpressionEvaluator:
    """Evaluates expression trees on one frame.

    Attributes:
        index: The frame's index.
        get_series: Returns a label's column, or an array-like, aligned with the frame's rows.
        group_codes: Each row's group, or -1 for none. None treats the frame as one group.
    """

    index: pd.Index[Any]
    get_series: Callable[[Column], pd.Series[Any]]
    group_codes: CodeArray | None
    # By `id(column)`. The value also references the column, so that its ID is not reused.
    _column_cache: dict[int, tuple[Column, pd.Series[Any]]] = field(default_factory=dict)

    def evaluate(self, root: ExpressionNode) -> pd.Series[Any]:
        """Return the value of the tree at `root` in each row, computed within the row's group."""
        if self.group_codes is None or not len(self.index):
            return self._evaluate_on_rows(root, slice(None))
        if get_widest_row_dependency(root) < Dependency.UNKNOWN:
            result: pd.Series[Any] = root.evaluate_bottom_up(self._evaluate_node_with_groupby)
            return result.set_axis(self.index)
        return self._evaluate_one_group_at_a_time(root, self.group_codes)

    def evaluate_sorted(self, root: ExpressionNode, sort_keys: IntArray) -> pd.Series[Any]:
        """Evaluate `root` on the rows stably sorted by `sort_keys`, and restore the row order."""
        order = np.argsort(sort_keys, kind="stable")
        sorted_evaluator = ExpressionEvaluator(
            self.index[order],
            lambda column: self.get_series(column).take(order),
            None if self.group_codes is None else self.group_codes[order],
        )
        return self._restore_row_order(sorted_evaluator.evaluate(root), order)

    def _evaluate_one_group_at_a_time(
        self, root: ExpressionNode, group_codes: CodeArray
    ) -> pd.Series[Any]:
        codes = group_codes + 1  # the rows with code -1 form one more group
        order, bounds = argsort_by_group(codes, int(codes.max()) + 1)
        parts = [
            self._evaluate_on_rows(root, order[start:stop])
            for start, stop in pairwise(bounds)
            if stop > start
        ]
        return self._restore_row_order(pd.concat(parts, ignore_index=True), order)

    def _restore_row_order(self, values: pd.Series[Any], order: IntArray) -> pd.Series[Any]:
        return values.take(invert_permutation(order)).set_axis(self.index)

    def _get_cached_column(self, column: Column) -> pd.Series[Any]:
        """Return `column` with a default index. It is aligned once for all the groups."""
        if id(column) not in self._column_cache:
            series = self.get_series(column).reset_index(drop=True)
            self._column_cache[id(column)] = column, series
        return self._column_cache[id(column)][1]

    def _evaluate_on_rows(self, root: ExpressionNode, rows: Any) -> pd.Series[Any]:
        """Evaluate `root` as if the frame had only `rows`, which is a slice or row indices."""
        index = self.index[rows]

        def read_rows(column: Column) -> pd.Series[Any]:
            values: pd.Series[Any] = self._get_cached_column(column).iloc[rows]
            return values.set_axis(index)

        result = root.evaluate_bottom_up(
            lambda node, child_values: _evaluate_node(node, child_values, read_rows)
        )
        if isinstance(result, pd.Series):
            return align_series(result, index, root.text)
        if isinstance(result, np.ndarray | pd.api.extensions.ExtensionArray) and result.ndim == 1:
            check_length(result, len(index), root.text)
        elif not pd.api.types.is_scalar(result):
            raise TypeError(f"{root.text} must give one column, not a {type(result).__name__}")
        return pd.Series(result, index)

    def _evaluate_node_with_groupby(self, node: ExpressionNode, child_values: list[Any]) -> Any:
        """Return the value of `node` on a default index, using a group-by if it needs one."""
        if node.action is None or _is_elementwise(node):
            return _evaluate_node(node, child_values, self._get_cached_column)
        if _is_window_statistic(node):
            return node.call_action(child_values).droplevel(0).sort_index()
        (values,) = child_values
        dtype = values.dtype
        if dtype.kind in "iu" and dtype.itemsize < 8:  # unlike a Series, a group-by would overflow
            values = values.astype("int64" if isinstance(dtype, np.dtype) else "Int64")
        grouped = values.infer_objects().groupby(self.group_codes, sort=False)
        if node.action in AGGREGATE_METHODS:
            return grouped.transform(node.action, *node.args[1:], **node.kwargs)
        return node.call_action([grouped])


def _evaluate_node(
    node: ExpressionNode, child_values: list[Any], read_column: Callable[[Column], pd.Series[Any]]
) -> Any:
    """Return the value of `node`. `read_column` resolves labels and array-like operands."""
    if node.action is None:
        return read_column(node.args[0])
    if _has_array_operand(node):
        node = node.map_arguments(
            lambda argument: read_column(argument) if _is_array_like(argument) else argument
        )
    return node.call_action(child_values)
