"""Pictures of several runs, of steps, and of trained modules."""

import shutil
import subprocess

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.colors import to_rgb, to_rgba
from oracles import LECTURE, TEN_X, TEN_Y, assert_close, lecture, planted
from PIL import Image

import downslope as ds
from downslope.torch import LinearModule, minimize, predict, train


def run(x=TEN_X, y=TEN_Y, l2=0.0, **settings):
    try:
        return ds.fit(x, y, l2=l2, solver=ds.Descent(**settings))
    except ds.DivergenceError as error:
        return error.fit


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def line_through(ax, record, start=()):
    points = np.vstack([*start, np.column_stack([record.coef, record.intercept])])
    return next(line for line in ax.lines if np.array_equal(line.get_xydata(), points))


def test_several_runs_each_have_a_colour_and_say_how_they_ended():
    runs = {
        "_plain": run(learning_rate=0.01, epochs=30),
        "momentum": run(learning_rate=0.01, momentum=0.9),
        "wild": run(learning_rate=0.03, epochs=99),
    }
    figure = ds.plot.surface(runs | {"guess": ds.Model([1], 6), "wilder": run(learning_rate=1e200)}, TEN_X, TEN_Y)
    assert legend(figure)[:5] == [
        "_plain (cut off at epoch 30)",
        "momentum",
        "wild (diverged; cut off after 5 epochs)",
        "guess",
        "wilder (diverged; its first step is cut off)",
    ]
    colours = [to_rgb(line_through(figure.axes[0], runs[name].history).get_color()) for name in ("_plain", "momentum")]
    assert colours[0] != colours[1]
    assert colours == [to_rgb(line.get_color()) for line in ds.plot.loss(runs).axes[0].lines[:2]]
    assert np.abs(figure.axes[0].axis()).max() < 100
    figure.canvas.draw()


def test_runs_on_another_surface_are_named_or_refused():
    figure = ds.plot.surface({"a": run(), "b": run(l2=1.0)}, TEN_X, TEN_Y)
    assert any("The surface is that of a" in text.get_text() for text in figure.axes[0].texts)
    with pytest.raises(ds.DataError, match="the same columns"):
        ds.plot.surface({"a": run(), "b": run(*planted(20, 2))})
    with pytest.raises(ds.DataError, match="aspect must be"):
        ds.plot.surface(run(), aspect="square")


def test_with_equal_aspect_a_step_crosses_its_contour_at_a_right_angle():
    fit = run(learning_rate=0.01, epochs=3)
    figure = ds.plot.surface(fit, TEN_X, TEN_Y, aspect="equal")
    figure.canvas.draw()
    start, after = np.column_stack([fit.history.coef, fit.history.intercept])[:2]
    along_contour = np.array([TEN_Y.sum(), -TEN_X @ TEN_Y])
    origin, step, tangent = figure.axes[0].transData.transform([start, after, start + along_contour])
    step, tangent = step - origin, tangent - origin
    assert abs(step @ tangent) < 1e-6 * np.linalg.norm(step) * np.linalg.norm(tangent)


def test_steps_are_shown_one_by_one(tmp_path):
    fit = run(*lecture(), learning_rate=0.05, batch_size=10, epochs=3, record="step")
    assert len(line_through(ds.plot.surface(fit).axes[0], fit.history.steps, [[0, 0]]).get_xydata()) == 31
    assert_close(
        ds.plot.loss(fit).axes[0].lines[1].get_xydata()[1:], np.c_[np.arange(1, 31) / 10, fit.history.steps.loss]
    )
    title = ds.plot.animate(fit, *lecture(), path=tmp_path / "steps.gif").axes[0].get_title()
    assert title == f"Epoch 3, step 10: loss {fit.history.loss[-1]:.5g} (cut off)"
    with Image.open(tmp_path / "steps.gif") as gif:
        assert gif.n_frames == 31


def test_a_thousand_epochs_are_no_blob():
    figure = ds.plot.surface(run(learning_rate=0.0025, epochs=1001, reduction="sum"))
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())[::-1] / 255
    (left, low), (right, high) = figure.axes[0].transData.transform([[2.0, 1.0], [3.0, 1.8]]).astype(int)
    solid = np.abs(pixels[low:high, left:right] - to_rgba("#D55E00")).max(axis=2) < 0.15
    assert solid.mean() < 0.1


class Wrapped(torch.nn.Module):
    def __init__(self, after=lambda values: values):
        super().__init__()
        self.layer, self.after = LinearModule(1), after

    def forward(self, x):
        return self.after(self.layer(x)).squeeze(1)


@pytest.mark.parametrize("make", [LinearModule, Wrapped, lambda: torch.nn.Sequential(torch.nn.Linear(1, 1))])
def test_a_trained_linear_module_can_be_drawn(make, tmp_path):
    history = train(module := make(), TEN_X, TEN_Y, solver=ds.Descent(learning_rate=0.01, epochs=12))
    for subject in (module, history):
        x, y = ds.plot.line(subject, TEN_X, TEN_Y).axes[0].lines[0].get_data()
        assert_close(y, predict(module, x), 1e-6)
        flat, bowl = ds.plot.surface(subject, TEN_X, TEN_Y).axes
        assert line_through(flat, history)
        assert_close(bowl.lines[0].get_data_3d()[2], history.loss, 1e-5)
        assert "Epoch 12" in ds.plot.animate(subject, TEN_X, TEN_Y, path=tmp_path / "a.gif").axes[0].get_title()
    torch.nn.init.ones_(next(module.parameters()))
    assert "this line" in legend(ds.plot.surface(module, TEN_X, TEN_Y))
    with pytest.raises(ds.DataError, match="not those that train left"):
        ds.plot.animate(module, TEN_X, TEN_Y, path=tmp_path / "a.gif")


def test_what_is_no_line_is_not_drawn_as_one():
    for module in (Wrapped(torch.relu), Wrapped(lambda values: 2 * values), torch.nn.Bilinear(1, 1, 1)):
        with pytest.raises(ds.DataError, match="no line to draw"):
            ds.plot.line(module, TEN_X, TEN_Y)
    found = minimize(lambda a, b: (a - 1) ** 2 + b**2, {"a": 0.0, "b": 1.0})
    assert_close(ds.plot.loss(found).axes[0].lines[0].get_ydata(), found.history.loss)
    with pytest.raises(ds.DataError, match="not that of a line"):
        ds.plot.surface(found.history, TEN_X, TEN_Y)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
def test_an_mp4_from_the_shell(shell, tmp_path):
    formula = " ~ ".join(LECTURE.read_text().split()[0].split(",")[::-1])
    flags = "--learning-rate=0.1", "--momentum=0.5", "--epochs=9", "--aspect=equal"
    shell("plot", "animate", LECTURE, formula, *flags, "-o", "a: b.mp4")
    decode = ["ffmpeg", "-loglevel", "error", "-i", tmp_path / "a: b.mp4", "-s", "200x88", "-pix_fmt", "gray"]
    frames = np.frombuffer(subprocess.check_output([*decode, "-f", "rawvideo", "-"]), np.uint8).reshape(-1, 88, 200)
    assert len(frames) > 10
    assert np.abs(frames[0].astype(int) - frames[-1]).max() > 30
    assert "--aspect is for" in shell("plot", "line", LECTURE, formula, *flags, "-o", "a.png", status=2)


def test_an_mp4_without_ffmpeg(tmp_path):
    with (
        matplotlib.rc_context({"animation.ffmpeg_path": "no-such-program"}),
        pytest.raises(ds.DataError, match="ffmpeg"),
    ):
        ds.plot.animate(run(), TEN_X, TEN_Y, path=tmp_path / "a.mp4")
    assert not list(tmp_path.iterdir())
