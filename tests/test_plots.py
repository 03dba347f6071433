import datetime
import io
import re

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import LineCollection, PathCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.text import Text
from oracles import FLATS, PENGUINS, TEN_X, TEN_Y, assert_close, planted
from PIL import Image

import downslope as ds

GUESS = ds.Model(coef=[1.0], intercept=6.0)
ODD = "_<b>$a_b$[red]"


@pytest.fixture(scope="module")
def descent():
    return ds.fit(TEN_X, TEN_Y, solver=ds.Descent(learning_rate=0.01, epochs=60))


def drawn(ax, kind):
    return [collection for collection in ax.collections if isinstance(collection, kind)]


def points(ax):
    return np.asarray(drawn(ax, PathCollection)[0].get_offsets())


def texts(figure):
    figure.canvas.draw()
    return [text for text in figure.findobj(Text) if text.get_visible() and text.get_text()]


def test_the_line_and_its_bands():
    fit = ds.fit(TEN_X, TEN_Y)
    (ax,) = ds.plot.line(fit, TEN_X, TEN_Y).axes
    x, y = ax.lines[0].get_data()
    assert_close(points(ax), np.column_stack([TEN_X, TEN_Y]))
    assert_close([x[0], x[-1]], [1, 10])
    assert_close(y, np.polyval(np.polyfit(TEN_X, TEN_Y, 1), x))
    for band, kind in zip(drawn(ax, PolyCollection), ("prediction", "confidence"), strict=True):
        edge = band.get_paths()[0].vertices
        assert_close(np.unique(edge[edge[:, 0] == 10, 1]), fit.interval([10], kind).row(0)[1:])
    assert not drawn(ds.plot.line(GUESS, TEN_X, TEN_Y).axes[0], PolyCollection)


def test_residuals_are_vertical_bars_to_the_line():
    (bars,) = drawn(ds.plot.residuals(GUESS, TEN_X, TEN_Y).axes[0], LineCollection)
    assert_close(bars.get_segments(), [[[x, x + 6], [x, y]] for x, y in zip(TEN_X, TEN_Y)])


def test_squares_stay_square():
    figure = ds.plot.squares(GUESS, TEN_X, TEN_Y)
    (ax,) = figure.axes
    assert f"{((TEN_Y - TEN_X - 6) ** 2).sum():.2f}" in ax.get_title()
    for size in [(7, 4.8), (12, 3), (4, 9)]:
        figure.set_size_inches(size)
        figure.canvas.draw()
        corners = np.array([ax.transData.transform(path.vertices) for path in drawn(ax, PolyCollection)[0].get_paths()])
        widths, heights = np.ptp(corners, axis=1).T
        assert_close(widths, heights, 1e-6)
        assert_close(heights, np.abs(TEN_Y - TEN_X - 6) * ax.bbox.height / np.ptp(ax.get_ylim()), 1e-6)


def test_compare_shares_its_axes(descent):
    left, right = ds.plot.compare({"Guess": GUESS, "Descent": descent}, TEN_X, TEN_Y).axes
    assert (left.get_title(), right.get_title(), left.get_ylim()) == ("Guess", "Descent", right.get_ylim())
    assert_close(right.lines[0].get_ydata(), descent.predict(right.lines[0].get_xdata()))


def test_loss_with_a_holdout_and_a_diverged_run():
    fit = ds.fit(TEN_X, TEN_Y, holdout=0.2, solver=ds.Descent(learning_rate=0.01, epochs=9))
    with pytest.raises(ds.DivergenceError) as caught:
        ds.fit(TEN_X, TEN_Y, solver=ds.Descent(learning_rate=1e100))
    figure = ds.plot.loss({"good": fit, "wild": caught.value.fit})
    training, held, _, optimum, _ = figure.axes[0].lines
    assert_close([training.get_ydata(), held.get_ydata()], [fit.history.loss, fit.history.holdout_loss])
    assert_close(optimum.get_ydata()[0], ds.fit(TEN_X, TEN_Y, holdout=0.2).rmse ** 2)
    assert "wild (diverged)" in [text.get_text() for text in texts(figure)]
    with pytest.raises(ds.DataError, match="Descent"):
        ds.plot.loss(ds.fit(TEN_X, TEN_Y))


def test_the_surface_has_the_path_and_the_minimum(descent):
    flat, bowl = ds.plot.surface(descent, TEN_X, TEN_Y).axes
    history = descent.history
    assert_close(flat.lines[0].get_data(), [history.coef[:, 0], history.intercept])
    assert_close(flat.lines[-1].get_xydata()[0], np.polyfit(TEN_X, TEN_Y, 1))
    assert_close(bowl.lines[0].get_data_3d()[2], history.loss)
    assert_close(
        ds.plot.surface(GUESS, TEN_X, TEN_Y).axes[1].lines[0].get_data_3d()[2], GUESS.evaluate(TEN_X, TEN_Y).mse
    )
    fit = ds.fit("price ~ area + rooms", FLATS, l2=0.5)
    flat = ds.plot.surface(fit, FLATS, x="rooms", y="area").axes[0]
    assert_close(flat.lines[-1].get_xydata()[0], fit.coef[::-1])


def test_the_animation_moves(descent, tmp_path):
    figure = ds.plot.animate(descent, TEN_X, TEN_Y, path=tmp_path / "descent.gif")
    with Image.open(tmp_path / "descent.gif") as gif:
        first = np.array(gif.convert("RGB"))
        gif.seek(gif.n_frames - 1)
        changed = (first != np.array(gif.convert("RGB"))).any(axis=(0, 2))
        assert gif.n_frames > 20
    assert all(half.any() for half in np.array_split(changed, 2))
    assert_close(figure.axes[0].lines[0].get_ydata(), descent.predict(figure.axes[0].lines[0].get_xdata()))


def test_diagnostics_and_coefficients(survey):
    fit = ds.fit("y ~ x + g", survey, weights="w")
    figure, rows, table = ds.plot.diagnostics(fit, survey), fit.influence(survey), fit.table()[1:]
    assert_close(points(figure.axes[0]), rows["predicted", "residual"])
    standardised = rows["residual"] * np.sqrt(survey.w.to_numpy() / (1 - rows["leverage"].to_numpy())) / fit.sigma
    assert_close(points(figure.axes[1])[:, 1], standardised.sort())
    assert_close(points(figure.axes[3]), np.column_stack([rows["leverage"], standardised]))
    assert sum(text.get_text().startswith("What to hope for") for text in texts(figure)) == 4
    ax = ds.plot.coefficients(fit).axes[0]
    assert_close(np.array(drawn(ax, LineCollection)[0].get_segments())[:, :, 0], table["conf_low", "conf_high"])


def test_several_predictors(survey):
    fit = ds.fit("y ~ poly(x, 2) + z + g", survey)
    assert_close(points(ds.plot.line(fit, survey).axes[0]), np.column_stack([fit.predict(survey), survey.y]))
    ax = ds.plot.residuals(fit, survey, x="x").axes[0]
    x, y = ax.lines[0].get_data()
    assert_close(y, fit.predict(pd.DataFrame({"x": x, "z": survey.z.mean(), "g": survey.g.mode()[0]})))
    assert_close(
        np.diff(np.array(drawn(ax, LineCollection)[0].get_segments())[:, :, 1]).ravel(), fit.residuals(survey), 1e-8
    )
    assert [tick.get_text() for tick in ds.plot.line(fit, survey, x="g").axes[0].get_xticklabels()] == ["a", "b", "c"]


def test_dates_show_as_dates():
    for formula in ("price ~ sold", "price ~ area + C(month(sold))"):
        ax = ds.plot.line(ds.fit(formula, FLATS), FLATS, x="sold").axes[0]
        assert matplotlib.dates.num2date(points(ax)[0, 0]).date() == datetime.date(2024, 1, 1)
        assert "Jul" in [text.get_text() for text in texts(ax.figure)]


def test_large_data_is_sampled_with_its_outliers():
    X, y = planted(600_000, 2)
    y[123_456], X[500_000, 1] = 99, -40
    fit = ds.fit(X, y)
    figure = ds.plot.scatter(X, y, x=1)
    shown = points(figure.axes[0])
    assert (len(shown) < 3000, shown[:, 1].max(), shown[:, 0].min()) == (True, 99, -40)
    assert any("of 600,000 rows" in text.get_text() for text in texts(figure))
    assert f"{fit.evaluate(X, y).sse:,.0f}" in ds.plot.squares(fit, X, y).axes[0].get_title()


def test_names_as_typed_and_nothing_cut_off_or_restyled(tmp_path):
    table = pd.read_csv(PENGUINS).rename(columns={"flipper_length_mm": ODD}).replace({"Gentoo": "$\\oops$"})
    before, formula = dict(matplotlib.rcParams), f"body_mass_g ~ `{ODD}` + species"
    fit = ds.fit(formula, table, solver=ds.Descent())
    figures = [getattr(ds.plot, kind)(fit, table, x=ODD) for kind in ("line", "residuals", "squares", "surface")]
    figures += [ds.plot.scatter(formula, table), ds.plot.coefficients(fit), ds.plot.loss({ODD: fit})]
    figures += [ds.plot.compare({ODD: fit, "b": fit}, table, x="species")]
    for figure in figures:
        named = [text for text in texts(figure) if ODD in text.get_text() or "oops" in text.get_text()]
        assert named
        assert not any(text.get_parse_math() for text in named)
        box = figure.get_tightbbox()
        assert min(box.x0, box.y0, figure.get_figwidth() - box.x1, figure.get_figheight() - box.y1) > -0.01
        assert all(ax.get_xlabel() and ax.get_ylabel() and ax.get_title() for ax in figure.axes)
    assert dict(matplotlib.rcParams) == before


def test_a_line_for_each_level(survey):
    fit = ds.fit("y ~ x * g + z", survey)
    ax = ds.plot.line(fit, survey, by="g").axes[0]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["g = a", "g = b", "g = c"]
    for level, line, dots in zip("abc", ax.lines, drawn(ax, PathCollection), strict=True):
        x, y = line.get_data()
        assert_close(y, fit.predict(pd.DataFrame({"x": x, "g": level, "z": survey.z.mean()})))
        assert_close(dots.get_offsets()[:, 0], survey.x[survey.g == level])
    assert len(ds.plot.line(fit, survey, x="g", by="z").axes[0].lines) == 3
    with pytest.raises(ds.DataError, match="two different"):
        ds.plot.line(fit, survey, x="g", by="g")


def test_means_and_chosen_coefficients(survey):
    fit = ds.fit("log(y) ~ g * h + x", survey)
    ax = ds.plot.means(fit, "g", survey, by="h", scale="response").axes[0]
    table = fit.means("g", survey, by="h", scale="response")
    assert_close(np.concatenate([line.get_ydata() for line in ax.lines]), table["estimate"])
    assert_close(np.array(drawn(ax, LineCollection)[1].get_segments())[:, :, 1], table[3:]["conf_low", "conf_high"])
    assert ax.get_ylabel() == "y"
    ticks = ds.plot.coefficients(fit, terms=["x", "g"]).axes[0].get_yticklabels()
    assert [tick.get_text() for tick in ticks] == ["x", "g[T.b]", "g[T.c]"]


def test_residuals_along_any_column_with_the_worst_named(survey):
    table = survey.set_index(pd.date_range("2024-01-01", periods=len(survey), name="day"))
    table.loc["2024-03-01", "y"] += 20
    fit = ds.fit("y ~ x", table)
    for options, along in [
        ({"against": "z"}, table.z),
        ({"against": "row"}, range(240)),
        ({"x": "day"}, matplotlib.dates.date2num(table.index)),
    ]:
        ax = ds.plot.residuals(fit, table, **options).axes[0]
        assert_close(points(ax), np.column_stack([along, fit.residuals(table)]))
        assert ax.texts[0].get_text() == "2024-03-01"
    assert [tick.get_text() for tick in ds.plot.residuals(fit, table, against="h").axes[0].get_xticklabels()] == [
        "u",
        "v",
    ]
    assert [ax.texts[0].get_text() for ax in ds.plot.diagnostics(fit, table.reset_index()).axes[:3]] == ["row 60"] * 3


@pytest.mark.parametrize("n", [40, 600_000])
def test_the_autocorrelation(n):
    from statsmodels.tsa.stattools import acf

    X, y = planted(n, 1)
    y[1:] += 0.5 * y[:-1]
    model = ds.Model([1.0], 2.0)
    assert_close(
        ds.plot.autocorrelation(model, X, y, lags=12).axes[0].lines[0].get_ydata(),
        acf(model.residuals(X, y), nlags=12)[1:],
        1e-8,
    )


@pytest.mark.parametrize(
    "right",
    ["lag(x) + diff(z, by=g)", "ns(z, 3) * h", "I(g == 'a') + cut(z, [0, 4, 9])", "lag(g) + C(k) / x", "I(g == h) + x"],
)
def test_every_new_term_can_be_drawn_and_reported(survey, right, tmp_path):
    fit = ds.fit(f"y ~ {right}", survey)
    for x in range(2):
        assert np.isfinite(ds.plot.line(fit, survey, x=x).axes[0].lines[0].get_ydata()).all()
    assert "Each term" in ds.report(fit, survey, path=tmp_path / "report.html").read_text()


def test_a_report_has_every_coefficient_and_the_anova(survey, tmp_path):
    fit = ds.fit("y ~ x * g + C(site)", survey)
    page = ds.report(fit, survey, path=tmp_path / "report.html").read_text()
    assert "more: fit.table()" not in page
    assert all(f">{site}</td>" in page for site in range(1, 25))
    assert f"{ds.anova(fit)['f_statistic'][2]:.2f}" in page.partition("Analysis of variance")[2]
    assert page.count("<img") == 6 + 2


def test_a_plot_goes_into_the_users_axes(descent):
    figure = Figure()
    first, second, third = figure.subplots(1, 3)
    assert ds.plot.squares(GUESS, TEN_X, TEN_Y, ax=first) is ds.plot.loss(descent, ax=second) is figure
    assert ds.plot.surface(descent, TEN_X, TEN_Y, ax=third) is figure
    figure.savefig(io.BytesIO())
    assert all(ax.lines for ax in figure.axes)


@pytest.mark.parametrize(
    "y", [2 * TEN_X + 1, np.ones(10), np.column_stack([TEN_Y, -TEN_Y])], ids=["perfect", "flat", "two"]
)
@pytest.mark.parametrize("options", [{}, {"l2": 1.0, "intercept": False}, {"solver": ds.Descent()}])
def test_a_report_of_an_odd_fit(y, options, tmp_path):
    page = ds.report(ds.fit(TEN_X, y, **options), TEN_X, y, path=tmp_path / "report.html").read_text()
    assert page.count("<img") == 6 * y.ndim + 2 * ("solver" in options)


@pytest.mark.parametrize("width", [380, 1200])
def test_the_report_in_a_browser(width, browser, tmp_path):
    table = pd.read_csv(PENGUINS).rename(columns={"bill_depth_mm": ODD})
    path = ds.report(ds.fit(f"body_mass_g ~ `{ODD}` + sex", table), table, path=tmp_path / "report.html")
    assert not re.search(r"""(src|href)=["'](?!data:)|<script""", path.read_text())
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto(path.as_uri())
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") == 8
    assert not page.evaluate("[...document.querySelectorAll('html, div')].some(e => e.scrollWidth > e.clientWidth + 1)")
    assert page.locator("b").count() == 0
    assert page.evaluate(
        "[...document.querySelectorAll('td')].every(e => getComputedStyle(e).overflowWrap != 'anywhere')"
    )
    assert ODD in page.inner_text("body")
    assert "autocorrelation" in page.inner_text("body")
