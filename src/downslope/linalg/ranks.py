"""Exact quantiles of values that come in parts, in bounded memory and whatever the cut."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from downslope.linalg.matrices import Array
from downslope.linalg.parts import Part, Parts
from downslope.structs import Mutable

KEPT_VALUES = 1 << 22  # 32 MB
MARGIN = 4.0  # standard errors of a sample's quantile, to each side

Window = tuple[float, float]
EVERYTHING = (-math.inf, math.inf)


class _Census(Mutable):
    """Of a window: how many values lie below it, at its ends and inside; and every `stride`-th of those inside."""

    counts: Array
    kept: list[Array]
    stride: int

    def merged(self, other: _Census, room: int) -> _Census:
        counts, stride = self.counts + other.counts, max(self.stride, other.stride)
        while counts[2] > room * stride:
            stride *= 2
        return _Census(counts, [*self._thinned(stride), *other._thinned(stride)], stride)

    def _thinned(self, stride: int) -> list[Array]:
        return self.kept if stride == self.stride else [np.concatenate(self.kept)[:: stride // self.stride].copy()]


def quantiles(parts: Parts[Part], values_of: Callable[[Part], Array], shares: Array) -> Array | None:
    """By linear interpolation, as R's and NumPy's default; None if there are no values, which must be finite.

    Few values take one pass. Otherwise a sample brackets each wanted one, and the next pass looks only there.
    """
    censuses = _censuses(parts, values_of, [EVERYTHING])
    if not (count := int(censuses[EVERYTHING].counts[2])):
        return None
    places = shares * (count - 1)
    below, above = np.floor(places).astype(int).tolist(), np.ceil(places).astype(int).tolist()
    found: dict[int, float] = {}
    sought, margin = dict.fromkeys([*below, *above], EVERYTHING), MARGIN
    while True:
        samples = {window: np.sort(np.concatenate(census.kept)) for window, census in censuses.items()}
        for rank, window in list(sought.items()):
            low, high = sought[rank] = _narrowed(rank, window, censuses[window], samples[window], margin)
            if low == high:
                found[rank] = sought.pop(rank)[0]
        if not sought:
            break
        margin *= 1.5  # in case the order of the values misleads every sample
        censuses = _censuses(parts, values_of, list(dict.fromkeys(sought.values())))
    lower, upper = (np.array([found[rank] for rank in ranks]) for ranks in (below, above))
    return lower + (places - below) * (upper - lower)


def _narrowed(rank: int, window: Window, census: _Census, sample: Array, margin: float) -> Window:
    """Where to look next for the value of this rank, from 0; a single point, once it is known."""
    (low, high), ends = window, census.counts.cumsum()
    side = int(np.searchsorted(ends, rank, "right"))
    if side != 2:
        return [(-math.inf, low), (low, low), window, (high, high), (high, math.inf)][side]
    place = int(rank - ends[1])
    if census.stride == 1:
        return sample[place], sample[place]
    middle, reach = place / census.counts[2] * len(sample), min(margin * len(sample) ** 0.5 / 2, len(sample) / 3)
    first, last = math.floor(middle - reach), math.ceil(middle + reach)
    low, high = sample[first] if first >= 0 else low, sample[last] if last < len(sample) else high
    return low, high if high > low else np.nextafter(high, math.inf)  # a guess, which is yet to be counted


def _censuses(parts: Parts[Part], values_of: Callable[[Part], Array], windows: list[Window]) -> dict[Window, _Census]:
    merge = partial(_merge, room=KEPT_VALUES // len(windows))
    return dict(zip(windows, parts.reduce(partial(_count, values_of=values_of, windows=windows), merge)))


def _count(part: Part, values_of: Callable[[Part], Array], windows: list[Window]) -> list[_Census]:
    values, found = values_of(part), []
    if windows == [EVERYTHING]:
        return [_Census(np.array([0, 0, len(values), 0]), [values], 1)]
    values = np.sort(values)
    for window in windows:
        ends = np.column_stack([np.searchsorted(values, window, side) for side in ("left", "right")]).ravel()
        found.append(_Census(np.diff(ends, prepend=0), [values[ends[1] : ends[2]].copy()], 1))
    return found


def _merge(first: list[_Census], second: list[_Census], room: int) -> list[_Census]:
    return [mine.merged(theirs, room) for mine, theirs in zip(first, second)]
