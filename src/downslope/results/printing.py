"""What `downslope fit` prints: summaries or a table of them, with findings, folds and answers; as text or as JSON."""

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from downslope.digits import significant
from downslope.inference.checks import Finding
from downslope.inference.scores import per_target
from downslope.linalg.penalty import Scaled
from downslope.present import layouts
from downslope.results.facts import facts_of
from downslope.results.fit import Fit, fitted_of
from downslope.results.paths import PenaltyPath, parts_of
from downslope.results.questions import Answer
from downslope.text import printable

if TYPE_CHECKING:
    import polars as pl

_ATTRIBUTES = (
    *("n", "n_dropped", "df_resid", "intercept", "sigma", "rmse", "r2", "adj_r2", "f_statistic", "f_pvalue"),
    *("aic", "bic", "l1", "l2", "converged", "aliased"),
)


class Outcome(NamedTuple):
    fit: Fit
    notes: list[str]
    findings: list[Finding] | None  # None if the residuals were not checked
    folds: pl.DataFrame | None
    answers: Sequence[Answer]


def as_text(outcome: Outcome, *, every_row: bool) -> str:
    facts = facts_of(fitted_of(outcome.fit, "The summary"))._replace(every_row=every_row)
    return "\n\n".join([layouts.as_text(facts, [*outcome.notes, *(outcome.findings or [])]), *_extras(outcome)])


def as_table(outcomes: Sequence[Outcome], markup: str) -> str:
    from downslope.results.model_table import table

    side_by_side = table([outcome.fit for outcome in outcomes])
    return str(side_by_side if markup == "text" else getattr(side_by_side, f"to_{markup}")()).rstrip()


def beside_the_table(outcomes: Sequence[Outcome], chain: Answer | None) -> str:
    """All that the table leaves out."""
    blocks = []
    for number, outcome in enumerate(outcomes):
        remarks = dict.fromkeys([*outcome.fit.notes, *outcome.notes, *(outcome.findings or [])])
        title = printable(f"({number + 1}) {fitted_of(outcome.fit, 'The table').encoding.formula}")
        blocks += ["\n".join([title, *layouts.note_lines(remarks)]), *_extras(outcome)]
    return "\n\n".join([*blocks, *([f"{chain.title}\n{chain.text}"] if chain else [])])


def _extras(outcome: Outcome) -> list[str]:
    return [*_folds(outcome), *(f"{answer.title}\n{answer.text}" for answer in outcome.answers)]


def _folds(outcome: Outcome) -> list[str]:
    encoding, folds, blocks = fitted_of(outcome.fit, "The summary").encoding, outcome.folds, []
    for target, scores in zip(
        encoding.targets, [] if folds is None else folds.iter_slices(folds.height // len(encoding.targets))
    ):
        lines = [f"Cross-validation{'' if encoding.flat else f' of {target!r}'}, {scores.height} folds"]
        last, heading = ("loss", "loss") if "loss" in scores.columns else ("r2", "R2")
        rows: list[Any] = [(str(fold), *rest) for fold, *rest in scores.select("fold", "n", "rmse", last).rows()]
        mse, mean = (
            float((scores[name] * scores["n"]).sum()) / (int(scores["n"].sum()) or np.nan) for name in ("mse", last)
        )
        lines.append(f"{'fold':>4}{'rows':>13}{'RMSE':>13}{heading:>13}")
        for fold, n, rmse, own in [*rows, ("all", scores["n"].sum(), mse**0.5, mean if last == "loss" else None)]:
            shown = "" if own is None else significant(own) if last == "loss" else f"{own:.3f}"
            lines.append(f"{fold:>4}{n:>13,}{'' if rmse is None else significant(rmse):>13}{shown:>13}".rstrip())
        blocks.append("\n".join(lines))
    return blocks


def as_json(outcomes: Sequence[Outcome], chain: Answer | None) -> str:
    fits = list(map(_as_data, outcomes))
    return json_of(fits[0] if len(fits) == 1 else {"fits": fits, "anova": chain and chain.data})


def json_of(data: object) -> str:
    return json.dumps(_plain(data), indent=2, allow_nan=False, default=str)


def path_as_json(path: PenaltyPath) -> str:
    found = {name: np.asarray(getattr(path, name)) for name in ("names", "l1", "intercept", "coef")}
    return json.dumps(_plain(found | {"l1_is_scaled": parts_of(path)[0].scaled}), allow_nan=False)


def _as_data(outcome: Outcome) -> dict[str, Any]:
    fit, notes, findings, folds, answers = outcome
    fitted = fitted_of(fit, "The summary")
    found: dict[str, Any] = {"formula": fitted.encoding.formula} | {name: getattr(fit, name) for name in _ATTRIBUTES}
    for name, values in fitted.estimate.description.statistics.items():
        found.setdefault(name, per_target(values, flat=fitted.encoding.flat))
    found["loss"] = str(fit.loss)
    found |= {"l1_is_scaled": isinstance(fit.l1, Scaled), "l2_is_scaled": isinstance(fit.l2, Scaled)}
    found |= {"notes": [*fit.notes, *notes], "findings": findings, "terms": fit.table().to_dicts()}
    found |= {"term_tests": fit.term_tests().to_dicts(), "holdout": fit.holdout and vars(fit.holdout)}
    found |= {"epochs": fit.history and fit.history.epochs, "folds": None if folds is None else folds.to_dicts()}
    for answer in answers:
        found[answer.key] = found[answer.key] + answer.data if answer.key in found else answer.data
    return found


def _plain(value: object) -> object:
    """With lists for arrays, and None for what is not finite."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
