"""The questions that the shell's flags ask of a fit, and their answers as text or as JSON's data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from downslope.errors import DataError
from downslope.present import listings
from downslope.results.comparison import anova
from downslope.results.fit import Fit, fitted_of
from downslope.text import printable, split_at_commas


class Answer(NamedTuple):
    key: str  # in JSON, where all that have it make one list
    title: str
    text: str
    data: Any


class Questions(NamedTuple):
    """As the flags of these names give them."""

    test: Sequence[str]
    anova: bool
    means: Sequence[str]
    pairs: Sequence[str]
    slopes: Sequence[str]
    at: Sequence[str]
    scale: str | None
    effects: bool

    def check(self) -> None:
        if self.at and self.slopes:
            raise DataError("--at is for --means and --pairs, and not for --slopes. Leave it out.")
        if self.at and not (self.means or self.pairs):
            raise DataError("--at is for --means and --pairs. Add one of those, or leave it out.")
        if self.scale and not (self.means or self.pairs or self.slopes):
            raise DataError("--scale is for --means, --pairs and --slopes. Leave it out.")
        self._held()

    def answers(self, fit: Fit, data: Any) -> list[Answer]:
        found = []
        if fitted_of(fit, "fit").estimate.instrument_tests:
            found.append(table_answer("instrument_tests", "Instruments, with classical errors", fit.instrument_tests()))
        if self.effects:
            found.append(table_answer("effects", "Absorbed effects", fit.effects()))
        if self.anova:
            found.append(table_answer("anova", "Analysis of variance (Type II)", anova(fit)))
        if self.test:
            test = fit.test(*self.test)
            numbers = {"f_statistic": test.f_statistic, "p_value": test.p_value, "df": list(test.df)}
            found.append(Answer("test", "Test", str(test), numbers | {"claims": test.table().to_dicts()}))
        for kind, title in (("means", "Means"), ("pairs", "Pairs (Tukey)"), ("slopes", "Average slopes")):
            options = {"scale": self.scale or "model"} | ({"at": self._held()} if self.at else {})
            for asked in getattr(self, kind):
                names, _, by = asked.partition("|")
                table = getattr(fit, kind)(split_at_commas(names), data, split_at_commas(by), **options)
                found.append(table_answer(kind, f"{title} of {printable(asked)}, with 95% intervals", table))
        return found

    def _held(self) -> dict[str, list[str]]:
        settings = [setting.partition("=") for setting in self.at]
        if not all(values for _, _, values in settings):
            raise DataError("--at takes a predictor and its values, as in --at age=30,60.")
        return {name.strip(): split_at_commas(values) for name, _, values in settings}


def table_answer(key: str, title: str, table: Any) -> Answer:
    return Answer(key, title, listings.as_text(table), table.to_dicts())
