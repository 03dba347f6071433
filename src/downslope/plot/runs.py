"""What a picture can be of: a Model, a Fit, a linear module, or the History of either's descent."""

from typing import Any

import numpy as np

from downslope.descent.history import History, Steps
from downslope.descent.linear_modules import last_run, line_of, linear_layer
from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.results.model import Model


def as_model(subject: Any) -> Any:
    """A Model of the module's line, or of the History's kept epoch. Anything else is left for its reader to judge."""
    if _is_module(subject):
        coef, intercept = line_of(_layer_of(subject))
        return Model(coef[0], intercept[0]) if len(coef) == 1 else Model(coef, intercept)
    if isinstance(subject, History):
        if subject.coef is None or subject.intercept is None:
            raise DataError("This history is not that of a line, so only ds.plot.loss can draw it.")
        return Model(subject.coef[subject.kept_epoch], subject.intercept[subject.kept_epoch])
    return subject


def history_of(subject: Any) -> History | None:
    history = last_run(_layer_of(subject)) if _is_module(subject) else getattr(subject, "history", subject)
    return history if isinstance(history, History) else None


def required_history(subject: Any) -> History:
    if (history := history_of(subject)) is not None:
        return history
    if _is_module(subject):
        raise DataError("This module's weights are not those that train left. Pass the History that train returned.")
    raise DataError("There is no descent to show. Fit with solver=Descent(), or --descent.")


def has_diverged(history: History) -> bool:
    return not (history.converged or history.loss[-1] <= 2 * abs(history.loss[0]))


def lines_of(history: History, target: int) -> tuple[Array, Array]:
    """The parameters, the intercept last, and the loss: at the start, then after each step or else each epoch."""
    records: list[History | Steps] = [history] if history.steps is None else [history, history.steps]
    lines = []
    for record in records:
        if record.coef is not None and record.intercept is not None:
            whole = np.concatenate([record.coef, record.intercept[..., None]], axis=-1)
            lines.append(whole if whole.ndim == 2 else whole[:, target])
    if len(lines) < len(records):
        raise DataError("This run's path was too long to keep, so only ds.plot.loss can draw it.")
    if history.steps is None:
        return lines[0], history.loss
    return np.vstack([lines[0][:1], lines[1]]), np.append(history.loss[0], history.steps.loss)


def _is_module(subject: Any) -> bool:
    return hasattr(subject, "named_parameters")


def _layer_of(module: Any) -> Any:
    if (layer := linear_layer(module)) is None:
        raise DataError(
            "This module is not one torch.nn.Linear, so it has no line to draw. ds.plot.loss can draw the History "
            "that train returned."
        )
    return layer
