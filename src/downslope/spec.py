"""Spec: the one list of a fit's options. The command's flags and `fit`'s signature are made from it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from downslope.descent.settings import Descent
from downslope.errors import DataError, OptionError, require_choice, require_count, require_flag, require_number
from downslope.linalg.losses import Huber, Quantile, loss_named
from downslope.linalg.penalty import Scaled
from downslope.options import option
from downslope.text import listed, split_at_commas

_OTHER_TOOLS = {"alpha": "l2", "sample_weight": "weights", "fit_intercept": "intercept", "random_state": "seed"}
_OTHER_TOOLS |= {"cov_type": "se", "vcov": "se", "groups": "cluster", "test_size": "holdout"}
_OTHER_TOOLS |= {"l1_ratio": "l1", "positive": "bounds", "quantile": "loss", "tau": "loss", "epsilon": "loss"}

RULES = ("auto", "1se")


def _penalty(text: str) -> float | str:
    scaled = re.fullmatch(r"(?i)\s*(?:ds\.)?scaled\((.*)\)\s*", text)
    try:
        return text if text in RULES else Scaled(scaled[1]) if scaled else float(text)
    except ValueError:
        raise DataError(f"--l1 and --l2 must be one number, 'Scaled(number)', auto or 1se; got {text!r}.") from None


def _loss(text: str) -> str | Huber | Quantile:
    found = re.fullmatch(r"(?i)\s*(?:ds\.)?(huber|quantile)\s*(?:\(\s*(?:[kq]\s*=)?|[:=])([-+.\de\s]+)\)?\s*", text)
    try:
        return text if found is None else (Huber if found[1].lower() == "huber" else Quantile)(float(found[2]))
    except ValueError as error:
        raise DataError(f"--loss {text!r}: {error}") from None


def _bounds(text: str) -> Any:
    """LOW:HIGH for every coefficient, or NAME=LOW:HIGH for some."""
    end = r"\s*((?:[-+]?(?:inf|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|none)?)\s*"
    pattern, found, place = re.compile(rf"(?:(.+?)=)?{end}[:,]{end}(?:[,;]|$)", re.IGNORECASE), {}, 0
    while place < len(text) and (match := pattern.match(text, place)):
        name, *ends = match.groups()
        found[name and name.strip()] = tuple(None if end.lower() in ("", "none") else float(end) for end in ends)
        place = match.end()
    if place < len(text) or not found or (None in found and len(found) > 1):
        raise DataError(f"--bounds takes LOW:HIGH, such as 0: for no negatives, or 'area=0:, age=-5:5'; got {text!r}.")
    return found.get(None, found)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What was asked for, with each value checked. `choosing` says which options go together."""

    intercept: bool = option(True, bool, "Whether the line has one, as by default. It is never penalised.")
    weights: Any = option(None, str, "Precisions: a column's name, or a value a row. A weight of zero removes its row.")
    l1: float | Literal["auto", "1se"] = option(
        0.0, _penalty, "The lasso penalty: a number, Scaled(number) for standardised columns, auto or 1se."
    )
    l2: float | Literal["auto", "1se"] = option(0.0, _penalty, "The ridge penalty, given likewise.")
    exempt: Any = option(
        (), split_at_commas, "Terms or coefficients that have no penalty; in the shell, joined by commas."
    )
    bounds: Any = option(
        None, _bounds, "(low, high) or {name: (low, high)}, with None for no end; in the shell, 0: or 'a=0:, b=-1:1'."
    )
    loss: str | Huber | Quantile = option("squared", _loss, "squared, huber, median, Huber(k) or Quantile(q).")
    solver: Descent | None = option(None, None, "None for the exact answer, or a Descent.")
    se: str = option("classical", str, "Standard errors: classical, hc0 to hc3, or hac (Newey-West).")
    lags: int | None = option(None, int, "For hac; by default chosen from the number of rows.")
    cluster: Any = option(
        None, str, "A column, a pair such as state^year, or a label a row; or a list of two: for CR1 errors and splits."
    )
    holdout: float | None = option(None, float, "The fraction of rows to leave out of the fit, and score it on.")
    split: str = option("random", str, "Which rows are held out, also by folds: random or last.")
    seed: int = option(0, int, "For hold-outs, folds and shuffling.")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Spec:
        for name in options:
            if name not in cls.__dataclass_fields__:
                raise OptionError(f"There is no option {name!r}. {_suggestion(name)}")
        return cls(**options) if options else _DEFAULT

    @property
    def chooses_penalty(self) -> bool:
        return isinstance(self.l1, str) or isinstance(self.l2, str)

    def __post_init__(self) -> None:
        require_flag("intercept", self.intercept)
        for name, penalty in (("l1", self.l1), ("l2", self.l2)):
            if isinstance(penalty, str):
                require_choice(name, penalty, RULES)
            elif isinstance(penalty, Iterable) and getattr(penalty, "shape", None) != ():
                raise DataError(f'{name} must be one number. For a choice give "auto", or for many lines call ds.path.')
            else:
                require_number(name, penalty, zero=True)
        if not isinstance(exempt := self.exempt, tuple):
            is_several = isinstance(exempt, Iterable) and not isinstance(exempt, str)
            vars(self)["exempt"] = tuple(exempt) if is_several else () if exempt is None else (exempt,)
        vars(self)["loss"] = loss_named(self.loss) or "squared"
        if not (self.solver is None or isinstance(self.solver, Descent)):
            raise DataError(f"solver must be None (exact) or a Descent(...); got {self.solver!r}.")
        if isinstance(self.se, str):
            vars(self)["se"] = self.se.lower()  # other tools write HC3
        require_choice("se", self.se, ("classical", "hc0", "hc1", "hc2", "hc3", "hac"))
        if self.lags is not None:
            require_count("lags", self.lags, 0)
        if self.holdout is not None:
            require_number("holdout", self.holdout, below=1)
        require_choice("split", self.split, ("random", "last"))
        require_count("seed", self.seed, 0)


_DEFAULT = Spec()


def _suggestion(name: str) -> str:
    from difflib import get_close_matches

    names = [own.name for own in fields(Spec)]
    if name in Descent.__dataclass_fields__:
        return f"It is a setting of descent: write solver=ds.Descent({name}=...)."
    close = [_OTHER_TOOLS[name]] if name in _OTHER_TOOLS else get_close_matches(name.lower(), names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The options are {listed(names, len(names))}."
