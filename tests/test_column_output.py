"""`downslope predict` writes every column type to every output."""

import datetime
import decimal

import pandas as pd
import polars as pl
import pyreadstat
import pytest

import downslope as ds
from downslope.cli.saved import predict

X = [1.0, 2.0]
COLUMNS = {  # with the first cell as text
    "duration": (pl.Series([datetime.timedelta(hours=36), None]), "1.5"),
    "time": (pl.Series([datetime.time(1, 2), None]), "01:02:00.000000000"),
    "binary": (pl.Series([b"\xffa", None]), "ff61"),
    "list": (pl.Series([[1, 2], None]), "[1,2]"),
    "array": (pl.Series([[1.5, 2], None], dtype=pl.Array(pl.Float64, 2)), "[1.5,2.0]"),
    "struct": (pl.Series([{"a": "b", "c": [datetime.date(2020, 1, 2)]}, None]), '{"a":"b","c":["2020-01-02"]}'),
    "decimal": (pl.Series([decimal.Decimal("1.50"), None]), "1.50"),
    "float16": (pl.Series([1.5, None], dtype=pl.Float16), "1.5"),
    "int128": (pl.Series([2**100, None], dtype=pl.Int128), str(2**100)),
    "categorical": (pl.Series(["a", None], dtype=pl.Categorical), "a"),
    "null": (pl.Series([None, None]), None),
}


def run_predict(path, output):
    ds.fit("y ~ x", {"x": [0, 1, 3], "y": [0, 2, 6]}).save(model := path.with_name("model.json"))
    predict.main([str(model), str(path), "--output", str(output)], standalone_mode=False)
    if output.suffix == ".parquet":
        return pl.read_parquet(output)
    return pl.read_csv(output, separator="\t" if output.suffix == ".tsv" else ",", infer_schema=False)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".csv.gz", ".parquet"])
def test_every_column_type_is_written(suffix, tmp_path):
    table = pl.DataFrame({"x": X} | {name: column for name, (column, _) in COLUMNS.items()})
    table.write_ipc(path := tmp_path / "table.arrow")
    written = run_predict(path, tmp_path / f"output{suffix}")
    assert written["prediction"].cast(pl.Float64).to_list() == pytest.approx([2, 4])
    if suffix == ".parquet":
        assert written.drop("prediction").equals(table)
    else:
        assert written.select(list(COLUMNS)).rows() == [tuple(text for _, text in COLUMNS.values()), (None,) * 11]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(
    ("write_file", "formats"),
    [(pyreadstat.write_sav, {"t": "TIME8", "d": "DATE11"}), (pyreadstat.write_xport, {"t": "TIME8.", "d": "DATE9."})],
)
def test_unused_durations_and_invalid_dates_are_written(write_file, formats, suffix, tmp_path):
    frame = pd.DataFrame({"x": X, "t": [43_200.0, 0], "d": [1, 1e14]})
    write_file(frame, path := tmp_path / "table", variable_format=formats)
    written = run_predict(path, tmp_path / f"output{suffix}")
    assert written["t"][0] == ("0.5" if suffix == ".csv" else datetime.timedelta(hours=12))
    assert written["d"].cast(pl.Float64).to_list() == [1, 1e14]
