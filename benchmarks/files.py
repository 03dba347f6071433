"""From a file to its fit. The peer is told the file's form, and reads it with its format's usual reader."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import polars_ds as pds

import downslope as ds
from benchmarks.harness import Race, race
from benchmarks.processes import folder
from benchmarks.tables import frame_of

EUROPEAN = {"separator": ";", "decimal_comma": True}


def between_spaces(table, path):
    np.savetxt(path, table, "%10.5f", header=" ".join(table.columns), comments="")


def with_gaps_and_quotes(table, path):
    gaps = pl.when(pl.int_range(pl.len()) % 50 > 0).then("x0").alias("x0")
    table.with_columns(gaps, note=pl.lit('seen, and "fine"')).write_csv(path, null_value="NA")


FORMS = {  # rows, suffix, writer, reader
    "300k-row CSV": (300_000, "csv", pl.DataFrame.write_csv, pl.read_csv),
    "300k-row CSV with gaps and quotes": (300_000, "csv", with_gaps_and_quotes, partial(pl.read_csv, null_values="NA")),
    "300k-row CSV with decimal commas": (
        300_000,
        "csv",
        partial(pl.DataFrame.write_csv, **EUROPEAN),
        partial(pl.read_csv, **EUROPEAN),
    ),
    "300k rows between spaces": (300_000, "txt", between_spaces, partial(pd.read_csv, sep=r"\s+")),
    "300k-row JSON Lines": (300_000, "jsonl", pl.DataFrame.write_ndjson, pl.read_ndjson),
    "300k-row Stata": (300_000, "dta", lambda t, path: t.to_pandas().to_stata(path, write_index=False), pd.read_stata),
    "3M-row Parquet": (3 * 10**6, "parquet", pl.DataFrame.write_parquet, pl.read_parquet),
    "30k-row workbook": (30_000, "xlsx", pl.DataFrame.write_excel, pl.read_excel),
}


def from_a_file(n, suffix, write, read):
    frame, numbers, text = frame_of(n)
    write(pl.from_pandas(frame.drop(columns="g").round(5)), path := folder() / f"table.{suffix}")
    theirs = pds.lin_reg(*numbers, target="y", add_bias=True, null_policy="skip")
    peers = {"its reader and polars-ds": lambda: pl.DataFrame(read(path)).select(theirs).item().to_numpy()[:-1]}
    return Race(lambda: ds.fit(text, path).coef, peers)


for title, form in FORMS.items():
    race(f"file, {title}", *form)(from_a_file)
