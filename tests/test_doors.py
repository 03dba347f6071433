"""One table gives one answer through every door, or a refusal."""

import datetime
import zoneinfo
from decimal import Decimal

import dask
import dask.array as da
import dask.dataframe as dd
import dateutil.tz
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import xlsxwriter
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from oracles import assert_close, parameters

import downslope as ds

FORMULA = "y ~ x + k + flag + g + d + I(weekday(d) > 5)"
ZONES = [None, "UTC", "Asia/Tokyo", "America/New_York", "+05:30", dateutil.tz.gettz("Australia/Adelaide")]
INDEXES = {
    "plain": lambda rng, n: np.arange(n),
    "shuffled": lambda rng, n: rng.permutation(n) + 7,
    "repeated": lambda rng, n: rng.integers(0, 5, n),
    "text": lambda rng, n: [f"r{k}" for k in rng.permutation(n)],
}


def random_table(seed, zone, index):
    rng, n = np.random.default_rng(seed), 90
    when = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 9000, n), "h"))
    table = pd.DataFrame({"x": rng.normal(size=n), "w": rng.uniform(0.5, 2, n), "y": rng.normal(size=n)})
    table["k"], table["flag"] = pd.array(rng.integers(-9, 90, n), "Int64"), pd.array(rng.random(n) < 0.5, "boolean")
    table["g"] = pd.array(rng.choice(["Zed", "b", "a b", "é"], n), "string")
    table["d"] = when if zone is None else when.dt.tz_localize("UTC").dt.tz_convert(zone)
    table["id"] = pd.array(rng.choice([1, 2**53, 2**62]) + rng.integers(0, 20, n), "Int64")
    for name in table:
        table.loc[rng.choice(n, rng.integers(0, 3)), name] = None
    return table.set_axis(INDEXES[index](rng, n))


def by_hand(table):
    rows = table.dropna()
    instants = rows.d if rows.d.dt.tz is None else rows.d.dt.tz_localize(None)  # beside weekday(d), d is local
    days = (instants - pd.Timestamp(0)) / pd.Timedelta(days=1) - 19_900
    levels = [rows.g == level for level in sorted(set(rows.g))[1:]]
    X = np.array([np.ones(len(rows)), rows.x, rows.k, rows.flag, *levels, days, rows.d.dt.day_of_week > 4], float).T
    groups = {"groups": rows.id.factorize()[0]}
    peer = sm.WLS(rows.y.to_numpy(), X, rows.w.to_numpy()).fit(cov_type="cluster", cov_kwds=groups)
    return len(rows), peer.params[1:], peer.bse[1:]


def cells(column, gap=None):
    return [gap if pd.isna(cell) else cell for cell in column.astype(object)]


def masked(column):
    if column.dtype.kind in "fib":
        filled = column.fillna(column.dropna().iloc[0]).to_numpy(getattr(column.dtype, "numpy_dtype", float))
        return np.ma.array(filled, mask=column.isna().to_numpy())
    return np.ma.array(np.array(cells(column, "hidden"), object), mask=column.isna().to_numpy())


def saved(write, name):
    def door(table, folder):
        write(table, folder / name)
        return folder / name

    return door


def workbook(table, path):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        sheet, as_text = book.add_worksheet(), ["id", "d"] if table.d.dt.tz else ["id"]
        for k, name in enumerate(table):
            sheet.write_column(0, k, [name, *(str(c) if c and name in as_text else c for c in cells(table[name]))])


def hive(table, folder):
    table.to_parquet(folder / "parts", partition_cols=["g"], index=False)
    return folder / "parts" / "**" / "*"


def polars(table, _):
    return pl.from_arrow(pa.Table.from_pandas(table, preserve_index=False))


def dask_frame(table, _=None):
    return dd.from_pandas(table.assign(key=np.arange(len(table)) % 7), 3, sort=False)


def dask_parquet(table, folder):
    dask_frame(table).to_parquet(folder / "dask", write_index=False)
    return dd.read_parquet(folder / "dask")


DOORS = {
    "pandas": lambda table, _: table,
    "objects": lambda table, _: table.astype(object),
    "pandas on Arrow": lambda table, _: pa.Table.from_pandas(table).to_pandas(types_mapper=pd.ArrowDtype),
    "categorical": lambda table, _: table.astype({"g": "category", "id": "category"}),
    "series": lambda table, _: dict(table),
    "extension arrays": lambda table, _: {name: table[name].array for name in table},
    "lists": lambda table, _: {name: cells(table[name]) for name in table},
    "lists with NaN": lambda table, _: {name: cells(table[name], np.nan) for name in table},
    "lists of NumPy's scalars": lambda table, _: {name: list(masked(table[name])) for name in table},
    "decimals": lambda table, _: dict(table) | {"id": pl.Series([c and Decimal(c) for c in cells(table.id)])},
    "object arrays": lambda table, _: {name: table[name].to_numpy(object) for name in table},
    "masked arrays": lambda table, _: {name: masked(table[name]) for name in table},
    "Arrow": lambda table, _: pa.Table.from_pandas(table),
    "CSV": saved(lambda table, path: table.to_csv(path), "t.csv"),
    "German CSV": saved(lambda table, path: table.to_csv(path, sep=";", decimal=","), "t.csv"),
    "workbook": saved(workbook, "t.xlsx"),
    "Dask": dask_frame,
    "Dask from Parquet": dask_parquet,
    "Dask, shuffled": lambda table, _: dask_frame(table).shuffle("key"),
    "Dask, merged": lambda table, _: dask_frame(table).merge(dd.from_pandas(pd.DataFrame({"key": range(7)}), 3)),
}
POLARS_DOORS = {
    "Parquet": saved(lambda table, path: table.to_parquet(path), "t.parquet"),
    "Hive": hive,
    "Polars": polars,
    "lazy": lambda table, _: polars(table, _).lazy(),
    "lazy, unique": lambda table, _: polars(table, _).lazy().unique(),
    "lazy, grouped": lambda table, _: polars(table, _).lazy().with_row_index().group_by("index").first(),
}


@pytest.mark.parametrize("door", DOORS | POLARS_DOORS)
@settings(max_examples=6, phases=[Phase.generate])
@given(st.integers(0, 10**6), st.sampled_from(ZONES), st.sampled_from(list(INDEXES)))
def test_random_tables_give_one_answer(tmp_path_factory, door, seed, zone, index):
    zone = "Asia/Kolkata" if door in POLARS_DOORS and zone == "+05:30" else zone  # Polars has no such zone
    table = random_table(seed, zone, index)
    data = (DOORS | POLARS_DOORS)[door](table, tmp_path_factory.mktemp("door"))
    fit, (n, coef, errors) = ds.fit(FORMULA, data, weights="w", cluster="id"), by_hand(table)
    assert (fit.n, fit.n_dropped, fit.names[3:6]) == (n, 90 - n, ["g[T.a b]", "g[T.b]", "g[T.é]"])
    assert_close([fit.coef, fit.std_errors[1:]], [coef, errors], 1e-7)
    if door.endswith(("shuffled", "merged", "unique", "grouped")):
        with pytest.raises(ds.DataError, match="another order"):
            fit.predict(data)
    else:
        arrange = np.sort if door == "Hive" else np.asarray
        assert_close(arrange(fit.predict(data)), arrange(fit.predict(table)), 1e-9)


@pytest.mark.parametrize("door", [door for door in DOORS if "CSV" not in door and door != "workbook"])
def test_x_and_y_give_the_formula_s_answer(door, tmp_path):
    table, names = random_table(1, "+05:30", "shuffled").dropna(), ["x", "k", "flag", "d"]
    data = DOORS[door](table, tmp_path)
    X = (
        {name: data[name] for name in names}
        if isinstance(data, dict)
        else data.select(names)
        if door == "Arrow"
        else data[names]
    )
    fit = ds.fit(X, data["y"], weights=data["w"], cluster=data["id"])
    assert_close(
        fit.table()[:, 1:], ds.fit("y ~ x + k + flag + d", table, weights="w", cluster="id").table()[:, 1:], 1e-7
    )


@pytest.fixture
def line():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=2000), "k": rng.integers(0, 40, 2000), "a": 1.5, "b": "text"})
    return table.assign(y=2 * table.x + rng.normal(size=2000) / 100, w=1 + (table.x > 0), t=rng.permutation(2000))


MOVES = {
    "nothing": lambda frame: frame,
    "filter": lambda frame: frame[frame.k > 3],
    "sample": lambda frame: frame.sample(frac=0.7, random_state=1),
    "set_index": lambda frame: frame.set_index("t"),
    "sort": lambda frame: frame.sort_values("w"),
    "merge": lambda frame: frame.merge(dd.from_pandas(pd.DataFrame({"k": range(40)}), 5), broadcast=False),
    "broadcast": lambda frame: frame.merge(dd.from_pandas(pd.DataFrame({"k": range(40)}), 2), broadcast=True),
    "drop_duplicates": lambda frame: frame.drop_duplicates(),
    "groupby": lambda frame: frame.groupby("t")[["x", "y", "w", "k"]].mean(split_out=3),
    "shuffle, then more": lambda frame: (moved := frame.shuffle("k"))[moved.k > 3].assign(z=1).reset_index(),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("from_parquet", [False, True])
def test_dask_inputs_come_from_one_evaluation(line, move, from_parquet, tmp_path):
    frame = dd.from_pandas(line, 12)
    if from_parquet:
        frame.to_parquet(tmp_path, write_index=False)
        frame = dd.read_parquet(tmp_path)
    moved = MOVES[move](frame)
    fits = [
        ds.fit(moved[["x"]], moved.y, weights=moved.w, cluster=moved.k),
        ds.fit("y ~ x", moved, weights="w", cluster="k"),
    ]
    expected = ds.fit("y ~ x", moved.compute(), weights="w", cluster="k")
    for fit in fits:
        assert_close(fit.table()[:, 1:3], expected.table()[:, 1:3], 1e-9)


def test_dask_inputs_from_several_sources(line):
    X, expected = dd.from_pandas(line, 7)[["x"]], ds.fit(line[["x"]], line.y).coef
    for y in (line.y, line.y.to_numpy(), dd.from_pandas(line, 3).y, da.from_array(line.y.to_numpy(), 300)):
        assert_close(ds.fit(X, y).coef, expected)
    for y in (line.y.sort_values(), dd.from_pandas(line[::-1], 3, sort=False).y):
        with pytest.raises(ds.DataError, match="may not belong together"):
            ds.fit(X, y)
    whole = dd.from_pandas(line, 7).shuffle("k")[["x", "y"]].to_dask_array(lengths=True)
    assert_close(ds.fit(whole[:, :1], whole[:, 1]).coef, expected)


def reordering(line, kind):
    if kind == "Dask":
        return dd.from_pandas(line, 8).shuffle("k")
    if kind == "Dask, with ties":
        return dd.from_pandas(line, 8).sort_values("k")
    if kind == "Dask, by a function":
        return dd.from_pandas(line, 8).map_partitions(lambda part: part.sample(frac=1))
    if kind == "Polars, by a function":
        return pl.from_pandas(line).lazy().map_batches(lambda frame: frame.sample(fraction=1, shuffle=True))
    return pl.from_pandas(line).lazy().unique()


@pytest.mark.parametrize("kind", ["Dask", "Dask, with ties", "Dask, by a function", "Polars", "Polars, by a function"])
def test_what_depends_on_the_order_is_refused(line, kind, monkeypatch):
    monkeypatch.setattr("downslope.tables.reader.KEPT_BYTES", 0)
    table, fit = reordering(line, kind), ds.fit("y ~ x", line)
    X, y = (table.select("x"), table.select("y")) if kind.startswith("Polars") else (table[["x"]], table.y)
    for call in (
        lambda: ds.fit("y ~ x", table, holdout=0.2),
        lambda: ds.fit("y ~ x", table, se="hac"),
        lambda: ds.fit("y ~ x", table, weights=line.w.to_numpy()),
        lambda: ds.fit(X, line.y.to_numpy()),
        lambda: ds.cross_validate("y ~ scale(x)", table),
        lambda: fit.predict(table),
        lambda: fit.influence(table),
    ):
        with pytest.raises(ds.DataError, match="another order.*persist"):
            call()
    for options in ({"se": "hc3"}, {"cluster": "k", "holdout": 0.2}, {"solver": ds.Descent(batch_size=50)}):
        assert_close(
            ds.fit("y ~ x", table, **options).table()[:, 1:3], ds.fit("y ~ x", line, **options).table()[:, 1:3], 1e-7
        )
    assert_close(ds.cross_validate("y ~ x", table)["mse"].mean(), 1e-4, 0.1)
    assert [finding.kind for finding in fit.check(table)] == []
    if kind.startswith("Dask") and "function" not in kind:
        for pair in ((line[["x"]], y), (X.values, y.values), ({"x": table.x}, y)):
            with pytest.raises(ds.DataError, match="another order"):
                ds.fit(*pair)


def test_an_order_that_is_fixed_can_be_relied_on(line):
    query, frame = pl.from_pandas(line).lazy(), dd.from_pandas(line, 8)
    lookup = pl.LazyFrame({"k": range(40)})
    expected = ds.fit("y ~ x", ordered := line.sort_values("t"), se="hac", holdout=0.2)
    for table in (
        frame.set_index("t"),
        frame.sort_values("t").assign(z=1),
        query.group_by("t").agg(pl.col("x", "y").mean()).sort("t"),
        query.sort("t").join(lookup, on="k", maintain_order="left"),
    ):
        assert_close(ds.fit("y ~ x", table, se="hac", holdout=0.2).cov, expected.cov)
        assert_close(expected.predict(table), expected.predict(ordered))
    kept = frame.shuffle("k").persist()
    assert_close(expected.predict(kept), expected.predict(kept.compute()))
    assert ds.fit("y ~ x", query.unique(), holdout=0.2).holdout.n == 400  # short enough to be evaluated once


@pytest.mark.parametrize("change", ["loses rows", "gains rows", "other values"])
@pytest.mark.parametrize("door", ["Dask", "Dask arrays", "Polars"])
def test_every_pass_must_see_the_same_rows(line, change, door, monkeypatch):
    monkeypatch.setattr("downslope.tables.reader.KEPT_BYTES", 0)
    monkeypatch.setattr("downslope.design.formula_encoding.KEPT_CELLS", 0)
    calls = iter(range(1000))

    def load():
        call = next(calls)
        rows = {"loses rows": line[call:], "gains rows": line[: 1500 + call], "other values": line}[change]
        return rows.assign(y=rows.y + call * (change == "other values"))[["x", "y"]]

    if door == "Dask":
        data = "y ~ x", dd.from_delayed([dask.delayed(load)()], meta=line[["x", "y"]][:0])
    elif door == "Polars":
        data = "y ~ x", pl.defer(lambda: pl.from_pandas(load()), schema={"x": pl.Float64, "y": pl.Float64})
    else:
        whole = da.from_delayed(dask.delayed(lambda: load().to_numpy())(), (2000, 2), float)
        data = whole[:, :1], whole[:, 1]
    for options in ({"se": "hc1"}, {"solver": ds.Descent(learning_rate=0.01, batch_size=50, epochs=1)}):
        with pytest.raises(ds.DataError, match="other rows when it was read again"):
            ds.fit(*data, **options)


def test_labelled_inputs_must_have_the_same_labels(line):
    other, X = line.sort_values("t"), line[["x"]]
    fit = ds.fit("y ~ x", line, weights="w")
    for call in (
        lambda: ds.fit(X.to_numpy(), line.y, weights=other.w),
        lambda: ds.fit(X, line.y.to_numpy(), cluster=other.k),
        lambda: ds.fit({"x": line.x, "k": other.k}, line.y.to_numpy()),
        lambda: ds.fit("y ~ x", dict(line), weights=other.w),
        lambda: ds.fit("y ~ x", dd.from_pandas(line, 3), cluster=other.k),
        lambda: ds.fit("y ~ x", line[:100], weights=line.w[100:200]),
        lambda: ds.fit(X, line.y).evaluate(X, other.y),
        lambda: fit.interval(line, weights=other.w),
    ):
        with pytest.raises(ds.DataError, match="may not belong together.*to_numpy"):
            call()


def test_columns_are_matched_by_name_through_every_door(line):
    fit = ds.fit(line[["x", "k"]], line[["y", "w"]])
    swapped = line[["w", "k", "y", "x"]]
    for door in (dict, pl.from_pandas, pa.Table.from_pandas, lambda table: dd.from_pandas(table, 2)):
        assert_close(fit.evaluate(door(swapped), door(swapped[["w", "y"]])).rmse, fit.rmse)


def test_masks_and_mixed_cells_in_arrays():
    rows = np.ma.masked_equal([[1.0, 2], [3, -9], [4, 1]], -9)
    model = ds.Model([1.0, 10.0])
    for new in (rows, list(rows), rows.tolist(), [[1, Decimal(2)], [3, pd.NA], [np.int8(4), True]]):
        assert_close(model.predict(new), [21, np.nan, 14])


def test_times_with_their_own_offsets():
    zones = [zoneinfo.ZoneInfo("Pacific/Auckland"), datetime.timezone(datetime.timedelta(hours=-11))]
    times = [datetime.datetime(2024, 1, day, 1 + 21 * (day % 2), tzinfo=zones[day % 2]) for day in range(1, 29)]
    weekend = [float(time.weekday() > 4) for time in times]
    assert_close(parameters(ds.fit("y ~ I(weekday(d) > 5)", {"d": times, "y": weekend})), [0, 1], 0, 1e-12)
    assert_close(ds.fit("d ~ 1", {"d": times}).intercept, np.mean([time.timestamp() for time in times]) / 86400)
    with pytest.raises(ds.DataError, match="with a zone and times without"):
        ds.fit("d ~ 1", {"d": [*times, datetime.datetime(2024, 1, 1)]})


def test_long_identifiers_that_became_floats_are_refused(line):
    with pytest.raises(ds.DataError, match="lose their last digits"):
        ds.fit("y ~ x", line.assign(k=1.4e18 + 100.0 * line.k), cluster="k")


def test_equal_labels_may_differ_in_type(line):
    assert ds.fit(line[["x"]], line.y.set_axis(line.index.astype("Int64"))).n == len(line)


def test_a_masked_dask_array_is_missing_values():
    with pytest.raises(ds.DataError, match="missing value .* row 2"):
        ds.fit(da.from_array(np.ma.masked_equal([[1.0], [2], [-9], [4]], -9)), [1, 2, 3, 5])
