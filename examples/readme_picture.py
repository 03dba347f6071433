"""Draw the README's picture: `python examples/readme_picture.py docs/picture.png`."""

import sys

from matplotlib.figure import Figure

import downslope as ds

points = {"x": range(1, 11), "y": [5, 10, 10, 15, 14, 15, 19, 18, 25, 23]}
fit = ds.fit("y ~ x", points, solver=ds.Descent(learning_rate=0.022))

figure = Figure(figsize=(11, 3.5), layout="constrained")
left, right = figure.subplots(1, 2)
ds.plot.squares(fit, points, ax=left)
ds.plot.surface(fit, points, ax=right)
figure.savefig(sys.argv[1], dpi=110)
