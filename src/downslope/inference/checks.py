"""Findings about the residuals. Each test's false-alarm rate is a share of a budget of 5%."""

import math
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from downslope.design.dataset import Encoding
from downslope.digits import p_equals
from downslope.estimators.estimate import Estimate, Unavailable
from downslope.inference.covariance import t_quantile, t_tail
from downslope.inference.evidence import Evidence, Examiner
from downslope.inference.whitened import Whitener
from downslope.linalg.matrices import EPS, Array, column_norms, or_one
from downslope.linalg.refinement import Line
from downslope.linalg.rows import Rows
from downslope.linalg.system import System
from downslope.text import counted, is_logarithm, listed, printable, row_name

FALSE_ALARMS = 0.005  # for each test
SUSPECT_ROWS = FALSE_ALARMS / 5  # the share of healthy rows whose residual is large enough for a second look
DECISIVE_DISTANCE, OUTLIER_DISTANCE = 1, 0.02  # Cook's: enough by itself, and enough for an outlier
UNTESTABLE = 1e-8  # a probe with less than this share of its own left is one of the model's columns
SAME_PROBE = 6  # digits, to which the correlations of one probe under two names agree
LEAST_CORRELATION = 0.03  # in a million rows, weaker patterns are certain but do not matter
RARE_VALUE = 10  # in a continuous column, the next value has under a tenth of the other rows
WANDERING = 0.85  # an autocorrelation that is hard to tell from a random walk's
HIGH_VIF = 20  # errors over four times what unrelated columns would have
HIGH_UNCENTRED_VIF = 100  # without an intercept, the columns' means inflate it too
PROBED_COLUMNS = 100  # of each kind, to bound the time
# A repeated end stands apart if its gap is this many times the range of the rest; fewer, if it looks like a code.
SLIGHTLY_APART, APART, FAR_APART = 0.5, 3, 10
PILED_UP = 5  # times as often as the next value
REAL_ZEROS = 0.3  # of the rows; so many zeros are values, not codes
_USUAL_CODES = re.compile(r"-1|-9|-?9[9.]+|-[1-9]00+")


class Finding(str):
    """One plain line. `kind` is "perfect", "curvature", "spread", "autocorrelation", "influence",
    "collinearity" or "missing_code".
    """

    kind: str

    @classmethod
    def of(cls, kind: str, line: str) -> Finding:
        finding = cls(printable(line))
        finding.kind = kind
        return finding


def findings(estimate: Estimate, encoding: Encoding, rows: Rows, se: str, *, penalised: bool) -> list[Finding]:
    """`estimate` is the exact one on `rows`. What the user's `se` or penalty already allows for is left out."""
    if isinstance(estimate.curvature, Unavailable):
        return []
    system, sources, n, df = estimate.curvature.system, encoding.sources(), estimate.mass.n, estimate.df_resid
    found = [Finding.of("perfect", line) for line in perfect_fits(estimate, encoding.targets)]
    for target in np.flatnonzero(~estimate.description.perfect).tolist() if df > 2 else []:
        which, name = slice(target, target + 1), encoding.targets[target]
        examiner = _examiner(system.of_targets(which), estimate.line.of_targets(which), df, sources)
        evidence = rows.of_targets(which).reduce(examiner, Evidence.merge)
        numeric, indicators = ([encoding.names[k] for k in kind] for kind in (examiner.numeric, examiner.indicators))
        lines = {
            "missing_code": _codes(evidence, [*numeric, name], n),
            "curvature": _curvature(evidence, numeric, name, df),
            "spread": _spread(evidence, numeric, indicators, n) if se == "classical" else [],
            "autocorrelation": _autocorrelation(evidence, df, se) if rows.has_fixed_order() else [],
            "influence": _influential(evidence, rows, n, df),
        }
        prefix = "" if encoding.flat else f"{name}: "
        found += [Finding.of(kind, prefix + line) for kind in lines for line in lines[kind]]
    return found + [Finding.of("collinearity", line) for line in ([] if penalised else _collinearity(system, encoding))]


def perfect_fits(estimate: Estimate, targets: list[str]) -> list[str]:
    return [
        f"{printable(target)} is constant, so this is a perfect fit that says nothing."
        if spread == 0
        else f"This is a perfect fit, with no p-values: is {printable(target)} computed from the predictors?"
        for target, perfect, spread in zip(targets, estimate.description.perfect, estimate.spread)
        if perfect
    ]


def variance_inflation(system: System) -> Array:
    """NaN for an aliased column."""
    return np.where(system.kept, (system.scale * column_norms(system.whitener.T)) ** 2, np.nan)


def _examiner(system: System, line: Line, df: int, sources: list[frozenset[str] | None]) -> Examiner:
    """For one target."""
    kept = np.flatnonzero(system.kept).tolist()
    return Examiner(
        whiten=Whitener(system, line),
        white_coef=(system.white_coef / or_one(column_norms(system.white_coef)))[:, 0],
        numeric=[k for k in kept if sources[k] is not None][:PROBED_COLUMNS],
        indicators=[k for k in kept if sources[k] is None][:PROBED_COLUMNS],
        mean=system.factor.mass.mean,
        spread=system.scale,
        weight=system.factor.mass.weight,
        df=df,
        suspect_from=t_quantile(1 - SUSPECT_ROWS, df - 1),
    )


def _strongest(products: Array, variations: Array, totals: Array, df: int) -> tuple[int, float] | None:
    """Of correlations products / sqrt(variations), the strongest, if it stands out among so many."""
    testable = variations > UNTESTABLE * totals
    correlations = np.abs(products) / np.sqrt(np.where(testable, variations, np.inf))
    if not testable.any():
        return None
    # Equal ones are one probe twice, as with a single predictor; the later has the better name.
    best = int(np.flatnonzero(correlations >= correlations.max() * (1 - 10.0**-SAME_PROBE))[-1])
    r = min(float(correlations[best]), 1 - EPS)
    p = float(t_tail(np.array(r * math.sqrt(df / (1 - r * r))), df)) * len(
        set(correlations[testable].round(SAME_PROBE))
    )
    return (best, p) if p < FALSE_ALARMS and r > LEAST_CORRELATION else None


def _curvature(evidence: Evidence, numeric: list[str], response: str, df: int) -> Iterator[str]:
    """Would a square of a column, or a power of the fitted values (Ramsey's RESET), improve the fit?"""
    sums = evidence.sums
    left = sums["curve_squares"] - (sums["curve_on_x"] ** 2).sum(axis=0)
    if found := _strongest(sums["curve_errors"], left, sums["curve_squares"], df - 1):
        probe, p = found
        where = numeric[probe - 2] if probe >= 2 else "the fitted values"
        if probe >= 2:
            may_log = _may_take_log(where, evidence.low.value[probe - 2])
            remedy = "add its square, or take its log" if may_log else "add its square"
        elif _may_take_log(response, evidence.low.value[-1]):
            remedy = "try poly(), an interaction, or the log of the response"
        else:
            remedy = "try poly() or an interaction"
        yield f"Residuals curve with {where} (curvature {p_equals(p)}): {remedy}."


def _may_take_log(name: str, least: float) -> bool:
    return least > 0 and not is_logarithm(name)


def _spread(evidence: Evidence, numeric: list[str], indicators: list[str], n: int) -> Iterator[str]:
    """Glejser's test: do the residuals' sizes go with a column, its square, or the fitted values?"""
    sums, (size_sum, size_squares) = evidence.sums, evidence.sums["sizes"]
    products = sums["probe_sizes"] - sums["probes"] * size_sum / n
    size_variation = size_squares - size_sum**2 / n
    if size_variation <= UNTESTABLE * size_squares:
        return
    variations = (sums["probe_squares"] - sums["probes"] ** 2 / n) * size_variation
    if found := _strongest(products[1:], variations[1:], sums["probe_squares"][1:] * size_variation, n - 2):
        where = ["the fitted values", *numeric, "the fitted values", *numeric, *indicators][found[0]]
        yield f'Residual spread varies with {where} (heteroskedasticity {p_equals(found[1])}): try se="hc3".'


def _autocorrelation(evidence: Evidence, df: int, se: str) -> Iterator[str]:
    correlation, explained = evidence.sums["neighbours"]
    excess = correlation + explained / df  # fitting itself correlates the residuals a little
    p = math.erfc(abs(excess) * math.sqrt(df / 2))
    if se == "cluster" or not (p < FALSE_ALARMS and abs(excess) > LEAST_CORRELATION):
        return
    if correlation > WANDERING:  # no kind of error repairs this
        yield (
            f"The residuals wander (autocorrelation {correlation:.2f}, {p_equals(p)}), so a shared trend may pass for "
            "an effect: if the rows are in time order, fit the differences from one row to the next."
        )
    elif se != "hac":
        yield (
            f"Neighbouring rows have related residuals (autocorrelation {correlation:.2f}, {p_equals(p)}): "
            'try se="hac", or add a trend or season.'
        )


def _influential(evidence: Evidence, source: Rows, n: int, df: int) -> Iterator[str]:
    cooks, studentized, rows = evidence.worst.T
    outlying = t_tail(studentized, df - 1) * n < FALSE_ALARMS
    flagged = (cooks > DECISIVE_DISTANCE) | (outlying & (cooks > OUTLIER_DISTANCE))
    if flagged.any():
        numbers = rows[flagged].astype(int).tolist()
        names = [row_name(number, number if source.labels is None else source.labels[number]) for number in numbers]
        which, counting = f"Row {names[0]} is" if len(names) == 1 else f"Rows {listed(names)} are", "rows count from 0"
        if not source.has_fixed_order():
            which, counting = "At least one row is", "this source's rows have no fixed numbers"
        distance = f"Cook's distance {cooks[flagged][0]:.2g}"
        yield f'{which} influential ({distance}; {counting}): check for errors, or try loss="huber".'


def _codes(evidence: Evidence, names: list[str], n: int) -> Iterator[str]:
    """A value that is repeated at one end of a column, far from the rest or of the other sign."""
    for sign, near, far in ((1, evidence.low, evidence.high), (-1, evidence.high, evidence.low)):
        for name, value, count, neighbour, its_count, other_end in zip(names, *near, -far.value):
            shown = f"{sign * value + 0.0:.12g}"
            code = _USUAL_CODES.fullmatch(shown)
            gap, rest = neighbour - value, other_end - neighbour
            if count < 2 or not rest > 0 or (value == 0 and count > REAL_ZEROS * n):
                continue
            continuous = its_count <= max(1, min(count / 3, (n - count) / RARE_VALUE))
            apart = gap > (SLIGHTLY_APART if continuous and count > 2 else APART if continuous else FAR_APART) * rest
            out_of_sign = sign == 1 and value < 0 <= neighbour and rest > FAR_APART and count > PILED_UP * its_count
            if apart or (code and (gap > APART * rest or out_of_sign)):
                yield (
                    f"{name} is {shown} in {counted(int(count), 'row')}, apart from its other values: if that is a "
                    f"code for missing, read with missing=[{shown}]."
                )


def _collinearity(system: System, encoding: Encoding) -> Iterator[str]:
    """Powers and interactions of one column go together by design, so they are not reported."""
    sources = encoding.sources()
    uses = Counter(name for names in sources for name in names or ())
    crossed = {part for group in encoding.groups() for part in group.term.split(":")}
    vif, names = variance_inflation(system), encoding.names
    high = [
        k
        for k in np.flatnonzero(vif > HIGH_VIF)
        if (used := sources[k]) and names[k] not in crossed and all(uses[name] == 1 for name in used)
    ]
    if (high and system.factor.intercept) or (len(high) > 1 and vif[high].max() > HIGH_UNCENTRED_VIF):
        yield (
            f"Nearly collinear: {listed([names[k] for k in high])} (VIF up to {vif[high].max():,.0f}), so their "
            'separate effects are unsure: drop one, or try l2="auto".'
        )
