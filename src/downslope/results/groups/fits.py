"""GroupFits: a Fit for each group of a table, with one table of them all."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl
from msgspec.structs import replace

from downslope.design.records import RecordReader
from downslope.errors import DataError, MissingGroupError
from downslope.output import PathOrFile
from downslope.results.fit import Fit
from downslope.results.groups.members import Grouped, keys_of
from downslope.results.groups.printing import as_text
from downslope.results.predictor import predictions
from downslope.text import as_label, listed, printable


class GroupFits(Mapping[Any, Fit]):
    """Made by `fit_by` and `load`. `fits["A"]` is one group's Fit; with several keys, `fits["A", 2024]`.

    Its keys are those of the groups that have a fit. The tables list the others too, with nulls.
    """

    def __init__(self, grouped: Grouped) -> None:
        self._grouped = grouped

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return as_text(self._grouped, every_row=False)

    def __len__(self) -> int:
        return len(self._grouped.index) - len(self._grouped.members.failures())

    def __iter__(self) -> Iterator[Any]:
        keys, failures = [key.to_list() for key in keys_of(self._grouped.encoding)], self._grouped.members.failures()
        return (key for group, key in enumerate(keys[0] if len(keys) == 1 else zip(*keys)) if group not in failures)

    def __getitem__(self, key: Any) -> Fit:
        parts = key if isinstance(key, tuple) else (key,)
        name = ", ".join(map(as_label, parts))
        if (group := self._number_of(parts)) < 0:
            known = listed([", ".join(map(as_label, own)) for own in self._grouped.index.places])
            raise MissingGroupError(f"There is no group {printable(name)}. By {listed(self.by)}, there are {known}.")
        if isinstance(fitted := self._grouped.members.fitted(group), str):
            raise MissingGroupError(f"Group {printable(name)} has no fit. {fitted}")
        source = ", ".join(filter(None, [self._grouped.provenance.name, f"{listed(self.by)} = {name}"]))
        return Fit(
            replace(fitted, provenance=replace(fitted.provenance, name=source, paths=self._grouped.provenance.paths))
        )

    def _number_of(self, parts: tuple[Any, ...]) -> int:
        encoding, design = self._grouped.encoding, self._grouped.encoding.design
        if len(parts) != len(design.by):
            return -1
        plain = []
        for variable, part in zip(design.by, parts):
            if variable.column:  # it is read as a record's cell is
                reader = RecordReader.of(variable.wants, design.kinds, encoding.dialect)
                try:
                    labels, codes = design.labels(variable, reader([dict.fromkeys(reader.kinds, part)]))
                except DataError:
                    return -1
                part = labels[0] if codes[0] >= 0 else None
            plain.append(part)
        return self._grouped.index.places.get(tuple(plain), -1)

    @property
    def by(self) -> list[str]:
        """The keys' names."""
        return self._grouped.by

    def table(self, level: float = 0.95) -> pl.DataFrame:
        """A row for each group and term: the keys, then as `Fit.table`."""
        return self._grouped.table(level)

    def statistics(self) -> pl.DataFrame:
        """A row for each group: the keys, n, n_dropped, df_resid, and the Fit's statistics.

        If some groups have no fit, a last column, `note`, says why.
        """
        return self._grouped.statistics()

    def predict(self, new: Any, scale: str = "model", *, errors: str = "raise", lazy: bool = False) -> Any:
        """As `Fit.predict`, with each row by the fit of its group. A new key counts as a level never seen."""
        return predictions(self._grouped.predictor, new, scale, errors, lazy=lazy)

    def save(self, path: PathOrFile, predict_only: bool = False) -> None:
        """Write all the groups as one file, for `load`. See `Fit.save`."""
        from downslope.results.storage.groups import write_groups

        write_groups(self._grouped, path, predict_only=predict_only)


def grouped_of(fits: GroupFits) -> Grouped:
    """For the rest of the package."""
    return fits._grouped
