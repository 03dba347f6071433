"""A Fitted from the model file's fields. The schema has checked their types; this checks that they agree."""

import math

import numpy as np
from msgspec.structs import replace

from downslope.descent.history import History, Steps
from downslope.design.dataset import Encoding, Provenance
from downslope.design.split import Holdout
from downslope.estimators.estimate import (
    NO_INSTRUMENTS,
    NO_PATH,
    Curvature,
    Description,
    Estimate,
    InstrumentTests,
    Selection,
    Unavailable,
    required,
)
from downslope.inference.robust import Sandwich
from downslope.inference.scores import Scores, per_target
from downslope.linalg import system as systems
from downslope.linalg.dependence import Dependences
from downslope.linalg.effects import Effects
from downslope.linalg.factor import Factor
from downslope.linalg.lasso.costs import Limits
from downslope.linalg.losses import Huber, Quantile
from downslope.linalg.matrices import Array
from downslope.linalg.moments import Mass
from downslope.linalg.path import Path
from downslope.linalg.penalty import Scaled
from downslope.linalg.refinement import Line
from downslope.linalg.robust.own_loss import OwnLoss
from downslope.linalg.system import System
from downslope.linalg.updates import DecayMoments
from downslope.results.fitted import Fitted, Sampling
from downslope.results.storage import schema
from downslope.results.storage.checking import array, require, triangle
from downslope.results.storage.encodings import encoding_from


def read_model(file: schema.ModelFile) -> Fitted:
    fitted = fitted_from(file, estimate := estimate_from(file))
    require("sandwich", fitted.sandwich is None or len(fitted.sandwich.blind) == len(fitted.sandwich.blind_rows))
    if (saved := file.decay) is None:
        require("decay", not (file.options.faded and estimate.curvature))
        return fitted
    require("decay", file.options.faded and not file.sandwich and all(factor.mass for factor in saved.factors))
    factors = tuple(_read_factor(file, factor, estimate.mass) for factor in saved.factors)
    return replace(fitted, decay=DecayMoments(saved.latest, saved.sums, factors))


def fitted_from(file: schema.Body, estimate: Estimate) -> Fitted:
    width, targets = estimate.line.coef.shape
    encoding = encoding_from(file.encoding, width, targets, intercept=file.has_intercept)
    roles, effects, tests = encoding.roles(), estimate.line.effects, estimate.instrument_tests
    require("effects", roles.levels == (() if effects is None else tuple(np.diff(effects.edges))))
    require("instrument_tests", len(roles.instrumented) == (0 if isinstance(tests, Unavailable) else len(tests.df) - 2))
    holdout = Holdout(file.split.fraction, file.split.seed, file.split.first_row) if file.split else None
    return Fitted(
        estimate,
        encoding,
        provenance_of(file.source),
        Sampling(file.options.weighted, file.options.clustered, holdout, file.options.faded),
        _sandwich(file.sandwich, estimate) if file.sandwich else None,
        _scores(file.holdout, encoding) if file.holdout else None,
    )


def estimate_from(file: schema.ModelFile) -> Estimate:
    line, mass, spread = line_of(file)
    (width, targets), system, history = line.coef.shape, system_of(file, mass), history_of(file)
    lacks: dict[str, Unavailable] = {name: Unavailable(reason) for name, reason in file.unavailable.items()}
    factor = system.factor if system else _factor(file, mass)
    require("unavailable", (history or "history" in lacks) and (system or {"system", "curvature"} <= set(lacks)))
    require("unavailable", factor or "mergeable" in lacks)
    require("aliased", max(file.aliased, default=-1) < width)
    curvature: Curvature | Unavailable | None = lacks.get("curvature")
    if (own := file.loss) is not None:
        line.loss = OwnLoss(
            (Huber if own.kind == "huber" else Quantile)(own.setting), array("loss", own.scale, targets)
        )
    line.effects = effects = None if file.effects is None else _effects(file.effects, file.encoding, targets)
    if system and curvature is None:
        require(
            "rank", len(system.white_coef) + file.has_intercept + (effects.rank if effects else 0) == file.rank < mass.n
        )
        curvature = Curvature(system, array("score_size", file.score_size, targets))
    assert curvature is not None
    dependences = None
    if saved := file.dependences:
        by_level = array("by_level", saved.by_level, None, len(effects.rows)).T.copy() if effects else None
        directions = array("directions", saved.directions, width, None if by_level is None else by_level.shape[1])
        dependences = Dependences(array("centre", saved.centre, width), directions, by_level)
    return Estimate(
        line=line,
        mass=mass,
        intercept=file.has_intercept,
        spread=spread,
        rank=file.rank,
        aliased=np.isin(np.arange(width), file.aliased),
        l2=l2_of(file.options),
        dependences=dependences,
        system=system if system and "system" not in lacks else lacks["system"],
        curvature=curvature,
        mergeable=factor if factor and "mergeable" not in lacks else lacks["mergeable"],
        selection=None if file.selection is None else _selection(file.selection, width),
        path=NO_PATH if file.path is None else _path(file.path, targets, width),
        instrument_tests=NO_INSTRUMENTS if file.instrument_tests is None else _tests(file.instrument_tests, targets),
        history=history or lacks["history"],
        converged=file.converged,
        describe=_description(file.description, targets).of,
    )


def provenance_of(saved: schema.Source) -> Provenance:
    return Provenance(saved.name, (), tuple(saved.notes), saved.n_dropped, saved.missing)


def l2_of(saved: schema.Options) -> float:
    return Scaled(saved.l2) if saved.l2_is_scaled else saved.l2


def _effects(saved: schema.Effects, encoding: schema.Encoding, targets: int) -> Effects:
    edges = np.cumsum([0, *(max(map(len, factor.labels), default=0) + factor.unlisted for factor in encoding.absorbed)])
    require("effects", len(saved.rows) == edges[-1] > 0)
    values, average = array("effects", saved.values, targets, edges[-1]), array("average", saved.average, targets)
    return Effects(edges, values.T.copy(), np.array(saved.rows), average, saved.rank, saved.singles)


def _tests(saved: schema.InstrumentTests, targets: int) -> InstrumentTests:
    df = array("instrument_tests", saved.df, None, 2).astype(np.int64)
    return InstrumentTests(array("instrument_tests", saved.statistics, len(df), targets), df)


def _selection(saved: schema.Selection, width: int) -> Selection:
    limits = Limits.none(width)
    for end, values in ((limits.low, saved.low), (limits.high, saved.high)):
        end[:] = np.where(np.isnan(given := array("bounds", values or end, width)), end, given)
    require("selection", max(saved.exempt, default=-1) < width and (limits.low <= limits.high).all())
    limits.exempt[saved.exempt] = True
    return Selection(Scaled(saved.l1) if saved.l1_is_scaled else saved.l1, limits)


def _path(saved: schema.Path, targets: int, width: int) -> Path:
    count = len(saved.penalties)
    coef = np.zeros((count, targets, width))
    require("path", max(saved.places, default=-1) < coef.size and saved.chosen < count)
    coef.ravel()[saved.places] = array("path", saved.coef, len(saved.places))
    errors = array("path", saved.mse, count), array("path", saved.mse_se, count)
    return Path(
        saved.kind,
        np.array(saved.penalties),
        True,
        coef,
        array("path", saved.intercept, count, targets),
        *errors,
        saved.chosen,
    )


def _description(saved: schema.Description, targets: int) -> Description:
    statistics = {name: array(name, values, targets) for name, values in saved.statistics.items()}
    perfect = array("perfect", saved.perfect, targets) != 0
    return Description(saved.label, tuple(saved.about), statistics, tuple(saved.notes), perfect)


def line_of(file: schema.Body) -> tuple[Line, Mass, Array]:
    """With the rows' mass and the targets' spread."""
    coef = array("coef", file.coef, None, None).T
    width, targets = coef.shape
    line = Line(coef, array("intercept", file.intercept, targets), array("rmse", file.rmse, targets))
    return line, _mass(file.mass, width + targets), array("spread", file.spread, targets)


def _mass(saved: schema.Mass, size: int) -> Mass:
    origin, offset = (array("mass", values, size) for values in (saved.origin, saved.offset))
    return Mass(saved.n, saved.weight, saved.log_weight, origin, offset)


def _factor(file: schema.Body, mass: Mass) -> Factor | None:
    return None if file.factor is None else _read_factor(file, file.factor, mass)


def _read_factor(file: schema.Body, saved: schema.Factor, mass: Mass) -> Factor:
    targets = len(file.intercept)
    root = triangle("root", saved.root, len(mass.origin) - targets)
    projection, residual = (
        array("projection", saved.projection, len(root), targets),
        array("residual", saved.residual, targets),
    )
    return Factor(
        _mass(saved.mass, len(mass.origin)) if saved.mass else mass, file.has_intercept, root, projection, residual
    )


def system_of(file: schema.Body, mass: Mass) -> System | None:
    if (saved := file.system) is None or (factor := _factor(file, mass)) is None:
        return None
    width, targets = factor.root.shape[1], len(file.intercept)
    penalty = None if saved.penalty is None else array("penalty", saved.penalty, width)
    kept = array("kept", saved.kept, width) != 0
    white_coef = array("white_coef", saved.white_coef, None if file.options.l2 else int(kept.sum()), targets)
    require("order", sorted(saved.order) in ([], list(range(width))))
    if penalty is not None and saved.whitener is None:
        return systems.system_of(factor, penalty)
    if saved.whitener is None:
        require("kept", len(white_coef) <= len(factor.root) and (not kept.all() or factor.root.diagonal().all()))
        made = systems.system_keeping(factor, kept, saved.order or None)
        require("kept", (made.kept == kept).all())
        whitener = made.whitener * (made.signs() * array("signs", saved.signs, len(white_coef)))
    else:
        whitener = array("whitener", saved.whitener, width, len(white_coef))
    return System(factor, penalty, kept, whitener, white_coef, array("scale", saved.scale, width), saved.order or None)


def history_of(file: schema.Body) -> History | None:
    if (saved := file.history) is None:
        return None
    count, (targets, width) = len(saved.loss), np.shape(file.coef)
    require("kept_epoch", saved.kept_epoch < count)
    return History(
        array("loss", saved.loss, count),
        None if saved.holdout_loss is None else array("holdout_loss", saved.holdout_loss, count),
        None if saved.coef is None else array("history.coef", saved.coef, count, targets, width),
        None if saved.intercept is None else array("history.intercept", saved.intercept, count, targets),
        saved.converged,
        saved.kept_epoch,
        math.nan if saved.distance is None else saved.distance,
        saved.optimum,
        saved.reduction,
        None if saved.steps is None else _steps(saved.steps, targets, width),
    )


def _steps(saved: schema.Steps, targets: int, width: int) -> Steps:
    count = len(saved.loss)
    coef, intercept = array("steps", saved.coef, count, targets, width), array("steps", saved.intercept, count, targets)
    return Steps(array("steps", saved.loss, count), coef, intercept)


def _sandwich(saved: schema.Sandwich, estimate: Estimate) -> Sandwich:
    effects = estimate.line.effects
    size, targets = estimate.rank - (effects.rank if effects else 0), len(estimate.spread)
    require("sandwich", estimate.curvature and (saved.kind != "cluster" or saved.count > 1))
    system = required(estimate.curvature, "standard errors").system
    width, root = len(system.kept), system.factor.root
    blind = array("blind_coef", saved.blind_coef or [], None, width + estimate.intercept)
    if len(blind):
        blind[:, : len(system.white_coef)] = blind[:, :width] @ root.T @ (root @ system.whitener)
    blind = np.delete(blind, slice(len(system.white_coef), width), axis=1)
    halves = [triangle("cov", own, size) for own in saved.cov]
    require("cov", [len(half) for half in halves] == [size] * targets)
    cov = np.triu(halves) + np.triu(halves, 1).mT
    return Sandwich(saved.kind, saved.count, cov, blind, saved.blind_rows, tuple(saved.ways))


def _scores(saved: schema.Scores, encoding: Encoding) -> Scores:
    arrays = {name: array(name, getattr(saved, name), len(encoding.targets)) for name in schema.MEASURES}
    measures = {name: per_target(values, flat=encoding.flat) for name, values in arrays.items()}
    loss = saved.loss and per_target(array("loss", saved.loss, len(encoding.targets)), flat=encoding.flat)
    return Scores(saved.n, **measures, skipped=saved.skipped, loss=loss)
