"""Panels of workers and firms."""

import numpy as np

YEARS = 10
REGRESSORS = [f"x{k}" for k in range(5)]


def workers_and_firms(workers, firms, kind, first=0):
    """Columns. Firms are "mixed" at random, also in "shuffled" rows; in a "ring"; or left by few "movers".

    Those are 3% a year, and nine in ten go to a neighbour.
    """
    rng, n = np.random.default_rng(first), workers * YEARS
    firm = np.arange(n) % firms if kind == "ring" else rng.integers(0, firms, n)
    if kind == "movers":
        steps = np.where(rng.random(n) < 0.9, rng.integers(-5, 6, n), firm) * (rng.random(n) < 0.03)
        firm = (firm[::YEARS, None] + steps.reshape(workers, YEARS).cumsum(axis=1)).ravel() % firms
    table = {"worker": np.arange(first, first + workers).repeat(YEARS), "firm": firm}
    table["year"] = np.tile(np.arange(2000, 2000 + YEARS), workers)
    shared, noise = rng.normal(size=workers).repeat(YEARS) + np.sin(firm) + table["year"] % 3, rng.normal(size=n)
    table |= {name: rng.normal(size=n) + shared / 2 for name in (*REGRESSORS, "cost", "tax")}
    table["price"] = table["cost"] - table["tax"] + noise + rng.normal(size=n)
    table["y"] = sum(table[name] for name in (*REGRESSORS, "price")) + shared + noise
    order = rng.permutation(n) if kind == "shuffled" else slice(None)
    return {name: column[order] for name, column in table.items()}
