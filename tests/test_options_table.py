"""The table in docs/models.md says what the estimators declare, and `fit` does what it says."""

import pkgutil
import runpy
from dataclasses import fields
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from oracles import ROOT
from panel_problems import panel

import downslope as ds
from downslope import estimators
from downslope.choosing import choose, requested
from downslope.spec import Spec

script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "options_table.py")))
TABLE = panel(0, script.WIDE.shape[0], 20)


def declared():
    """By each estimator's class, the options that it supports."""
    modules = [import_module(f"downslope.estimators.{own.name}") for own in pkgutil.iter_modules(estimators.__path__)]
    classes = {own for module in modules for own in vars(module).values() if isinstance(own, type)}
    return {own: own.supports for own in classes if hasattr(own, "supports")}


def test_the_page_is_up_to_date():
    assert script.PAGE.read_text(encoding="utf-8") == script.page(), "Run `make docs`."


def test_every_estimator_has_a_column():
    shown = {type(choose(Spec.of(options), first)) for first, options in script.MODELS.values()}
    for_regressor = type(choose(Spec(), script.FORMULA, "coefficients"))
    assert shown | {for_regressor} == set(declared())


def test_every_option_has_a_row():
    examples = [example for row in script.OPTIONS.values() for example in row]
    assert {name for example in examples for name in example} == {own.name for own in fields(Spec)}
    asked = {name for example in examples for name in requested(Spec.of(example), "everything")}
    assert asked == set().union(*declared().values())


def fit(first, options):
    if isinstance(first, str):
        return ds.fit(first, TABLE, **options)
    by_value = {name: TABLE[options[name]].to_numpy() for name in ("weights", "cluster") if name in options}
    return ds.fit(first, first @ np.resize([3.0, 0, 0, 0], first.shape[1]) + TABLE.u.to_numpy(), **options | by_value)


@pytest.mark.parametrize("model", script.MODELS)
def test_each_cell_is_true_of_a_real_fit(model):
    first = script.MODELS[model][0]
    for title, examples in script.OPTIONS.items():
        for options in (script.together(model, example) for example in examples):
            if script.cell(model, title) == "yes":
                assert np.isfinite(fit(first, options).coef).all(), options
            elif options is not None:
                with pytest.raises(ds.DataError, match="cannot be used here|no sound meaning"):
                    fit(first, options)
