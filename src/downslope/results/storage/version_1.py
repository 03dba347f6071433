"""The migration from version 1, which knew only the squared loss and kept no description of the fit."""

from dataclasses import replace
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace as changed

from downslope.estimators.estimate import NO_DESCENT
from downslope.estimators.squared_loss import with_factor, without_factor
from downslope.estimators.wide_sparse import TOO_WIDE
from downslope.linalg.exact import Solution
from downslope.linalg.penalty import Scaled
from downslope.results.fitted import Fitted
from downslope.results.storage import schema
from downslope.results.storage.reading import fitted_from, history_of, line_of, system_of
from downslope.results.storage.version_2 import Sandwich, restore_sandwich


class Encoding(schema.Encoding):
    missing: tuple[str, ...] = ()


class Options(schema.Options):
    l2_was_chosen: bool = False


class Solver(Struct):
    learning_rate: schema.Positive | None = None
    batch_size: schema.Count | None = None
    reduction: Literal["mean", "sum"] = "mean"


class ModelFile(schema.Body, kw_only=True):
    encoding: Encoding
    options: Options
    sandwich: Sandwich | None
    solver: Solver | None
    remarks: list[str]


def migrated(file: ModelFile) -> Fitted:
    (line, mass, spread), solver, chosen = line_of(file), file.solver or Solver(), file.options.l2_was_chosen
    l2, remarks = Scaled(file.options.l2) if chosen else file.options.l2, tuple(file.remarks)
    saved_history = history_of(file)
    history = replace(saved_history, reduction=solver.reduction) if saved_history else NO_DESCENT
    if system := system_of(file, mass):
        estimate = with_factor(
            Solution(line, system, spread),
            l2,
            chosen=chosen,
            history=history,
            remarks=remarks,
            rate=solver.learning_rate,
            batch_size=solver.batch_size,
        )
    else:
        estimate = without_factor(
            line,
            mass,
            spread,
            l2,
            TOO_WIDE,
            intercept=file.has_intercept,
            chosen=chosen,
            history=history,
            remarks=remarks,
        )
    encoding = changed(file.encoding, dialect=schema.Dialect(list(file.encoding.missing)))
    return restore_sandwich(fitted_from(changed(file, encoding=encoding), estimate), file.sandwich)
