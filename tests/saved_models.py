"""A table in which every value is recognizable, and a search for those values in a model file."""

import base64
import binascii
import io
import json

import numpy as np
import pandas as pd

NUMERIC_COLUMNS = ["x", "z", "cost", "y", "y2"]


def make_table(row_count=120):
    """The firms named "secret" are singletons, or have only missing or zero-weight rows. So has the shop."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.normal(50, 10, row_count) for name in NUMERIC_COLUMNS})
    table = table.assign(cost=table.cost + table.x, y=table.y + table.x, w=rng.uniform(1, 2, row_count))
    index = np.arange(row_count)
    table = table.assign(
        firm=[f"firm{k % 12}" for k in index], year=index // 12 % 5, shop=[f"shop{k % 2}" for k in index]
    )
    table["period"] = index // 2
    table["g"] = np.where(index == 9, "rare", rng.choice(["p", "q"], row_count))
    table.loc[[20, 21, 22], "firm"] = ["secret1", "secret2", "secret3"]
    table.loc[22, ["x", "shop"]] = np.nan, "secret4"
    return table


def save_as_text(model, **options):
    model.save(buffer := io.StringIO(), **options)
    return buffer.getvalue()


def extract_numbers(value):
    """Return every number in a JSON value, with each string also decoded as base64 float64."""
    if isinstance(value, dict | list):
        return np.concatenate([[], *map(extract_numbers, value.values() if isinstance(value, dict) else value)])
    if not isinstance(value, str):
        return np.array([value], dtype=float)
    try:
        content = base64.b64decode(value, validate=True)
    except binascii.Error, ValueError:
        return np.empty(0)
    return np.frombuffer(content[: len(content) // 8 * 8], "<f8")


def find_input_values(text, values):
    """Return the elements of `values` that the file holds, up to sign and a few units of rounding."""
    numbers, values = np.abs(extract_numbers(json.loads(text))), np.abs(np.asarray(values, dtype=float).ravel())
    numbers = np.sort(numbers[np.isfinite(numbers)])
    return values[np.searchsorted(numbers, values * (1 - 1e-14)) < np.searchsorted(numbers, values * (1 + 1e-14))]
