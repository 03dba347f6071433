"""Errors and warnings about archives and options name the real cause."""

import gc
import tempfile
import zipfile

import numpy as np
import pandas as pd
import pytest
from oracles import assert_close

import downslope as ds

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["x", "y"]).assign(a=np.arange(30) % 5)


@pytest.mark.parametrize("cluster", [["a", "a"], ("a", "A"), "a,a", "a + a"])
def test_repeated_cluster_column_is_named(cluster):
    with pytest.raises(ds.DataError, match="cluster names the column 'a' twice"):
        ds.fit("y ~ x", TABLE, cluster=cluster)


def test_empty_zip_is_rejected(tmp_path):
    zipfile.ZipFile(path := tmp_path / "empty.zip", "w").close()
    with pytest.raises(ds.DataError, match="empty zip archive"):
        ds.fit("y ~ x", path)


def test_extracted_file_is_removed_without_a_warning(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    TABLE.to_csv(path := tmp_path / "table.zip", index=False)
    assert ds.fit("y ~ x", path).n == len(TABLE)
    gc.collect()
    assert not [warning for warning in recwarn if str(tmp_path) in str(warning.message)]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("frequency", ["W", "W-WED"])
def test_weekly_periods_are_a_time_column(frequency):
    weeks = np.delete(np.arange(33), [5, 6, 20])
    table = TABLE.assign(t=pd.period_range("2001-11-01", periods=33, freq=frequency)[weeks])
    fit, expected = (ds.fit("y ~ lag(x, time=t)", data) for data in (table[::-1], TABLE.assign(t=weeks)))
    assert fit.n == 27
    assert_close(fit.coef, expected.coef)
    for data in (table, table.to_dict("records")):
        assert_close(fit.predict(data), expected.predict(TABLE.assign(t=weeks)))
