"""An Encoding from the model file's fields."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict, replace

from downslope.design.arrays import ArrayEncoding
from downslope.design.dataset import Encoding
from downslope.results.storage import schema
from downslope.results.storage.checking import require

if TYPE_CHECKING:
    from downslope.design.formula_encoding import FormulaEncoding
    from downslope.design.labels import LabelIndex


def encoding_from(saved: schema.Encoding, width: int, targets: int, *, intercept: bool) -> Encoding:
    encoding: Encoding = ArrayEncoding(width, saved.names, saved.targets, saved.flat)
    if saved.formula is not None:
        encoding = formula_encoding(saved, saved.formula, intercept=intercept)
    require("by", saved.by is None)
    require("names", len(encoding.names) == width and saved.names in (None, encoding.names))
    require("targets", len(encoding.targets) == targets > 0 and (targets == 1 or not encoding.flat))
    return encoding


def _state(saved: schema.Encoding, label: str, size: int, shape: Any) -> schema.Polynomials | schema.Spline:
    if shape is None:
        state = saved.polynomials.get(label, schema.Polynomials(2, [], []))
        require("polynomials", len(state.centres) == len(state.spreads) == size)
        return state
    spline = saved.splines.get(label, schema.Spline([0.0, 0.0], 0, natural=False))
    knots, inner = spline.knots, size - (1 if shape.natural else shape.degree)
    require("splines", (spline.degree, spline.natural, len(knots)) == (shape.degree, shape.natural, inner + 2))
    require("knots", knots == sorted(knots) and knots[0] < knots[1] and knots[-2] < knots[-1] < knots[0] + 1e308)
    return spline


def formula_encoding(saved: schema.Encoding, formula: str, *, intercept: bool, group_count: int = 0) -> FormulaEncoding:
    """Variables go through the formula parser, with its allow-list and limits, like any other."""
    from downslope.design.formula import MAX_ORDER, MAX_WIDTH, Term
    from downslope.design.formula_encoding import FormulaEncoding
    from downslope.design.matrix import Design
    from downslope.design.plan import Levels
    from downslope.design.variables import parse_variable
    from downslope.tables.dialect import Dialect
    from downslope.tables.files.temporal_formats import PeriodKind

    def parsed(terms: list[list[str]]) -> tuple[Term, ...]:
        require("terms", len(terms) <= MAX_WIDTH and all(0 < len(term) <= MAX_ORDER for term in terms))
        return tuple(tuple(map(parse_variable, term)) for term in terms)

    require(
        "instrumented", saved.instrumented <= len(saved.terms) and bool(saved.instrumented) == bool(saved.instruments)
    )
    require("periods", all(saved.kinds.get(name) == "number" for name in saved.periods))
    kinds: dict[str, Any] = saved.kinds | {name: PeriodKind.from_unit(unit) for name, unit in saved.periods.items()}
    design = Design(
        tuple(map(parse_variable, saved.responses)),
        parsed(saved.terms),
        intercept or bool(saved.absorbed),
        kinds,
        absorbed=parsed([factor.variables for factor in saved.absorbed]),
        indexes=tuple(map(_index, saved.absorbed)),
        instrumented=saved.instrumented,
        instruments=parsed(saved.instruments),
        by=parsed([saved.by.variables])[0] if saved.by else (),
        by_index=_index(saved.by, group_count) if saved.by else None,
    )
    allowed = {"quantity": ("number", "date"), "calendar": ("date",), "text": ("text",)}
    levels, learnt = {}, {}
    for name, want in (use for variable in (*design.learning, *design.needed) for use in variable.wants):
        is_dated_period = want == "calendar" and name in saved.periods
        require("kinds", is_dated_period or saved.kinds.get(name) in allowed.get(want, ("number", "date", "text")))
    for variable in design.learning:
        if design.is_category(variable):
            own = saved.levels.get(variable.source, schema.Levels([], 0, []))
            require("levels", own.baseline < len(own.values) and len(own.rows) in (0, len(own.values)))
            require("unlisted", max(own.unlisted, default=0) < len(own.values))
            levels[variable.source] = Levels(tuple(own.values), own.baseline, tuple(own.rows), unlisted=own.unlisted)
        for use in variable.bases():
            learnt[use.label] = use.basis.restored(asdict(_state(saved, use.label, use.size, use.shape)))
    options = asdict(saved.dialect or schema.Dialect())
    if options["na_missing"] is None:
        options["na_missing"] = tuple(name for name, kind in saved.kinds.items() if kind == "text")
    dialect = Dialect(tuple(options.pop("missing")), units=tuple(options.pop("units")), **options)
    cluster = (saved.cluster,) if isinstance(saved.cluster, str) else tuple(saved.cluster or ())
    return FormulaEncoding(replace(design, levels=levels, learnt=learnt), formula, saved.weights, cluster, dialect)


def _index(saved: schema.Absorbed, max_unlisted_count: int = 1) -> LabelIndex:
    import polars as pl

    from downslope.design.labels import LabelIndex

    require("labels", len(saved.labels) == len(saved.variables) and len(set(map(len, saved.labels))) == 1)
    require("labels", all(len(set(map(type, column))) == 1 for column in saved.labels))
    require("labels", len(set(zip(*saved.labels))) == len(saved.labels[0]))
    require("unlisted", saved.unlisted <= max_unlisted_count)
    nulls = [None] * saved.unlisted  # appending them in Polars would start its threads, which a later fork cannot use
    labels = pl.DataFrame([pl.Series(str(k), column + nulls, strict=False) for k, column in enumerate(saved.labels)])
    require("labels", all(column.null_count() == saved.unlisted for column in labels))
    return LabelIndex(labels)
