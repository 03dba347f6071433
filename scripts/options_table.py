"""Write the table in docs/models.md from what the estimators declare: `make docs`.

Each cell is the answer of `choosing.choose`, which reads no rows.
"""

import re
from pathlib import Path

import scipy.sparse

import downslope as ds
from downslope.choosing import choose
from downslope.linalg.exact import MAX_SPARSE_FACTOR
from downslope.spec import Spec

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
MARKED = re.compile(r"(?<=<!-- `make docs` writes this table\. -->\n\n)(\|.*\n)*")

FORMULA = "y ~ x + z"
WIDE = scipy.sparse.random_array((400, MAX_SPARSE_FACTOR + 1), density=0.002, format="csr", random_state=0)

# A column: the first argument of `fit`, and the options that ask for the model.
MODELS = {
    "Least squares": (FORMULA, {}),
    "Ridge": (FORMULA, {"l2": 0.1}),
    "Lasso": (FORMULA, {"l1": 0.1}),
    "Descent": (FORMULA, {"solver": ds.Descent()}),
    "Huber": (FORMULA, {"loss": "huber"}),
    "Quantile": (FORMULA, {"loss": "median"}),
    "Absorbed effects": (f"{FORMULA} | firm", {}),
    "Instruments": (f"{FORMULA} | price ~ cost", {}),
    "Effects and instruments": (f"{FORMULA} | firm | price ~ cost", {}),
    "Wide sparse": (WIDE, {}),
}


def _descents(*settings):
    return [{"solver": ds.Descent(**own)} for own in settings]


_RATE = {"learning_rate": 0.001, "epochs": 2}

# A row: an example of each option that its title names. Every model must take all of them, or none.
OPTIONS = {
    "`intercept`, `weights`, `holdout`, `split`, `seed`": [
        {"intercept": False},
        {"weights": "w"},
        {"holdout": 0.2, "seed": 1},
        {"holdout": 0.2, "split": "last"},
    ],
    "A fixed `l2`": [{"l2": 0.1}, {"l2": ds.Scaled(0.1)}],
    "A chosen `l2`": [{"l2": "auto"}, {"l2": "1se"}],
    "`l1`, fixed or chosen": [{"l1": 0.1}, {"l1": "auto"}, {"l1": "1se"}],
    "`bounds`; `exempt`, with a penalty": [{"bounds": (0, None)}, {"exempt": [0], "l2": 0.1}],
    "A Huber `loss`": [{"loss": "huber"}],
    "A quantile `loss`": [{"loss": "median"}],
    "`Descent()`, with `epochs`, `tol`, `patience`, `reduction`, `shuffle`": _descents(
        {}, {"epochs": 2}, {"tol": 1e-6}, {"patience": 2}, {"reduction": "sum"}, {"shuffle": False}
    ),
    "`Descent`'s other settings": _descents(
        _RATE,
        _RATE | {"momentum": 0.5, "schedule": "cosine"},
        _RATE | {"optimizer": "adam"},
        _RATE | {"engine": "autograd", "device": "cpu"},
        {"batch_size": 50},
        {"start": ds.Model([1.0, 1.0])},
        {"record": "step"},
        {"callback": lambda epoch, model, loss: False},
    ),
    '`se="hc0"`, `"hc1"`': [{"se": "hc0"}, {"se": "hc1"}],
    '`se="hc2"`, `"hc3"`': [{"se": "hc2"}, {"se": "hc3"}],
    '`se="hac"`, `lags`': [{"se": "hac"}, {"se": "hac", "lags": 2}],
    "`cluster`, for errors": [{"cluster": "state"}, {"cluster": ["state", "year"]}],
    "`cluster`, to split rows": [{"cluster": "state", "holdout": 0.2}],
}


def together(model, example):
    """The options of both; None if they ask for two losses, which no call can."""
    own = MODELS[model][1]
    options = own | example
    return options if own.get("loss") in (None, options.get("loss")) else None


def accepts(model, example):
    if (options := together(model, example)) is None:
        return False
    spec = Spec.of(options)
    try:
        choose(spec, MODELS[model][0])
    except ds.DataError:
        return False
    return True


def cell(model, title):
    answers = {accepts(model, example) for example in OPTIONS[title]}
    if len(answers) > 1:
        raise ValueError(f"{model} takes only some of {title}. Split that row of OPTIONS.")
    return "yes" if answers.pop() else "-"


def table():
    rows = [["", *MODELS], *([title, *(cell(model, title) for model in MODELS)] for title in OPTIONS)]
    header, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([header, f"|---|{':-:|' * len(MODELS)}\n", *body])


def page():
    """As it should be."""
    text, count = MARKED.subn(lambda _: table(), PAGE.read_text(encoding="utf-8"))
    if count != 1:
        raise ValueError(f"{PAGE} must have one comment that marks the table's place; it has {count}.")
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
