"""What the summary says. `layouts` sets it as text or as HTML."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from downslope.design.dataset import Group
from downslope.digits import decimals_for, fixed, p_equals, p_value, shared_decimals, significant
from downslope.inference.covariance import FTest
from downslope.inference.scores import Scores
from downslope.linalg.matrices import Array
from downslope.text import counted, printable

MOST_LEVELS = 12
MOST_TERMS = 60
MOST_TARGETS = 10
USUAL_STATISTICS = ("r2", "adj_r2", "within_r2", "sigma", "rmse", "aic", "bic")
HEADINGS = ["estimate", "std err", "t", "p", "95% interval"]


class Facts(NamedTuple):
    """All that a summary is made from. Arrays are by target."""

    method: str
    source: str
    about: list[str]
    targets: list[str]
    terms: list[str]
    intercept: bool  # whether it is the first of them
    numbers: Array  # (terms, targets, 6): the estimate, its error, t, p, and the ends of its 95% interval
    df: int | None  # of t; None where there are no errors
    groups: list[tuple[Group, FTest]]
    overall: FTest
    statistics: Mapping[str, Array]
    perfect: Array
    held_out: Scores | None
    notes: list[str]
    is_centred: bool  # whether R2 is about the mean
    has_effects: bool  # absorbed ones
    references: frozenset[str]  # the aliased terms that the others are measured from
    hides_zeros: bool = False  # whether only the coefficients that were kept are listed
    every_row: bool = False  # or else long lists are cut short


class Row(NamedTuple):
    label: str
    cells: list[str] | None = None  # numbers under the headings
    remark: str = ""  # in their place
    indented: bool = False


class Section(NamedTuple):
    """One target's."""

    title: str
    source: str
    about: list[str]
    has_inference: bool  # without it, only the estimates are shown
    rows: list[Row]
    measures: list[list[str]]


def sections(facts: Facts) -> Iterator[Section]:
    for target, name in enumerate(facts.targets[: None if facts.every_row else MOST_TARGETS]):
        tests = {group.columns.start: (group, f_text(test, facts.df, target)) for group, test in facts.groups}
        yield Section(
            printable(f"{name}, {facts.method}"),
            printable(facts.source) if target == 0 else "",
            list(map(printable, facts.about)) if target == 0 else [],
            facts.df is not None,
            list(_rows(facts, target, tests)),
            _measures(facts, target),
        )


def f_text(test: FTest, df: int | None, target: int) -> str:
    if math.isnan(f := test.f_statistic[target]):
        return ""
    return f"F({test.df}, {df}) = {significant(f, 3)}, {p_equals(test.p_value[target])}"


def _rows(facts: Facts, target: int, tests: dict[int, tuple[Group, str]]) -> Iterator[Row]:
    names, first, numbers, perfect = facts.terms, int(facts.intercept), facts.numbers[:, target], facts.perfect[target]
    # Digits follow the standard error.
    needed = [
        decimals_for(error, 4) if 0 < error < math.inf and not perfect else None
        for error in numbers[: None if facts.every_row else 50 * MOST_TERMS, 1]
    ]
    finest = max((decimals for decimals in needed if decimals is not None), default=0)

    def cells(position: int) -> list[str]:
        estimate, error, t, p, low, high = numbers[position].tolist()
        if math.isnan(estimate):
            return ["reference" if names[position] in facts.references else "aliased", *[""] * 5]
        if position >= len(needed) or (decimals := needed[position]) is None:
            return [significant(estimate, 7), *[""] * 5]
        decimals = shared_decimals(decimals, finest)
        ends = [fixed(end, decimals - 1, 10) for end in (low, high)]
        return [fixed(estimate, decimals), fixed(error, decimals, 9), fixed(t, 2, 7), p_value(p), *ends]

    def row(position: int, label: str, *, indented: bool = False) -> Row:
        return Row(printable(label), cells(position), indented=indented)

    if facts.hides_zeros:
        kept = np.flatnonzero((numbers[:, 0] != 0) | (np.arange(len(names)) < first))
        most = len(kept) if facts.every_row else MOST_TERMS
        yield from (row(position, names[position]) for position in kept[:most])
        if len(kept) > most:
            yield Row(f"... {len(kept) - most:,} more: fit.table()")
        yield Row(
            f"Kept {len(kept) - first:,} of {counted(len(names) - first, 'column')}; {len(names) - len(kept):,} at zero"
        )
        return
    position = shown = 0
    while position < len(names) and (facts.every_row or shown < MOST_TERMS):
        group, test = tests.get(position - first, (None, ""))
        if group is None:
            yield row(position, names[position])
        else:
            against = _versus(group)
            yield Row(printable(group.term + against), None, test)
            is_event = group.has_reference and facts.has_effects  # whose last periods matter most
            is_short = facts.every_row or len(group.labels) <= (MOST_TERMS if is_event else MOST_LEVELS)
            labels = group.labels if is_short else group.labels[: MOST_LEVELS // 2]
            labels = [label.removeprefix(group.term) for label in labels] if is_event else labels
            yield from (row(position + k, label, indented=True) for k, label in enumerate(labels))
            if len(labels) < len(group.labels):
                yield Row(f"... {len(group.labels) - len(labels):,} more: fit.table()", indented=True)
        position, shown = position + (len(group.labels) if group else 1), shown + 1
    if position < len(names):
        yield Row(f"... {len(names) - position:,} more: fit.table()")


def _measures(facts: Facts, target: int) -> list[list[str]]:
    """The usual statistics have their own places. Any others follow, under their names."""
    values = {name: float(column[target]) for name, column in facts.statistics.items()}
    is_log = facts.targets[target].removeprefix("np.").startswith(("log(", "log1p(", "log10(", "log2("))
    first = []
    if "r2" in values:
        r2 = f"R2 {_share(values['r2'])}" if facts.is_centred else f"R2 {_share(values['r2'])} uncentred"
        first.append(f"{r2} (adj {_share(values['adj_r2'])})" if "adj_r2" in values else r2)
    if "within_r2" in values:
        first.append(f"within {_share(values['within_r2'])}")
    name, shown = ("sigma", "sigma") if "sigma" in values else ("rmse", "RMSE")
    if name in values:
        first.append(f"{shown} {significant(values[name])}{' (log scale)' if is_log else ''}")
    criteria = [] if facts.perfect[target] else [name for name in ("aic", "bic") if name in values]
    lines = [
        [*first, f_text(facts.overall, facts.df, target)],
        [f"{name.upper()} {fixed(values[name], 1)}" for name in criteria],
        [_in_words(name, value) for name, value in values.items() if name not in USUAL_STATISTICS],
    ]
    if (held := facts.held_out) is not None:
        rmse, mae, r2_held = (float(np.atleast_1d(value)[target]) for value in (held.rmse, held.mae, held.r2))
        lines.append(
            [
                f"Held out: {counted(held.n, 'row')}",
                f"R2 {_share(r2_held)}" if held.loss is None else "",
                f"RMSE {significant(rmse)}",
                f"MAE {significant(mae)}",
                "" if held.loss is None else f"loss {significant(np.atleast_1d(held.loss)[target])}",
            ]
        )
    return [list(filter(None, line)) for line in lines if any(line)]


def _in_words(name: str, value: float) -> str:
    if name == "rows_down_weighted" and math.isfinite(value):
        return f"{counted(int(value), 'row')} down-weighted"
    words = "share below the line" if name == "share_below" else printable(name.replace("_", " "))
    return f"{words} {significant(value)}"


def _share(value: float) -> str:
    """With enough digits to tell a very good fit from a perfect one."""
    return "undefined" if math.isnan(value) else fixed(value, 6 if 0.9995 <= value < 1 else 3)


def remarks(facts: Facts, more: Sequence[str]) -> list[str]:
    hidden = len(facts.targets) - MOST_TARGETS
    lines = [f"{counted(hidden, 'more target')}: fit.table()."] if hidden > 0 and not facts.every_row else []
    return list(dict.fromkeys([*lines, *facts.notes, *more]))


def _versus(group: Group) -> str:
    rows = f" ({counted(group.baseline_rows, 'row')})" if group.baseline_rows else ""
    return "" if group.baseline is None else f" vs {group.baseline}{rows}"
