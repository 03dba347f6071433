"""The work on each row in the interior point method of `robust.interior_point`, in Numba.

A residual is its part above the line less its part below. `high` is its dual value's distance from the least allowed,
and `low` from the greatest. At the optimum, high * below and low * above are zero.
"""

from downslope.linalg.kernels.compiling import inlined, kernel
from downslope.linalg.matrices import Array

HIGH, LOW, ABOVE, BELOW, WEIGHT, AIM_ABOVE, AIM_BELOW, D_HIGH, D_ABOVE, D_BELOW = range(10)  # the rows of `state`


@inlined
def _rows(s: Array) -> tuple[Array, ...]:
    return s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8], s[9]


@kernel
def aim(state: Array, q: float, centre: float, is_correction: bool, out: Array) -> None:
    """Set how each part should change, for products equal to `centre`. `out` gets the rows' terms of the step."""
    high, low, above, below, weight, aim_above, aim_below, d_high, d_above, d_below = _rows(state)
    if is_correction:
        for i in range(len(out)):
            aim_above[i] = (centre + d_high[i] * d_above[i]) / low[i] - above[i]
        for i in range(len(out)):
            aim_below[i] = (centre - d_high[i] * d_below[i]) / high[i] - below[i]
    else:
        for i in range(len(out)):
            weight[i] = high[i] * low[i] / (above[i] * high[i] + below[i] * low[i])
        for i in range(len(out)):
            aim_above[i], aim_below[i] = -above[i], -below[i]
    for i in range(len(out)):
        out[i] = weight[i] * (aim_below[i] - aim_above[i]) + high[i] - (1 - q)


@kernel
def lengths(state: Array, fitted: Array, share: float) -> tuple[float, float, float]:
    """Complete the step whose fitted values these are. Returns its dual's and primal's length, and the gap then.

    Each goes at most that `share` of the way to a boundary.
    """
    high, low, above, below, weight, aim_above, aim_below, d_high, d_above, d_below = _rows(state)
    for i in range(len(fitted)):
        d_high[i] = weight[i] * (aim_below[i] - aim_above[i] - fitted[i])
    for i in range(len(fitted)):
        d_above[i] = aim_above[i] + above[i] * d_high[i] / low[i]
    for i in range(len(fitted)):
        d_below[i] = aim_below[i] - below[i] * d_high[i] / high[i]
    dual = primal = 1 / share
    for i in range(len(fitted)):  # each test seldom holds, and so costs next to nothing
        if min(high[i] + dual * d_high[i], low[i] - dual * d_high[i]) < 0:
            dual = -high[i] / d_high[i] if d_high[i] < 0 else low[i] / d_high[i]
        if above[i] + primal * d_above[i] < 0:
            primal = -above[i] / d_above[i]
        if below[i] + primal * d_below[i] < 0:
            primal = -below[i] / d_below[i]
    dual, primal, gap = dual * share, primal * share, 0.0
    for i in range(len(fitted)):
        gap += (high[i] + dual * d_high[i]) * (below[i] + primal * d_below[i])
        gap += (low[i] - dual * d_high[i]) * (above[i] + primal * d_above[i])
    return dual, primal, gap


@kernel
def advance(state: Array, dual: float, primal: float) -> None:
    for part, change, length in (
        (HIGH, D_HIGH, dual),
        (LOW, D_HIGH, -dual),
        (ABOVE, D_ABOVE, primal),
        (BELOW, D_BELOW, primal),
    ):
        values, changes = state[part], state[change]
        for i in range(len(values)):
            values[i] += length * changes[i]
