"""Whether Polars guarantees the row order of a query.

The optimized plan is checked against allow-lists of nodes and expressions, so an unknown operation is rejected.
The plan comes from the node visitor that Polars provides for external engines. Where that cannot represent an
expression, such as a Python function, the plan's text is searched for the expressions that have no defined order.
"""

import re
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import polars as pl

from downslope.tables.query_keys import KeyRole, has_unique_keys

# Permuting the input rows permutes the result, or leaves an aggregate unchanged.
_ORDER_INDEPENDENT = frozenset(
    """
    Alias BinaryExpr Cast Column Len Literal Ternary Window.groups_to_rows StringFunction StructFunction
    TemporalFunction BooleanFunction ListFunction ArrayFunction BitwiseFunction StructEval StructField
    repeat_by to_physical hist approx_n_unique
    abs arccos arccosh arcsin arcsinh arctan arctanh as_struct atan2 cbrt ceil clip coalesce cos cosh cot cut degrees
    dynamic_pred erf erfc exp fill_null floor fused hash log log1p max_horizontal mean_horizontal min_horizontal
    negate pow qcut radians repeat replace replace_strict round round_sig_figs set_sorted sign sin sinh sqrt
    sum_horizontal tan tanh truncate x_log_y rank.average rank.dense rank.max rank.min
    corr count entropy item kurtosis max mean median min n_unique null_count product quantile skew std sum var
    """.split()  # noqa: SIM905
)
# Deterministic only if the input order is.
_ORDER_DEPENDENT = frozenset(
    """
    Explode Filter Gather Rolling Slice Sort SortBy.stable Literal.Series EwmFunction RangeFunction RollingFunction
    RollingFunctionBy BooleanFunction.IsFirstDistinct BooleanFunction.IsLastDistinct BooleanFunction.IsSorted
    StringFunction.ConcatVertical concat cum_count cum_max cum_min cum_prod cum_sum diff drop_nans drop_nulls
    fill_null_with_strategy first gather_every implode interpolate interpolate_by last pct_change peak_max peak_min
    rank.ordinal reverse rle_id shift shift_and_fill arg_max arg_min arg_sort arg_unique argwhere extend_constant
    index_of max_by min_by reshape rle search_sorted unique_counts Window.join unique.stable mode.stable
    shuffle.seeded sample.seeded ListFunction.Sample.seeded
    """.split()  # noqa: SIM905
)
# Members of those families that are not deterministic.
_RANDOM = ("RollingFunction.Rank.random", "RollingFunctionBy.RankBy.random", "ListFunction.Sample")
# These give the same values in any order, which the consumers do not observe.
_UNORDERED_PRODUCERS = frozenset(("unique", "mode", "top_k"))
_UNORDERED_CONSUMERS = frozenset("Sort count max mean median min n_unique quantile std sum var".split())  # noqa: SIM905
_UNORDERED_TEXT = re.compile(
    r"\.(shuffle|sample|sample_n|sample_fraction|unique|mode|top_k|top_k_by|sort_by|value_counts)\("
)
_OPAQUE = "Opaque"
_OPERAND_FIELDS = {
    "Agg": ("arguments",),
    "BinaryExpr": ("left", "right"),
    "Filter": ("input", "by"),
    "Function": ("input",),
    "Gather": ("expr", "idx"),
    "Rolling": ("function", "index_column"),
    "Slice": ("input", "offset", "length"),
    "SortBy": ("expr", "by"),
    "StructEval": ("expr", "evaluation"),
    "Ternary": ("predicate", "truthy", "falsy"),
    "Window": ("function", "partition_by", "order_by"),
} | dict.fromkeys(("Alias", "Cast", "Explode", "Sort"), ("expr",))
_ORDER_PRESERVING_NODES = frozenset(
    """
    Cache DataFrameScan Filter HStack Reduce Scan Select SimpleProjection
    explode fast_count hint hint_sorted rechunk unnest
    """.split()  # noqa: SIM905
)


class Variation(IntEnum):
    """What can differ between two evaluations."""

    NOTHING = 0
    ORDER = 1
    ROWS = 2


class Guarantee(NamedTuple):
    variation: Variation = Variation.NOTHING
    cause: str = ""

    def reorder(self, cause: str) -> Guarantee:
        """Return the guarantee after an operation that emits its rows in arbitrary order."""
        return self if self.variation == Variation.ROWS else Guarantee(Variation.ORDER, cause)

    def use_order(self) -> Guarantee:
        """Return the guarantee after an operation whose result depends on row positions."""
        return Guarantee(Variation.ROWS, self.cause) if self.variation else self


def find_order_hazard(query: pl.LazyFrame) -> str | None:
    """Return the operation after which the row order is not guaranteed, or None if there is none."""
    try:
        analysis = _PlanAnalysis(query)
        return analysis.check_node(analysis.root).cause or None
    except (Exception, pl.exceptions.PanicException) as error:  # the visitor is not a stable API
        return f"an operation that cannot be inspected ({str(error).strip().partition('\n')[0][:200]})"


class _PlanAnalysis:
    def __init__(self, query: pl.LazyFrame) -> None:
        self._query, self._visitor = query, query._ldf.visit()
        self.root = self._visitor.get_node()
        self._checked: dict[int, Guarantee] = {}

    def check_node(self, node_id: int) -> Guarantee:
        if node_id not in self._checked:
            self._checked[node_id] = self._analyze_node(node_id)
        return self._checked[node_id]

    def _view_node(self, node_id: int) -> Any:
        """Return None for a scan that the visitor cannot represent, as of an Arrow file or of bytes."""
        self._visitor.set_node(node_id)
        try:
            return self._visitor.view_current_node()
        except NotImplementedError:
            if self._visitor.get_inputs():
                raise
            return None

    def _view_expression(self, expression_id: int) -> Any:
        """Return None for one that the visitor cannot represent, as a Python function or a date after the year 9999."""
        try:
            return self._visitor.view_expression(expression_id)
        except NotImplementedError, ValueError, OverflowError:
            return None

    @cached_property
    def _opaque_operation(self) -> str:
        """The operation that stands for any expression whose operands are hidden."""
        match = _UNORDERED_TEXT.search(self._query.explain())
        return match[1] if match else _OPAQUE

    def _analyze_node(self, node_id: int) -> Guarantee:
        node = self._view_node(node_id)
        expressions = self._visitor.get_exprs()
        inputs = [self.check_node(input_id) for input_id in self._visitor.get_inputs()]
        guarantee = max(inputs, default=Guarantee())
        for name in self._list_operations([expression.node for expression in expressions]):
            family = "" if name in _RANDOM else name.partition(".")[0]
            if name == _OPAQUE or name in _ORDER_DEPENDENT or family in _ORDER_DEPENDENT:
                guarantee = guarantee.use_order()
            elif name not in _ORDER_INDEPENDENT and family not in _ORDER_INDEPENDENT:
                return Guarantee(Variation.ROWS, f"the expression {name}")
        if guarantee.variation == Variation.ROWS or node is None:
            return guarantee
        guarantee, fused_slice = self._apply_node(node, guarantee, inputs)
        return guarantee if fused_slice is None else guarantee.use_order()

    def _apply_node(self, node: Any, guarantee: Guarantee, inputs: list[Guarantee]) -> tuple[Guarantee, object]:
        """Return the guarantee of the node's output, and any slice that the optimizer has fused into the node."""
        match node.function[0] if (kind := type(node).__name__) == "MapFunction" else kind:
            case name if name in _ORDER_PRESERVING_NODES:
                return guarantee, None
            case "Slice" | "HConcat" | "Gather" | "row_index":
                return guarantee.use_order(), None
            case "Sort":
                return self._check_sort(node, guarantee), node.slice
            case "Join":
                return self._check_join(node, *inputs), node.options[2]
            case "Union":
                return guarantee if node.maintain_order else guarantee.reorder("a union"), node.slice
            case "GroupBy":
                if node.options.dynamic is not None or node.options.rolling is not None:
                    guarantee = guarantee.use_order()
                if not node.maintain_order:
                    guarantee = guarantee.reorder("group_by without maintain_order=True")
                return guarantee, node.options.slice
            case "Distinct":
                keep, subset, maintain_order, fused_slice = node.options
                if subset is not None and keep == "any" and not maintain_order:  # with it, Polars keeps the first
                    if not has_unique_keys(self._query, "distinct", subset):
                        return Guarantee(Variation.ROWS, 'unique with keep="any", or on unordered rows'), None
                elif subset is not None and keep != "none":
                    guarantee = guarantee.use_order()
                if not maintain_order:
                    guarantee = guarantee.reorder("unique without maintain_order=True")
                return guarantee, fused_slice
            case "MergeSorted" if node.maintain_order:
                return guarantee.use_order(), None
            case "PythonScan" if node.options[2] == "pyarrow":
                return guarantee, None
            case "PythonScan" | "MergeSorted" | "unpivot" as name:
                return guarantee.reorder(f"the operation {name}"), None
            case name:
                return Guarantee(Variation.ROWS, f"the operation {name}"), None

    def _check_sort(self, node: Any, guarantee: Guarantee) -> Guarantee:
        is_stable = node.sort_options[0]
        self._visitor.set_node(node.input)
        plain_keys = _get_names(list(filter(self._is_plain_column, node.by_column)))
        if self._visitor.get_schema().keys() <= set(plain_keys):  # rows that tie are identical
            return Guarantee()
        if (is_stable and not guarantee.variation) or self._has_unique_keys("sort", node.input, node.by_column):
            return Guarantee()
        if guarantee.variation:
            return guarantee
        return guarantee.reorder("a sort or top_k on keys that can tie, without sort(..., maintain_order=True)")

    def _check_join(self, node: Any, left: Guarantee, right: Guarantee) -> Guarantee:
        how, maintain_order, both = node.options[0], node.options[5], max(left, right)
        if isinstance(how, tuple) and how[0] == "AsOf":
            return both.use_order()
        if maintain_order in ("left_right", "right_left") and not both.variation:
            return both
        # The order of one input is enough if each of its rows has at most one match.
        if maintain_order.startswith("left") and how in ("Inner", "Left", "Semi", "Anti"):
            if how in ("Semi", "Anti") or self._has_unique_keys("right", node.input_right, node.right_on):
                return left
        elif maintain_order.startswith("right") and how in ("Inner", "Right"):  # noqa: SIM102
            if self._has_unique_keys("left", node.input_left, node.left_on):
                return right
        return both.reorder('a join without maintain_order="left_right"')

    def _has_unique_keys(self, role: KeyRole, input_id: int, keys: list[Any]) -> bool:
        """Keys that are columns of an in-memory source are checked there, since serializing the query copies it."""
        names, is_subset = _get_names(keys), False
        are_unchanged = all(map(self._is_plain_column, keys))
        while are_unchanged:  # each step descends one node
            kind = type(node := self._view_node(input_id)).__name__
            if kind == "DataFrameScan":
                is_unique = pl.DataFrame._from_pydf(node.df).n_unique(list(dict.fromkeys(names))) == node.df.height()
                if is_unique or not is_subset:
                    return is_unique
            if kind not in ("SimpleProjection", "Select", "HStack", "Cache", "Filter", "Slice"):
                break
            outputs = self._visitor.get_exprs() if kind in ("Select", "HStack") else []
            are_unchanged = all(self._is_plain_column(output) for output in outputs if output.output_name in names)
            input_id, is_subset = self._visitor.get_inputs()[0], is_subset or kind in ("Filter", "Slice")
        return has_unique_keys(self._query, role, names)

    def _is_plain_column(self, expression: Any) -> bool:
        node = self._view_expression(expression.node)
        return type(node).__name__ == "Column" and node.name == expression.output_name

    def _list_operations(self, expression_ids: list[int]) -> list[str]:
        """Return the name of each operation in these expression trees."""
        names, pending = [], [(expression_id, "") for expression_id in expression_ids]
        while pending:
            expression_id, consumer = pending.pop()
            if (expression := self._view_expression(expression_id)) is None:
                names.append(self._opaque_operation)
                continue
            name = _get_operation_name(expression)
            is_reduced = name in _UNORDERED_PRODUCERS and consumer in _UNORDERED_CONSUMERS
            if not (is_reduced or (name, consumer) == ("mode", "first")):  # one value cannot reorder rows
                names.append(name)
            for field in _OPERAND_FIELDS.get(type(expression).__name__, ()):
                operands: Any = getattr(expression, field)
                operands = operands if isinstance(operands, list) else [operands] * (operands is not None)
                pending += [(operand if isinstance(operand, int) else operand.node, name) for operand in operands]
        return names


def _get_names(expressions: list[Any]) -> list[str]:
    return [expression.output_name for expression in expressions]


def _get_operation_name(expression: Any) -> str:
    """Return a name as in the allow-lists, with any option that affects determinism after a dot."""
    match type(expression).__name__:
        case "Agg":
            return expression.name
        case "Function":
            data = expression.function_data
            function, *options = data if isinstance(data, tuple) else (data,)
            return str(function) + _get_option_suffix(str(function), options)
        case "Window":
            return f"Window.{expression.options.kind}"
        case "SortBy" if expression.sort_options[0]:
            return "SortBy.stable"
        case "Literal" if type(expression.value).__name__.endswith("Series"):
            return "Literal.Series"
        case name:
            return name


def _get_option_suffix(function: str, options: list[Any]) -> str:
    match function:
        case "rank":
            return f".{options[0]}"
        case "unique" | "mode" if options[0]:
            return ".stable"
        case "shuffle" | "sample" | "ListFunction.Sample" if options[-1] is not None:
            return ".seeded"
        case "RollingFunction.Rank" | "RollingFunctionBy.RankBy" if "random" in str(options):
            return ".random"
    return ""
