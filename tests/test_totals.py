import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import downslope as ds

DOORS = {
    "pandas": lambda table, _: ("y ~ x", table),
    "logs": lambda table, _: ("log(y) ~ poly(x, 2)", table),
    "lazy": lambda table, _: ("y ~ x", pl.from_pandas(table).lazy()),
    "Dask": lambda table, _: ("y ~ x", dd.from_pandas(table, 3)),
    "CSV": lambda table, folder: ("y ~ x", table.to_csv(folder / "t.csv", index=False) or folder / "t.csv"),
    "Parquet": lambda table, folder: ("y ~ x", table.to_parquet(folder / "t.parquet") or folder / "t.parquet"),
}
PAIRS = {
    "X and y": lambda table, _: (table[["x"]], table.y),
    "arrays": lambda table, _: (table.x.to_numpy(), table.y.to_numpy()),
    "Dask X and y": lambda table, _: ((frame := dd.from_pandas(table, 3))[["x"]], frame.y),
}


def sales(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 10, n).round(2)
    return pd.DataFrame({"item": "a", "x": x, "y": (100 - 3 * x + rng.normal(size=n)).round()})


def with_row(table, label, x, y, first=False):
    row = pd.DataFrame({"item": [label], "x": [x], "y": [y]})
    return pd.concat([row, table] if first else [table, row], ignore_index=True)


@pytest.mark.parametrize("door", DOORS | PAIRS)
@pytest.mark.parametrize("n", [8, 300_000])
@pytest.mark.parametrize("first", [True, False])
def test_a_total_needs_no_label(door, n, first, tmp_path):
    table = sales(n)
    data = (DOORS | PAIRS)[door](with_row(table, "", table.x.sum(), table.y.sum(), first), tmp_path)
    place = (2 if first else n + 2) if door == "CSV" else (0 if first else n)
    with pytest.raises(ds.DataError, match=rf"(line|Row) {place}\b.*totals row"):
        ds.fit(*data)


def labelled(kind):
    table = sales(40)
    x, y, part = table.x.sum(), table.y.sum(), table[:9]
    subtotal = ("Subtotal", part.x.sum(), part.y.sum())
    return {
        "rounded": with_row(table, "All", round(x), round(y, -1)),
        "outdated": with_row(table, "Total:", 1.3 * x, 1.2 * y),
        "a sum beside an average": with_row(table, "", x / 40, y),
        "average": with_row(table, "Mean", x / 40, y / 40),
        "deviation": with_row(table, "SD", table.x.std(), table.y.std()),
        "total, then more": with_row(with_row(table, "", x, y), "", 40, 40),
        "at both ends": with_row(with_row(table, "", x, y), "", x, y, first=True),
        "sorted into the middle": pd.concat([table[:20], with_row(table, "Total", x, y)[-1:], table[20:]]),
        "subtotal below": pd.concat([with_row(part, *subtotal), table[9:]]),
        "subtotal above": with_row(table, *subtotal, first=True),
    }[kind].reset_index(drop=True)


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize(
    "kind",
    [
        *("rounded", "outdated", "a sum beside an average", "average", "deviation", "total, then more", "at both ends"),
        *("sorted into the middle", "subtotal below", "subtotal above"),
    ],
)
def test_other_rows_of_totals(door, kind, tmp_path):
    with pytest.raises(ds.DataError, match="totals row"):
        ds.fit(*DOORS[door](labelled(kind), tmp_path))


def test_a_total_in_the_index_or_in_each_file(tmp_path):
    table = sales(30)[["x", "y"]]
    table.loc["Total"] = table.sum().round()
    for data in (("y ~ x", table), (table[["x"]], table.y)):
        with pytest.raises(ds.DataError, match=r"Row 30 \(index Total\)"):
            ds.fit(*data)
    for number in range(3):
        part = sales(30, number)
        (with_row(part, "", part.x.sum(), part.y.sum()) if number == 1 else part).to_csv(tmp_path / f"{number}.csv")
    with pytest.raises(ds.DataError, match="1.csv, line 32"):
        ds.fit("y ~ x", tmp_path / "*.csv")


@pytest.mark.parametrize("door", DOORS | PAIRS)
@pytest.mark.parametrize(
    ("label", "shares"), [("", (1.02, 0.99)), ("", (50, 50)), ("", (1, 0.3)), ("Total", (0.2, 0.2))]
)
def test_a_merely_large_row_is_no_total(door, label, shares, tmp_path):
    table = sales(100)
    table = with_row(table, label, shares[0] * table.x.sum(), shares[1] * table.y.sum())
    assert ds.fit(*(DOORS | PAIRS)[door](table, tmp_path)).n == 101


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.integers(3, 25), st.sampled_from(["signs", "counts", "rare", "centred"]))
def test_small_whole_numbers_are_left_alone(seed, n, kind):
    rng = np.random.default_rng(seed)
    values = {
        "signs": rng.integers(-2, 3, (n, 3)),
        "counts": rng.poisson(0.5, (n, 3)),
        "rare": rng.random((n, 3)) < 0.1,
    }
    table = values.get(kind, np.vstack([half := rng.normal(size=(n, 3)), -half, np.zeros((1, 3))]))
    assert ds.fit(table[:, 1:], table[:, 0]).n == len(table)


def test_a_series_that_doubles_has_no_total():
    assert ds.fit("y ~ x", {"x": 2.0 ** np.arange(30), "y": 3 * 2.0 ** np.arange(30) + 5}).n == 30


@pytest.mark.parametrize("seed", range(40))
def test_a_level_may_be_called_average_or_total(seed):
    rng = np.random.default_rng(seed)
    table = {"height": rng.normal(170, 3, 200).round(), "days": rng.integers(1, 8, 200)}
    table |= {"health": rng.choice(["Good", "Average"], 200), "knee": rng.choice(["Total knee", "Partial"], 200)}
    assert [ds.fit(formula, table).n for formula in ("height ~ health", "days ~ knee", "days ~ health")] == [200] * 3


@pytest.mark.parametrize("first", [True, False])
def test_subtotals_that_share_a_label(first):
    parts = [with_row(part, "Total", part.x.sum(), part.y.sum(), first) for part in map(sales, (5, 9, 4), range(3))]
    with pytest.raises(ds.DataError, match=f"Row {0 if first else 5}: the row labelled 'Total'"):
        ds.fit("y ~ x", pd.concat(parts, ignore_index=True))


def test_a_total_sorted_among_the_names_of_an_index():
    table = sales(8)[["x", "y"]].set_axis(list("ABCDUVWX"))
    table.loc["Total"] = table.sum()
    with pytest.raises(ds.DataError, match=r"Row 4 \(index Total\)"):
        ds.fit(table.sort_index()[["x"]], table.sort_index().y)
