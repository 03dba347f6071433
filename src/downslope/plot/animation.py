"""The animation of a descent: the line settling, beside its point moving on the loss surface."""

import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from PIL import Image

from downslope.errors import DataError
from downslope.linalg.matrices import Array
from downslope.linalg.rows import Rows
from downslope.output import PathLike, atomic
from downslope.plot import canvas, lines
from downslope.plot.contours import draw_contours
from downslope.plot.landscape import Track, landscape_of
from downslope.plot.runs import as_model, lines_of, required_history
from downslope.plot.sample import Pick
from downslope.plot.tracks import line_style
from downslope.plot.view import view_of
from downslope.results.fit import Fit, fitted_of
from downslope.results.model import predictor_of

FRAMES, STEP_FRAMES = 40, 120  # at most; a run recorded by step is to be seen by step
FRAME_MILLISECONDS, FIRST_PAUSE, LAST_PAUSE = 150, 5, 12  # the pauses count frames


def animate(
    fit: Any, *data: Any, path: PathLike = "descent.gif", x: Pick = None, target: Pick = None, aspect: str = "auto"
) -> Figure:
    """Write the line settling, beside its point moving on the loss surface. Returns the last frame.

    `fit` is a Fit by descent, or a trained linear module or its History. `path` ends in .gif, or with ffmpeg in .mp4.
    """
    write = writer_for(path)
    model, history = as_model(fit), required_history(fit)
    encoding, index = predictor_of(model, "animate").encoding, lines.target_of(model, target)
    dataset = lines.dataset_of(model, data, encoding)
    view = view_of(model, dataset.rows, 0 if x is None else x, index)
    slope = view.x_label if view.x_label in model.names and len(encoding.predictors()) > 1 else None
    land = landscape_of({"": fit}, data, slope, None, index, aspect)
    (track,), (parameters, losses) = land.tracks, lines_of(history, index)
    shown = _frame_points(track)
    heights = _heights(view.grid_rows, parameters[shown])

    figure = canvas.new_figure(10.0, 4.4)
    left, right = (canvas.styled(ax) for ax in figure.subplots(1, 2))
    canvas.dots(left, lines.point_positions(view), view.y, view.sample.even)
    (curve,) = left.plot(*lines.along_grid(view, heights[0]), color=canvas.VERMILION, linewidth=2, zorder=4)
    lines.finish(left, view, "Epoch 0", view.y_label)
    draw_contours(right, land, with_path=False)
    head: canvas.Style = {"marker": "o", "markersize": 8, "markerfacecolor": canvas.VERMILION, "markevery": [-1]}
    (trail,) = right.plot([], [], zorder=7, **head, **line_style(land, track.points, canvas.VERMILION))

    def show(frame: int) -> None:
        curve.set_ydata(lines.along_grid(view, heights[frame])[1])
        trail.set_data(*track.points[: shown[frame] + 1].T)
        left.title.set(text=_title(track, shown[frame], losses), fontsize=11)

    fitted_paths = fitted_of(model, "animate").provenance.paths if isinstance(model, Fit) else ()
    with atomic(path, fitted_paths + dataset.provenance.paths) as draft:
        write(list(_frames(figure, [curve, trail, left.title], map(show, range(len(shown))))), draft)
    return figure


def _frame_points(track: Track) -> Array:
    """Which of the track's points get a frame. Most happens early, so the first get one each."""
    count, most = len(track.points), STEP_FRAMES if track.steps_an_epoch > 1 else FRAMES
    if count <= most:
        return np.arange(count)
    return np.arange(most) + (np.linspace(0, 1, most) ** 4 * (count - most)).round().astype(int)


def _title(track: Track, point: int, losses: Array) -> str:
    epoch, step = divmod(point - 1, track.steps_an_epoch)
    when = f"Epoch {epoch + 1:,}, step {step + 1:,}" if track.steps_an_epoch > 1 and point else f"Epoch {point:,}"
    ending = track.ending.partition(";")[0].partition(" at ")[0] if point == len(track.points) - 1 else ""
    return f"{when}: loss {losses[point]:.5g}{f' ({ending})' if ending else ''}"


def _heights(rows: Rows | None, parameters: Array) -> Array:
    """The curve for each row of parameters."""
    assert rows is not None
    return rows.by_row(lambda block: block.predicted(parameters[:, :-1].T, parameters[:, -1]), len(parameters)).T


def _frames(figure: Figure, moving: list[Artist], changes: Iterable[None]) -> Iterator[Image.Image]:
    """A picture after each change. All but the moving parts are drawn only once."""
    screen: Any = figure.canvas
    screen.draw()
    figure.set_layout_engine("none")
    for artist in moving:
        artist.set_alpha(0.0)
    screen.draw()
    background = screen.copy_from_bbox(figure.bbox)
    for artist in moving:
        artist.set_alpha(None)
    for _ in changes:
        screen.restore_region(background)
        for artist in moving:
            figure.draw_artist(artist)
        yield Image.fromarray(np.asarray(screen.buffer_rgba())).convert("RGB")


def writer_for(path: PathLike) -> Any:
    if str(path).lower().endswith(".gif"):
        return _write_gif
    if not str(path).lower().endswith(".mp4"):
        raise DataError(f"Cannot write {path}: animate needs a name ending in .gif or .mp4.")
    if not shutil.which(matplotlib.rcParams["animation.ffmpeg_path"]):
        raise DataError("An MP4 needs the program ffmpeg, which was not found. Install it, or write a .gif.")
    return _write_mp4


def _repeats(count: int) -> list[int]:
    return [FIRST_PAUSE, *[1] * (count - 2), LAST_PAUSE][:count]


def _write_gif(frames: list[Image.Image], path: Path) -> None:
    palette = frames[-1].quantize(255)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    pauses = [FRAME_MILLISECONDS * repeats for repeats in _repeats(len(frames))]
    first.save(path, "GIF", save_all=True, append_images=rest, duration=pauses, loop=0, optimize=False)


def _write_mp4(frames: list[Image.Image], path: Path) -> None:
    source = f"-f rawvideo -pix_fmt rgb24 -s {frames[0].width}x{frames[0].height} -r 1000/{FRAME_MILLISECONDS} -i -"
    # Slide programs play only this pixel format, which needs even sizes.
    form = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2:color=white -pix_fmt yuv420p -f mp4"
    program = matplotlib.rcParams["animation.ffmpeg_path"]
    command = [program, "-y", "-loglevel", "error", *source.split(), *form.split(), f"file:{path}"]
    pixels = b"".join(frame.tobytes() * repeats for frame, repeats in zip(frames, _repeats(len(frames))))
    done = subprocess.run(command, input=pixels, capture_output=True, check=False)
    if done.returncode:
        raise DataError(f"ffmpeg could not write the MP4: {done.stderr.decode(errors='replace').strip()} Try a .gif.")
