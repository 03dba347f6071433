"""Plots, drawn and saved, beside seaborn's; and each on a million rows against itself on a thousand."""

import io
import tempfile

import seaborn
from matplotlib.figure import Figure

import downslope as ds
from benchmarks.harness import Race, problem, race


def saved(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=100)


@race("plot line, 100k rows", 10**5, "regplot")
@race("plot line, 100 rows", 100, "regplot")
@race("plot scatter, 100k rows", 10**5, "scatterplot")
def beside_seaborn(n, kind):
    X, y = problem(n, 1)

    def theirs():
        getattr(seaborn, kind)(x=X[:, 0], y=y, ax=(figure := Figure((7, 4.8), layout="constrained")).add_subplot())
        saved(figure)

    return Race(
        lambda: saved(ds.plot.line(ds.fit(X, y), X, y) if kind == "regplot" else ds.plot.scatter(X, y)),
        {"seaborn": theirs},
    )


def million_against_thousand(kind):
    folder = tempfile.TemporaryDirectory()

    def drawing(n):
        X, y = problem(n, 5)
        fit = ds.fit(X, y, solver=ds.Descent(learning_rate=0.02, epochs=50))
        special = {
            "scatter": lambda: saved(ds.plot.scatter(X, y)),
            "compare": lambda: saved(ds.plot.compare({"Guess": ds.Model([1] * 5), "Fit": fit}, X, y)),
            "animate": lambda: ds.plot.animate(fit, X, y, path=f"{folder.name}/a.gif") and None,
            "report": lambda: ds.report(fit, X, y, path=f"{folder.name}/a.html") and None,
            "explore": lambda: ds.explore(X[:, 0], y, path=f"{folder.name}/a.html") and None,
        }
        return special.get(kind, lambda: saved(getattr(ds.plot, kind)(fit, X, y)))

    return Race(drawing(10**6), {"itself on 1k rows": drawing(1000)}, {"*": 0.25})


STILL = ("scatter", "line", "residuals", "squares", "compare", "surface", "diagnostics")
for kind in (*STILL, "animate", "explore", "report"):
    race(f"plot {kind}, 1M x 5", kind)(million_against_thousand)
