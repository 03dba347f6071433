"""Pictures of a model. Each function returns a Matplotlib Figure, and touches no global state."""

from downslope.plot.animation import animate
from downslope.plot.contours import surface
from downslope.plot.curves import loss
from downslope.plot.effects import means
from downslope.plot.fans import fan
from downslope.plot.lines import compare, line, scatter, squares
from downslope.plot.patterns import autocorrelation, residuals
from downslope.plot.penalties import path
from downslope.plot.trust import coefficients, diagnostics
from downslope.plot.windows import rolling

__all__ = [
    "animate",
    "autocorrelation",
    "coefficients",
    "compare",
    "diagnostics",
    "fan",
    "line",
    "loss",
    "means",
    "path",
    "residuals",
    "rolling",
    "scatter",
    "squares",
    "surface",
]
