"""Polars queries that preserve their row order are accepted, and inspecting a plan never raises."""

import numpy as np
import polars as pl
import pytest
from polars import col

import downslope as ds
from downslope.tables.query_order import find_order_hazard

ROW_COUNT = 1000
GENERATOR = np.random.default_rng(0)
TABLE = pl.DataFrame(
    {"id": GENERATOR.permutation(ROW_COUNT), "key": GENERATOR.integers(0, 30, ROW_COUNT)}
    | {"x": GENERATOR.random(ROW_COUNT), "z": GENERATOR.random(ROW_COUNT)}
).with_columns(y=2 * col("x"))
ROWS = TABLE.with_columns(day=np.datetime64("2020-01-01") + np.arange(ROW_COUNT)).lazy()
LOOKUP = pl.LazyFrame({"key": range(30), "value": range(30)})
JOINED = ROWS.join(LOOKUP, on="key")
PAIR = pl.concat_list("x", "z")
MODEL = ds.fit("y ~ x", TABLE)

EXPRESSIONS = {
    "list": PAIR.list.sum(),
    "list_eval": PAIR.list.eval(pl.element() * 2).list.max(),
    "array": pl.concat_arr("x", "z").arr.mean(),
    "struct": pl.struct("x").struct.with_fields(w=pl.field("x") * 2).struct.field("w"),
    "categorical": col("id").cast(pl.String).cast(pl.Categorical).cat.len_chars(),
    "binary": col("id").cast(pl.String).cast(pl.Binary).bin.size(),
    "temporal": col("day").dt.replace(day=1).dt.ordinal_day(),
    "business": col("day").dt.is_business_day(),
    "bitwise": col("id").bitwise_count_ones(),
    "ufunc": np.exp(col("x")),
    "map_batches": col("x").map_batches(lambda values: values + 1, return_dtype=pl.Float64),
    "fold": pl.fold(0.0, lambda total, column: total + column, ["x", "z"]),
    "arg_max": col("x") - col("x").get(col("z").arg_max()),
    "mode": col("x") + col("key").mode().min() + col("key").unique().mean() + col("x").top_k(3).sum(),
    "rolling_rank": col("x").rolling_rank(5, min_samples=1),
    "window": col("x").cum_sum().over("key", order_by="id"),
    "window_join": col("x").over("key", mapping_strategy="join").list.sum(),
    "seeded_shuffle": col("x").shuffle(seed=1),
}
OPERATIONS = {
    "scan": lambda rows: rows,
    "slice": lambda rows: rows.slice(5, 100).tail(50),
    "row_index": lambda rows: rows.with_row_index().filter(col("index") % 2 == 0),
    "concat": lambda rows: pl.concat([rows, rows.drop("z")], how="diagonal"),
    "explode": lambda rows: rows.with_columns(pair=PAIR).explode("pair"),
    "gather": lambda rows: rows.gather([5, 1, 3]),
    "pattern_sort": lambda rows: rows.sort("^id$"),
    "selector_sort": lambda rows: rows.sort(pl.selectors.integer()),
    "identical_ties": lambda rows: rows.select(x="key", y=2 * col("key")).sort("x", "y"),
    "ufunc_sort": lambda rows: rows.sort(np.sqrt(col("id"))),
    "ordered_unique": lambda rows: rows.unique("key", maintain_order=True),
    "unique_then_sort": lambda rows: rows.unique("id").sort("id"),
    "merge_sorted": lambda rows: rows.sort("id").merge_sorted(rows.sort("id"), "id", maintain_order=True),
    "sql": lambda rows: rows.sql("select * from self order by id"),
    "sql_dropped_key": lambda rows: rows.sql("SELECT x, y FROM self ORDER BY key DESC, abs(id) NULLS LAST LIMIT 90"),
    "sql_ordinal": lambda rows: rows.sql("select x, y, id as k from self where 'order by' <> '' order by 3"),
    "sql_group": lambda rows: rows.sql("select key, avg(x) x, avg(y) y from self group by key order by key"),
    "sql_then_sort": lambda rows: rows.sql("select * from self where key > 3").sort("id"),
}
UNORDERED_QUERIES = {
    "ufunc_of_shuffle": ROWS.select(np.exp(col("x").shuffle())),
    "ufunc_of_unique": ROWS.select(np.exp(col("x").unique())),
    "ufunc_after_join": JOINED.select(np.exp(col("x"))),
    "hidden_shift": JOINED.with_columns(np.exp(col("x").shift())).sort("id"),
    "struct_of_shuffle": ROWS.select(pl.struct("x").struct.with_fields(pl.field("x").shuffle())),
    "list_sample": ROWS.select(PAIR.list.sample(2, shuffle=True).explode()),
    "random_rolling_rank": ROWS.filter(col("key").rolling_rank(5, method="random") > 2),
    "unique_values": ROWS.select(col("x").unique()),
    "unpivot": ROWS.unpivot(["x", "z"], index="id"),  # its order depends on the engine and the chunks
    "pattern_sort": ROWS.sort("^key$"),
    "sql_ties": ROWS.sql("select x from self order by key"),
    "sql_shadowed_key": ROWS.sql("select x, key as id from self order by id"),
    "sql_subquery": ROWS.sql("select * from (select * from self order by key limit 9) t order by id"),
    "sql_then_ties": ROWS.sql("select * from self order by id").sort("key"),
}


def assert_rows_are_paired(query):
    assert ds.fit(query.select("x"), query.select("y")).coef.item() == pytest.approx(2)
    assert MODEL.predict(query) == pytest.approx(query.collect()["y"].to_numpy())


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_order_preserving_expressions_are_accepted(name):
    assert_rows_are_paired(ROWS.with_columns(x=EXPRESSIONS[name].cast(pl.Float64)).with_columns(y=2 * col("x")))


@pytest.mark.parametrize("file_format", ["memory", "csv", "parquet", "ipc", "ndjson"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_order_preserving_operations_are_accepted(name, file_format, tmp_path):
    rows = TABLE.lazy()
    if file_format != "memory":
        getattr(TABLE, f"write_{file_format}")(tmp_path / "table")
        rows = getattr(pl, f"scan_{file_format}")(tmp_path / "table")
    assert_rows_are_paired(OPERATIONS[name](rows))


@pytest.mark.parametrize("operator", ["gt", "ge", "lt", "eq"])
def test_filter_by_year_is_accepted(operator):
    assert_rows_are_paired(ROWS.filter(getattr(col("day").dt.year(), operator)(2021)))


@pytest.mark.parametrize("name", UNORDERED_QUERIES)
def test_unordered_queries_have_a_hazard(name):
    assert "cannot be inspected" not in find_order_hazard(UNORDERED_QUERIES[name])


def test_inspection_failure_is_a_data_error(monkeypatch):
    monkeypatch.setattr("downslope.tables.query_order._get_operation_name", lambda _: {}["renamed field"])
    with pytest.raises(ds.DataError, match=r"cannot be inspected.*collect"):
        MODEL.predict(ROWS.filter(col("key") > 3))
