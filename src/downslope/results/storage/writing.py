"""A Fitted as the model file's fields."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from downslope.design.arrays import ArrayEncoding
from downslope.design.dataset import Encoding
from downslope.estimators.estimate import Estimate, Selection, Unavailable, required
from downslope.inference.robust import Sandwich
from downslope.inference.scores import Scores
from downslope.linalg.factor import Factor
from downslope.linalg.losses import Huber
from downslope.linalg.matrices import Array
from downslope.linalg.moments import Mass
from downslope.linalg.path import Path
from downslope.linalg.penalty import Scaled
from downslope.linalg.robust.own_loss import OwnLoss
from downslope.linalg.system import System
from downslope.linalg.updates import DecayMoments
from downslope.results.fitted import Fitted
from downslope.results.storage import schema
from downslope.results.storage.redaction import redact_fit


def model_file(fitted: Fitted, *, predict_only: bool) -> schema.ModelFile:
    """Its arrays are still NumPy's."""
    fitted = redact_fit(fitted, predict_only=predict_only)
    estimate, sampling = fitted.estimate, fitted.sampling
    return schema.ModelFile(
        format=schema.FORMAT,
        version=schema.VERSION,
        encoding=encoding_fields(fitted.encoding),
        sandwich=_sandwich(fitted.sandwich, estimate) if fitted.sandwich else None,
        decay=_write_decay(fitted.decay) if fitted.decay else None,
        options=schema.Options(
            float(estimate.l2), sampling.weighted, sampling.clustered, isinstance(estimate.l2, Scaled), sampling.faded
        ),
        split=_copy(schema.Split, sampling.holdout) if sampling.holdout else None,
        holdout=_scores(fitted.held_out) if fitted.held_out else None,
        source=_copy(schema.Source, fitted.provenance),
        **_estimate_fields(estimate),
    )


def _estimate_fields(estimate: Estimate) -> dict[str, Any]:
    system, curvature, history = estimate.any_system, estimate.curvature, estimate.history
    parts = {"system": estimate.system, "curvature": curvature, "mergeable": estimate.mergeable, "history": history}
    factor = estimate.mergeable if isinstance(system, Unavailable) else system.factor
    return {
        "converged": estimate.converged,
        "has_intercept": estimate.intercept,
        "coef": estimate.line.coef.T,
        "intercept": estimate.line.intercept,
        "rmse": estimate.line.residual,
        "spread": estimate.spread,
        "mass": _copy(schema.Mass, estimate.mass.recentre()),
        "factor": None if isinstance(factor, Unavailable) else _factor(factor, estimate.mass),
        "selection": estimate.selection and _selection(estimate.selection),
        "path": None if isinstance(estimate.path, Unavailable) else _path(estimate.path),
        "system": None if isinstance(system, Unavailable) else _system(system),
        "history": None if isinstance(history, Unavailable) else _copy(schema.History, history),
        "rank": estimate.rank,
        "aliased": np.flatnonzero(estimate.aliased),
        "dependences": estimate.dependences and _copy(schema.Dependences, estimate.dependences, turned="by_level"),
        "loss": estimate.line.loss and _loss(estimate.line.loss),
        "effects": estimate.line.effects and _copy(schema.Effects, estimate.line.effects, turned="values"),
        "instrument_tests": _copy(schema.InstrumentTests, tests) if (tests := estimate.instrument_tests) else None,
        "score_size": None if isinstance(curvature, Unavailable) else curvature.residual,
        "description": _copy(schema.Description, estimate.description),
        "unavailable": {name: part.reason for name, part in parts.items() if isinstance(part, Unavailable)},
    }


def _copy[Record: Struct](record: type[Record], source: object, turned: str = "") -> Record:
    """The fields that the schema declares, and no others. The tall array `turned` is written by its columns."""
    values = {name: getattr(source, name) for name in record.__struct_fields__}
    return record(*(value.T if name == turned and value is not None else value for name, value in values.items()))


def _factor(factor: Factor, model_mass: Mass | None) -> schema.Factor:
    saved = _copy(schema.Factor, factor := factor.triangular())
    saved.root = _triangle(factor.root)
    saved.mass = None if factor.mass is model_mass else _copy(schema.Mass, factor.mass.recentre())
    return saved


def _write_decay(decay: DecayMoments) -> schema.Decay:
    second, third = (_factor(factor, None) for factor in decay.factors)
    return schema.Decay(float(decay.latest), (float(decay.sums[0]), float(decay.sums[1])), (second, third))


def packed(values: Array) -> bytes:
    return values.astype("<f8").tobytes()


def _triangle(matrix: Array) -> schema.Triangle:
    return schema.Triangle(len(matrix), packed(matrix[~np.tri(len(matrix), matrix.shape[1], -1, bool)]))


def _system(system: System) -> schema.System:
    order, signs = system.order or [], system.signs() if system.penalty is None else np.empty(0)
    changed = {"whitener": None, "white_coef": system.white_coef, "order": order, "signs": signs}
    return _copy(schema.System, SimpleNamespace(**vars(system) | changed))


def _sandwich(sandwich: Sandwich, estimate: Estimate) -> schema.Sandwich:
    """`sandwich.blind` holds whitened input rows, so the file has the coefficients that depend on them instead."""
    blind_coef = None
    if len(sandwich.blind):
        whitener = required(estimate.curvature, "standard errors").system.whitener
        slopes, constant = np.split(sandwich.blind, [whitener.shape[1]], axis=1)
        blind_coef = np.hstack([slopes @ whitener.T, constant])
    changed = {"cov": list(map(_triangle, sandwich.cov)), "blind_coef": blind_coef}
    return _copy(schema.Sandwich, SimpleNamespace(**asdict(sandwich) | changed))


def _loss(own: OwnLoss) -> schema.Loss:
    if isinstance(own.loss, Huber):
        return schema.Loss("huber", own.loss.k, own.scale.tolist())
    return schema.Loss("quantile", own.loss.q, own.scale.tolist())


def _selection(selection: Selection) -> schema.Selection:
    l1, limits = selection
    ends: list[Any] = [end.tolist() if np.isfinite(end).any() else [] for end in (limits.low, limits.high)]
    return schema.Selection(float(l1), isinstance(l1, Scaled), ends[0], ends[1], np.flatnonzero(limits.exempt).tolist())


def _path(path: Path) -> schema.Path:
    places = np.flatnonzero(path.coef)
    return _copy(schema.Path, SimpleNamespace(**path._asdict() | {"places": places, "coef": path.coef.ravel()[places]}))


def _scores(scores: Scores) -> schema.Scores:
    measures = {name: np.atleast_1d(getattr(scores, name)).tolist() for name in schema.MEASURES}
    loss = None if scores.loss is None else np.atleast_1d(scores.loss).tolist()
    return schema.Scores(scores.n, **measures, skipped=scores.skipped, loss=loss)


def _bases[Record: Struct](record: type[Record], learnt: Mapping[str, object]) -> dict[str, Record]:
    """Those whose state is this record."""
    last = record.__struct_fields__[-1]
    return {label: _copy(record, basis) for label, basis in learnt.items() if hasattr(basis, last)}


def encoding_fields(encoding: Encoding) -> schema.Encoding:
    if isinstance(encoding, ArrayEncoding):
        return schema.Encoding(None, encoding.given_names, encoding.targets, encoding.flat)
    from downslope.design.formula_encoding import FormulaEncoding
    from downslope.tables.files.temporal_formats import PeriodKind

    assert isinstance(encoding, FormulaEncoding)
    kinds: Mapping[str, str] = encoding.design.kinds
    design, dialect = encoding.design, _copy(schema.Dialect, encoding.dialect)
    dialect.missing = list(map(str, dialect.missing))
    indexed = [
        schema.Absorbed(
            [variable.source for variable in factor],
            [column.to_list()[: index.listed_count] for column in index.labels],
            len(index) - index.listed_count,
        )
        for factor, index in design.indexed()
    ]
    return schema.Encoding(
        encoding.formula,
        encoding.names,
        responses=[variable.source for variable in design.responses],
        terms=[[variable.source for variable in term] for term in design.terms],
        kinds={name: cast(Any, str(kind)) for name, kind in kinds.items()},
        periods={name: cast(Any, kind.unit) for name, kind in kinds.items() if isinstance(kind, PeriodKind)},
        levels={source: _copy(schema.Levels, levels) for source, levels in design.levels.items()},
        polynomials=_bases(schema.Polynomials, design.learnt),
        splines=_bases(schema.Spline, design.learnt),
        weights=encoding.weights,
        cluster=encoding.cluster[0] if len(encoding.cluster) == 1 else list(encoding.cluster) or None,
        dialect=dialect,
        absorbed=indexed[: len(design.absorbed)],
        by=indexed[-1] if design.by else None,
        instrumented=design.instrumented,
        instruments=[[variable.source for variable in term] for term in design.instruments],
    )
