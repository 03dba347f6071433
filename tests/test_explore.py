"""The page of `explore`, in a real browser."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from oracles import PENGUINS, TEN_X, TEN_Y, assert_close, planted

import downslope as ds

SIX_DIGITS = 6e-6


@pytest.fixture
def opened(browser, tmp_path):
    """Fails if a page makes any request of its own, or reports any error."""
    trouble = []

    def open_page(*data, width=1200):
        path = ds.explore(*data, path=tmp_path / "explore.html")
        page = browser.new_page(viewport={"width": width, "height": 700}, has_touch=width < 500)
        page.on("pageerror", trouble.append)
        page.on("console", trouble.append)
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request))
        page.goto(path.as_uri())
        page.wait_for_selector("#left-handle")
        return page

    yield open_page
    assert not trouble


def number(page, name):
    return float(page.evaluate(f"document.getElementById('{name}').value").replace(",", ""))


def centre(page, name):
    box = page.locator(f"#{name}").bounding_box()
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


def check_the_numbers(page, x=TEN_X, y=TEN_Y):
    """Returns the line. Its own rounding to the digits shown moves the sum a little."""
    line = ds.Model([number(page, "slope")], number(page, "intercept"))
    scores = line.evaluate(x, y)
    assert_close([number(page, "sum"), number(page, "loss")], [scores.sse, scores.mse], 1e-4)
    return np.append(line.coef, line.intercept)


def drag(page, name, by):
    page.mouse.move(*(start := centre(page, name)))
    page.mouse.down()
    page.mouse.move(*(start + by), steps=3)
    page.mouse.up()


def test_dragging_moves_everything(opened):
    page = opened(TEN_X, TEN_Y)
    assert_close(check_the_numbers(page), [0, TEN_Y.mean()])
    left, right, point = (centre(page, f"{name}-handle") for name in ("left", "right", "surface"))
    drag(page, "right-handle", [0, -60])
    line = check_the_numbers(page)
    assert line[0] > 0
    assert_close([centre(page, "left-handle"), centre(page, "right-handle")], [left, right - [0, 60]], 0, 0.6)
    assert centre(page, "surface-handle")[0] > point[0] + 10
    sizes = page.evaluate("[...squares.children].map(box => [box.getBBox().width, box.getBBox().height])")
    residuals = np.abs(TEN_Y - np.polyval(line, TEN_X))
    assert_close(np.array(sizes) / np.max(sizes), np.c_[residuals, residuals] / residuals.max(), 0, 1e-4)

    drag(page, "line", [0, 30])
    shifted = check_the_numbers(page)
    assert (shifted[0], shifted[1] < line[1]) == (line[0], True)
    drag(page, "surface-handle", [40, 20])
    assert np.sign(check_the_numbers(page) - shifted).tolist() == [1, -1]
    page.click("#best")
    assert_close(check_the_numbers(page), np.polyfit(TEN_X, TEN_Y, 1), SIX_DIGITS)


@pytest.mark.parametrize(
    ("rule", "settings"), [("Plain", {}), ("Momentum", {"momentum": 0.9}), ("Adam", {"optimizer": "adam"})]
)
def test_a_run_shows_the_librarys_numbers(opened, rule, settings):
    page = opened(TEN_X, TEN_Y)
    page.select_option("#rule", label=rule)
    page.select_option("#rate", index=4)
    solver = ds.Descent(learning_rate=number(page, "rate"), epochs=150, **settings)
    history = ds.fit(TEN_X, TEN_Y, solver=solver).history

    def check_epoch():
        epoch = int(number(page, "epoch-shown"))
        expected = [history.coef[epoch, 0], history.intercept[epoch], history.loss[epoch], 10 * history.loss[epoch]]
        assert_close([number(page, name) for name in ("slope", "intercept", "loss", "sum")], expected, SIX_DIGITS)
        return epoch

    page.click("#play")
    page.wait_for_function("() => document.getElementById('epoch').value >= 2")
    page.click("#play")
    assert check_epoch() >= 2
    page.fill("#epoch", "140")
    assert check_epoch() == 140
    page.click("#play")
    page.wait_for_function("() => document.getElementById('play').textContent === 'Play'")
    assert check_epoch() == 150
    assert f"learning_rate={solver.learning_rate}" in page.inner_text("#call")


def test_by_keyboard(opened):
    page = opened(TEN_X, TEN_Y)
    for key in ("Tab", "ArrowDown", "Tab", "Shift+ArrowUp"):
        page.keyboard.press(key)
    assert check_the_numbers(page)[0] > 0
    for key in ("Tab", "2", "Tab", "4", ".", "5"):
        page.keyboard.press(key)
    assert check_the_numbers(page).tolist() == [2, 4.5]
    for key in ("Tab", "Tab", "Tab", "End"):
        page.keyboard.press(key)
    assert "diverges" in page.inner_text("#ending")
    for key in ("Tab", "Tab", "End"):
        page.keyboard.press(key)
    assert number(page, "loss") > 1e6
    check_the_numbers(page)


def test_by_touch_on_a_phone_with_names_that_stay_text(opened):
    name = "</script><b>" + "long" * 30
    page = opened(f"y ~ `{name}`", {name: TEN_X, "y": TEN_Y}, width=340)
    assert name in page.inner_text("h1")
    assert page.locator("b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    (x, y), screen = centre(page, "right-handle"), page.context.new_cdp_session(page)
    for kind, rise in [("touchStart", 0), ("touchMove", 20), ("touchMove", 50), ("touchEnd", None)]:
        touches = [] if rise is None else [{"x": x, "y": y - rise}]
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})
    assert_close(centre(page, "right-handle"), [x, y - 50], 0, 0.6)
    assert page.evaluate("scrollY") == 0
    assert check_the_numbers(page)[0] > 0


@pytest.mark.parametrize("case", ["many", "perfect", "flat", "zero", "stamps", "tiny"])
def test_awkward_data(opened, case, tmp_path):
    x, y = {
        "many": planted(300_000, 1),
        "perfect": (TEN_X, 2 * TEN_X),
        "flat": (TEN_X, np.ones(10)),
        "zero": (TEN_X, np.zeros(10)),
        "stamps": (1.7e9 + 60 * TEN_X, TEN_Y),
        "tiny": (TEN_X * 1e-30, TEN_Y * 1e20),
    }[case]
    page = opened(x, y)
    assert (tmp_path / "explore.html").stat().st_size < 1_000_000
    drag(page, "left-handle", [0, 25])
    check_the_numbers(page, x, y)
    for rule in ("Momentum", "Adam"):
        page.select_option("#rule", label=rule)
        page.select_option("#rate", index=page.locator("#rate option").count() - 1)
        page.press("#epoch", "End")
    assert "NaN" not in page.inner_html("main")


def test_from_the_shell(shell, tmp_path):
    assert shell("explore", PENGUINS, "body_mass_g ~ log(flipper_length_mm)").strip() == "explore.html"
    content = json.loads(re.search('json">(.*?)</script>', (tmp_path / "explore.html").read_text())[1])
    table = pd.read_csv(PENGUINS).dropna(subset="body_mass_g")
    assert_close(content["points"], np.c_[np.log(table.flipper_length_mm), table.body_mass_g])
    assert_close(content["best"], np.polyfit(*np.transpose(content["points"]), 1), 1e-9)
    (tmp_path / "t.csv").write_text("x,y\n1,2\n2,5\n")
    assert "is an input" in shell("explore", "t.csv", "y ~ x", "-o", "t.csv", status=2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (planted(9, 2), "one slope"),
        (planted(9, 1, targets=2), "one slope"),
        (("y ~ x - 1", {"x": TEN_X, "y": TEN_Y}), "without an intercept"),
        ((np.ones(10), TEN_Y), "same value"),
        ((TEN_X, TEN_Y * 1e200), "Change their unit"),
    ],
)
def test_refusals(data, message, tmp_path):
    with pytest.raises(ds.DataError, match=message):
        ds.explore(*data, path=tmp_path / "page.html")
    assert not list(tmp_path.iterdir())
