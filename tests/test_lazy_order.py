"""Rows of lazy sources are paired by position only where their order is guaranteed."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars import col

import downslope as ds

ROW_COUNT = 600
GENERATOR = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"id": GENERATOR.permutation(ROW_COUNT), "key": GENERATOR.integers(0, 30, ROW_COUNT)}
    | {"x": (x := GENERATOR.normal(size=ROW_COUNT)), "y": 2 * x}
)
ROWS = pl.from_pandas(TABLE).lazy()
LOOKUP = pl.LazyFrame({"key": range(30), "value": range(30)})
REPEATED_LOOKUP = pl.concat([LOOKUP, LOOKUP.with_columns(value=-col("value"))])
JOINED = ROWS.join(LOOKUP, on="key")
MEANS = col("x", "y").mean()

UNORDERED_QUERIES = {
    "value_counts": (ROWS.select(col("key").value_counts()).unnest("key").select(x="key", y=2 * col("key")), "value_c"),
    "top_k": (ROWS.top_k(100, by="key"), "top_k"),
    "sort_head": (ROWS.sort("key").head(100), "sort"),
    "sort_with_ties": (ROWS.sort("key"), "sort"),
    "sort_head_sort": (ROWS.sort("key").head(100).sort("id"), "sort"),
    "join": (JOINED, "join"),
    "join_stable_sort": (JOINED.sort("key", maintain_order=True), "join"),
    "join_head_sort": (JOINED.head(100).sort("id"), "join"),
    "join_row_index_sort": (JOINED.with_row_index().sort("index"), "join"),
    "join_shift_sort": (JOINED.with_columns(col("x", "y").shift(fill_value=0)).sort("id"), "join"),
    "join_series_sort": (JOINED.with_columns(rank=pl.Series(range(ROW_COUNT))).sort("rank"), "join"),
    "join_first_sort": (JOINED.group_by("key").agg(col("x", "y").first()).sort("key"), "join"),
    "join_repeated_keys": (ROWS.join(REPEATED_LOOKUP, on="key", maintain_order="left"), "join"),
    "concat_of_join": (pl.concat([ROWS.sort("id"), JOINED.drop("value")]), "join"),
    "group_by": (ROWS.group_by("key").agg(MEANS), "group_by"),
    "unique": (ROWS.unique(), "unique"),
    "unique_any_sort": (ROWS.unique("key").sort("key"), "unique"),
    "sort_by": (ROWS.select(col("x", "y").sort_by("key")), "SortBy"),
    "shuffle": (ROWS.select(col("x", "y").shuffle()), "shuffle"),
    "random_rank": (ROWS.filter(col("key").rank("random") < 100), "rank.random"),
    "window_explode": (ROWS.select(col("x", "y").over("key", mapping_strategy="explode")), "explode"),
    "python_function": (ROWS.map_batches(lambda frame: frame), "cannot be inspected"),
    "sql_sort": (ROWS.sort("id").sql("select x, y, key as id from self order by 3"), "sort"),
}
ORDERED_QUERIES = {
    "row_wise": ROWS.filter(col("key").is_in([1, 2, 3])).with_columns(z=col("x").abs().log() - col("x").mean()),
    "positional": ROWS.with_row_index().with_columns(z=col("x").shift().over("key")).reverse().head(100),
    "missing_values": ROWS.fill_nan(0).fill_null(0).drop_nulls().rename({"key": "group"}).cast({"id": pl.String}),
    "stable_sort": ROWS.sort("key", maintain_order=True).head(100),
    "unique_sort": ROWS.sort("id"),
    "two_key_sort": JOINED.sort("key", -col("id"), descending=True),
    "unique_top_k": JOINED.top_k(100, by="id").sort("id"),
    "group_by_sort": JOINED.group_by("key").agg(MEANS).sort("key"),
    "ordered_group_by": ROWS.group_by("key", maintain_order=True).agg(col("x", "y").first()),
    "ordered_unique": ROWS.unique("key", keep="first", maintain_order=True),
    "lookup_join": ROWS.join(LOOKUP.unique(), on="key", how="left", maintain_order="left"),
    "right_lookup_join": LOOKUP.join(ROWS, on="key", maintain_order="right"),
    "ordered_join": ROWS.join(REPEATED_LOOKUP, on="key", maintain_order="left_right"),
    "asof_join": ROWS.sort("id").join_asof(LOOKUP, left_on="id", right_on="key"),
    "concat": pl.concat([ROWS, ROWS.sort("id")]),
}


@pytest.mark.parametrize("operation", UNORDERED_QUERIES)
def test_unordered_queries_are_rejected_or_paired_correctly(operation):
    query, cause = UNORDERED_QUERIES[operation]
    collected, model = query.collect(), ds.fit("y ~ x", TABLE)
    for call in (
        lambda: ds.fit(query.select("x"), collected["y"]),
        lambda: ds.fit("y ~ x", query, weights=np.ones(len(collected))),
        lambda: model.predict(query),
    ):
        with pytest.raises(ds.DataError, match=f"another order.*{cause}.*collect|other rows"):
            call()
    with pytest.raises(ds.DataError, match=cause):
        ds.fit(query.select("x"), query.select("y"))


@pytest.mark.parametrize("operation", ORDERED_QUERIES)
def test_ordered_queries_are_paired_correctly(operation):
    query = ORDERED_QUERIES[operation]
    fit = ds.fit(query.select("x"), query.select("y"))
    assert fit.coef.item() == pytest.approx(2)
    assert ds.fit("y ~ x", TABLE).predict(query) == pytest.approx(query.collect()["y"].to_numpy())


def test_sorted_file_scan_is_paired_correctly(tmp_path):
    TABLE.to_parquet(tmp_path / "rows.parquet")
    query = pl.scan_parquet(tmp_path / "rows.parquet").filter(col("key") > 3).sort("id")
    assert ds.fit(query.select("x"), query.select("y")).coef.item() == pytest.approx(2)


DASK_LOOKUP = LOOKUP.collect().to_pandas()
UNORDERED_DASK_OPERATIONS = {
    "sort_with_ties": lambda frame: frame.sort_values("key"),
    "merge": lambda frame: frame.merge(dd.from_pandas(DASK_LOOKUP, 3), on="key"),
    "single_partition_left": lambda frame: dd.from_pandas(DASK_LOOKUP, 1).merge(frame, on="key"),
    "first_then_sort": lambda frame: frame.shuffle("id").groupby("key").first().reset_index().sort_values("key"),
    "deduplicate_then_sort": lambda frame: frame.shuffle("id").drop_duplicates("key").sort_values("key"),
}
ORDERED_DASK_OPERATIONS = {
    "filter": lambda frame: frame[frame.key > 3].repartition(npartitions=2),
    "lookup": lambda frame: frame.merge(DASK_LOOKUP, on="key"),
    "merge_then_sort": lambda frame: frame.merge(dd.from_pandas(DASK_LOOKUP, 3), on="key").sort_values("id"),
    "mean_then_sort": lambda frame: frame.shuffle("id").groupby("key").mean().reset_index().sort_values("key"),
}


@pytest.mark.parametrize("method", ["disk", "tasks"])
@pytest.mark.parametrize("operation", UNORDERED_DASK_OPERATIONS)
def test_unordered_dask_frames_are_rejected(operation, method):
    with dask.config.set({"dataframe.shuffle.method": method}):
        frame = UNORDERED_DASK_OPERATIONS[operation](dd.from_pandas(TABLE, 3))
        with pytest.raises(ds.DataError, match="another order"):
            ds.fit(frame[["x"]], frame.compute().y.to_numpy())


@pytest.mark.parametrize("operation", ORDERED_DASK_OPERATIONS)
def test_ordered_dask_frames_are_paired_correctly(operation):
    frame = ORDERED_DASK_OPERATIONS[operation](dd.from_pandas(TABLE, 3))
    assert ds.fit(frame[["x"]], frame.compute().y.to_numpy()).coef.item() == pytest.approx(2)
