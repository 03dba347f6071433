"""A formula's Encoding: it binds a learnt design to any table, giving Rows."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property, partial
from typing import Any, cast

import polars as pl
from msgspec import field
from msgspec.structs import replace

from downslope.design.absorbed import factor_name
from downslope.design.arrays import CLUSTERS
from downslope.design.blocks import InputBlocks, LabelledBlocks
from downslope.design.clusters import CombinedFactor, cluster_labels, get_way_columns, resolve_cluster, ways_of
from downslope.design.dataset import NO_ROLES, Dataset, Encoding, Group, Provenance, Roles, TermColumns
from downslope.design.fitted_levels import LevelCodes, mark_unfitted_levels
from downslope.design.inverses import INVERSES, UNCHANGED, Inverse
from downslope.design.lag_order import LagOrderValidator
from downslope.design.matrix import Design
from downslope.design.records import RecordReader
from downslope.design.survey import Survey, survey_of
from downslope.design.table_sweep import TableSweep
from downslope.design.usable import RowFilter, UsableRows
from downslope.design.variables import Variable, column_variable
from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.linalg.parts import Parts, Result
from downslope.linalg.rows import Block, Rows
from downslope.structs import Frozen
from downslope.tables.coercion import as_weights
from downslope.tables.detection import Want
from downslope.tables.dialect import Dialect
from downslope.tables.files.na_labels import MAX_LABELS
from downslope.tables.lags import Lagged, columns_read, origin_of
from downslope.tables.libraries import evaluated, shared_labels
from downslope.tables.reader import Reader
from downslope.tables.records import records_of
from downslope.tables.source import as_source
from downslope.tables.spellings import MISSING_MARKS
from downslope.tables.table import Batch
from downslope.text import listed

KEPT_CELLS = 1 << 17  # a design this small is built once, not at every pass


class FormulaEncoding(Frozen, Encoding, eq=False):
    design: Design
    formula: str = ""
    weights: str | None = None
    cluster: tuple[str, ...] = ()
    dialect: Dialect = field(default_factory=Dialect)  # how its table was read, which holds for new tables too
    also: dict[str, Want] = field(default_factory=dict)  # more columns, for the `inputs` of labelled rows
    bare: bool = False  # whether labelled rows are wanted only for their `inputs`, and so need no columns
    members: tuple[Design | None, ...] = ()  # as InputBlocks has them

    def __post_init__(self) -> None:
        design = self.design
        vars(self).update(  # what any Encoding has
            names=design.names,
            targets=[response.label for response in design.responses],
            flat=len(design.responses) == 1,
            allows_intercept=design.intercept and not design.absorbed,
            learns_scales=bool(design.learnt),
            has_lags=any(isinstance(name, Lagged) for v in (*design.learning, *design.needed) for name in v.inputs),
        )

    @classmethod
    def of(cls, encoding: Encoding) -> FormulaEncoding:
        """For tables: itself, or for a model of arrays, the columns of its names."""
        return encoding if isinstance(encoding, cls) else cls.of_columns(encoding.names)

    @classmethod
    def of_columns(cls, names: list[str]) -> FormulaEncoding:
        """Numeric columns, as they are."""
        terms = tuple((column_variable(name),) for name in names)
        design = Design((), terms, True, dict.fromkeys(names, "number"))
        return cls(design)

    def inputs(self, new: Any, *, lenient: bool = False) -> Rows:
        to_blocks = self.input_blocks(lenient=lenient)
        if (records := records_of(new) if type(new) is not list or new else []) is not None:
            rows = self.record_reader(records)
            if self.has_lags:
                self._lag_order.validate_records(records, self.record_reader, rows)
            return self.rows_of(to_blocks.of(rows)[0], len(records))
        reader = self.reader(new, self.design.needed)
        count = reader.settle(lambda: reader.parts().reduce(operator.attrgetter("length"), operator.add))
        return self._rows(reader, to_blocks, count or 0, 0)

    def input_blocks(self, *, lenient: bool) -> InputBlocks:
        return InputBlocks(self._row_filter, self.design, lenient, self.members)

    @cached_property
    def _row_filter(self) -> RowFilter:
        return RowFilter.for_variables(self.design.needed, self.design.kinds)

    @cached_property
    def _lag_order(self) -> LagOrderValidator:
        return LagOrderValidator(self.design)

    @cached_property
    def record_reader(self) -> RecordReader:
        uses = [use for variable in self.design.needed for use in variable.wants]
        return RecordReader.of(uses, self.design.kinds, self.dialect)

    def labelled(
        self, data: tuple[Any, ...], weights: Any = None, cluster: Any = None, *, skip_unseen: bool = False
    ) -> Dataset:
        surveyed = self._surveyed(data, weights, cluster)
        return self.dataset(*surveyed, skip_unseen=skip_unseen, checks_extrapolation=not (skip_unseen or self.bare))

    def with_more(self, data: tuple[Any, ...], weights: Any) -> tuple[Dataset, Array | None]:
        from downslope.design.growth import grown, recoding

        reader, row_filter, survey = self._surveyed(data, weights, None)
        design = grown(self.design, survey, reader.table, reader.parts().map(row_filter))
        na_labels, na_missing = reader.find_na_columns()
        dialect = replace(self.dialect, na_labels=na_labels, na_missing=na_missing)
        added = replace(self, design=design, dialect=dialect).dataset(reader, row_filter, survey)
        return added, None if design.levels == self.design.levels else recoding(self.design, design)

    def _surveyed(self, data: tuple[Any, ...], weights: Any, cluster: Any) -> tuple[Reader, RowFilter, Survey]:
        if len(data) != 1:
            raise DataError("This model was fitted with a formula, so it takes one table, not X and y.")
        variables = [*self.design.responses, *self.design.needed]
        source = replace(as_source(data[0]), remembered=self.dialect)
        if cluster is not None:
            names = [column for variable in variables for name in variable.inputs for column in columns_read(name)]
            cluster = resolve_cluster(cluster, source.open(names).columns)
        reader = self.reader(source, variables, self.also | beside(weights, cluster), for_fitting=True)
        row_filter = filter_for(variables, self.design.kinds, weights, cluster, self.also)
        categories = [] if self.bare else self.design.categories
        task = partial(on_usable_rows, row_filter, partial(survey_of, design=self.design, categories=categories))
        survey = reader.settle(lambda: reader.parts().reduce(task, Survey.merge))
        return reader, row_filter, survey or Survey(0, 0, 0, Counter(), {}, {})

    def reader(
        self,
        table: Any,
        variables: Iterable[Variable],
        more: dict[str, Want] | None = None,
        *,
        for_fitting: bool = False,
    ) -> Reader:
        """The columns must be of the kinds that they were in the fit."""
        uses = [use for variable in variables for use in variable.wants]
        wants = (more or {}) | {name: cast(Want, self.design.kinds[name]) for name, _ in uses}
        wants |= {name: want for name, want in uses if want == "calendar" and self.design.kinds[name] == "date"}
        source, levels = replace(as_source(table), remembered=self.dialect), self._known_labels
        opened = source.open((column for name in wants for column in columns_read(name)), levels)
        reader = Reader(source, opened, wants, for_fitting=for_fitting, levels=levels)
        if reader.has_lags:
            self._lag_order.validate_table(source, opened)
        return reader

    @cached_property
    def _known_labels(self) -> dict[str, tuple[str, ...]]:
        """By column. Of a long index, only the first labels and those that look like missing values."""
        known: defaultdict[str, list[str]] = defaultdict(list)
        for factor, index in self.design.indexed():  # a country may be called NA
            for variable, labels in zip(factor, index.labels):
                if labels.dtype == pl.String:
                    marks = labels.filter(labels.is_in(MISSING_MARKS)).unique()
                    known[origin_of(variable.column or "")] += [*labels.head(MAX_LABELS).drop_nulls(), *marks]
        for variable in self.design.categories:
            known[origin_of(variable.column or "")] += map(str, self.design.levels[variable.source].values)
        for name, text in (pair for variable in self.design.needed for pair in variable.texts):
            known[origin_of(name)].append(text)
        return {name: tuple(labels) for name, labels in known.items()}

    def dataset(
        self,
        reader: Reader,
        row_filter: RowFilter,
        survey: Survey,
        *,
        skip_unseen: bool = False,
        with_z: bool = False,
        checks_extrapolation: bool = False,
    ) -> Dataset:
        for label, given in (("weights", row_filter.weights), *(("cluster", way) for way in row_filter.ways)):
            if given is None or isinstance(given, str):
                continue
            if len(given) != survey.rows:
                raise DataError(f"{label} has {len(given):,} values, but the table has {survey.rows:,} rows.")
            reader.parts().require_fixed_order(f"pairing them with {label}, unless that is one of its columns,")
        row_filter, is_held = with_indexes(row_filter, survey), reader.table.in_memory or reader.is_kept()
        with_z = with_z and bool(self.design.instruments)
        to_blocks = LabelledBlocks(
            row_filter, self.design, skip_unseen, self.bare, with_z, {} if is_held else None, checks_extrapolation
        )
        notes = (f"As read: {', '.join(quirks)}.",) if (quirks := reader.quirks()) else ()
        rows = self._rows(reader, to_blocks, survey.rows, len(self.targets))
        return Dataset(
            self,
            replace(rows, clusters=tuple(map(len, row_filter.indexes))) if row_filter.indexes else rows,
            Provenance(reader.table.name, reader.table.paths, notes, survey.incomplete, dict(survey.missing)),
            weighted=row_filter.weights is not None,
        )

    def _rows(self, reader: Reader, to_blocks: Callable[[Batch], Iterable[Block]], count: int, targets: int) -> Rows:
        table, sparse = reader.table, self.design.sparse
        rows = Rows(
            reader.parts(),
            to_blocks,
            len(self.names),
            targets,
            count,
            [*self.names, *self.targets].__getitem__,
            in_memory=table.in_memory or reader.is_kept(),
            sparse=sparse,
            quick_to_read=table.in_memory and not sparse,
            labels=table.labels,
        )
        if count * (rows.width + 1) > KEPT_CELLS or table.remote:
            return rows
        return replace(rows, parts=Parts(cache(partial(list, rows)), rows.parts.passes), to_blocks=only)

    def rows_of(self, blocks: list[Block], count: int) -> Rows:
        """These blocks of inputs, which are numbered among so many rows."""
        rows = Rows(Parts(lambda: blocks), only, len(self.names), 0, count, self.names.__getitem__)
        rows.known.whole = blocks[0] if blocks and len(blocks[0]) == count else None
        return rows

    def predictors(self) -> list[str]:
        return list(dict.fromkeys(name for variable in self.design.variables for name, _ in variable.wants))

    def roles(self) -> Roles:
        design, exogenous = self.design, len(self.names)
        if not (design.absorbed or design.instruments):
            return NO_ROLES
        if design.instruments:
            exogenous = design.term_columns()[-design.instrumented].columns.start
        names, counts = tuple(map(factor_name, design.absorbed)), tuple(map(len, design.indexes))
        return Roles(names, counts, tuple(self.names[exogenous:]), tuple(design.first_stage.names[exogenous:]))

    def instrument_inputs(self) -> list[str]:
        return [name for term in self.design.instruments for variable in term for name in variable.inputs]

    def nested_by_name(self, ways: int = 2) -> list[bool]:
        readings = [reading for way in self.cluster[:ways] for reading in (way, CombinedFactor(way))]
        named = [set(map(column_variable, get_way_columns(way))) for way in readings]
        return [any(columns.issubset(factor) for columns in named) for factor in self.design.absorbed]

    def mark_unfitted_levels(self, fitted: LevelCodes) -> FormulaEncoding:
        return replace(self, design=mark_unfitted_levels(self.design, fitted))

    def with_column(self, name: str) -> FormulaEncoding:
        return replace(self, also={**self.also, name: "any"})

    def swept(self, inputs: pl.DataFrame) -> Rows:
        in_no_level = replace(self.design, absorbed=()) if self.design.absorbed else self.design
        return self.rows_of(InputBlocks(RowFilter(()), in_no_level)(Batch(inputs, len(inputs))), len(inputs))

    def sweep(self, position: int) -> TableSweep:
        return TableSweep(self.design, self.predictors(), position)

    def response_inverses(self) -> list[Inverse]:
        for response in self.design.responses:
            if response.column is None and not (response.function in INVERSES and response.of_a_column):
                undone = ", ".join(INVERSES)
                raise DataError(f"scale='response' cannot undo {response.label}, only {undone} of a column.")
        return [INVERSES.get(response.function or "", UNCHANGED) for response in self.design.responses]

    def on_own_scale(self, target: str) -> str:
        return self.design.responses[self.targets.index(target)].inputs[0]

    def learnt_otherwise(self, other: Encoding) -> list[str]:
        theirs = other.design.learnt if isinstance(other, FormulaEncoding) else {}
        return [call for call, basis in self.design.learnt.items() if not basis.is_like(theirs.get(call, basis))]

    def rare_levels(self) -> list[str]:
        notes = []
        for variable in self.design.categories:
            levels = self.design.levels[variable.source]
            lone = [value for value, rows in zip(levels.values, levels.rows) if rows == 1]
            if len(levels.values) == 1:
                notes.append(f"{variable.label} has only one level, {levels.values[0]}, so it explains nothing.")
            elif lone:
                which = (
                    f"Level {lone[0]} of {variable.label} has"
                    if len(lone) == 1
                    else f"Levels {listed(lone)} of {variable.label} each have"
                )
                notes.append(f"{which} 1 row: consider merging rare levels.")
        return notes

    def groups(self) -> list[Group]:
        return list(self.design.groups())

    def alias_order(self) -> list[int] | None:
        return self.design.alias_order()

    def reference_flags(self) -> list[bool]:
        return self.design.reference_flags()

    def term_columns(self) -> list[TermColumns]:
        return self.design.term_columns()

    def sources(self) -> list[frozenset[str] | None]:
        found: list[frozenset[str] | None] = []
        for term, _, columns in self.design.spans():
            names = frozenset(name for variable in term for name, _ in variable.wants)
            found += [None if any(map(self.design.is_category, term)) else names] * len(columns)
        return found


def beside(weights: Any, cluster: Any) -> dict[str, Want]:
    """The columns that the options name."""
    ways = [way for way in ways_of(cluster, may_name=True) if isinstance(way, str)]
    named: list[tuple[Any, Want]] = [(name, "label") for way in ways for name in get_way_columns(way)]
    named.append((weights, "number"))
    return {name: want for name, want in named if isinstance(name, str)}


def filter_for(
    variables: Iterable[Variable], kinds: Mapping[str, str], weights: Any, cluster: Any, also: Iterable[str] = ()
) -> RowFilter:
    plain = RowFilter.for_variables(variables, kinds, [*beside(weights, cluster), *also])
    weights, ways = evaluated(weights), list(map(evaluated, ways_of(cluster, may_name=True)))
    labels = shared_labels({"weights": weights} | dict(zip(CLUSTERS, ways)))
    weights = weights if weights is None or isinstance(weights, str) else as_weights(weights)
    ways = [way if isinstance(way, str) else cluster_labels(way) for way in ways]
    return replace(plain, weights=weights, ways=tuple(ways), labels=labels)


def with_indexes(row_filter: RowFilter, survey: Survey) -> RowFilter:
    return replace(row_filter, indexes=tuple(survey.indexes[name] for name in row_filter.keys if survey.used))


def on_usable_rows(select: Callable[[Batch], UsableRows], task: Callable[[UsableRows], Result], batch: Batch) -> Result:
    return task(select(batch))


def only(block: Block) -> list[Block]:
    return [block]
