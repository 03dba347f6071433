"""Inference after `decay`. Decay factors are not precisions: they change the estimator, and not the noise.

Let row i have the precision w[i] and the decay factor d[i], and let M[k] = sum(d**k * w * outer(x, x)). Then

    cov(parameters) = sigma**2 * inv(M[1]) @ M[2] @ inv(M[1])
    E[sum(d * w * residual**2)] = sigma**2 * (sum(d) - trace(inv(M[1]) @ M[2]))

and the variance of that sum, which also involves M[3], gives Satterthwaite's degrees of freedom.
"""

import math
from functools import partial

import numpy as np
from msgspec.structs import replace

from downslope.estimators.estimate import Curvature, Description, Estimate, Unavailable, without_errors
from downslope.inference.covariance import Covariance
from downslope.linalg.factor import Factor
from downslope.linalg.matrices import EPS, Array, column_norms
from downslope.linalg.system import System
from downslope.linalg.updates import MIN_WEIGHT_SUM, DecayMoments

ROUNDING_MARGIN = 1024 * EPS  # relative to a column's norm: a generous bound on the rounding error in its factor
MIN_RESIDUAL_FRACTION = 1e-5  # of sum(d); below it, the degrees of freedom are lost to cancellation
LIKELIHOOD_STATISTICS = ("aic", "bic")
VARIANCE_STATISTICS = ("sigma", "adj_r2")
NO_DECAY_MOMENTS = Unavailable(
    "the model was saved after decay by an earlier release, without the sums that they need. Fit again"
)
TOO_FEW_EFFECTIVE_ROWS = Unavailable("decay leaves no more effective rows than parameters")


class DecayCovariance(Covariance, frozen=True, eq=False):
    """The covariance of the whitened parameters is `residual**2 * root.T @ root`.

    It stays in that form because a level that was last seen long ago has a variance far below the others' rounding.
    """

    root: Array
    rounding_bound: Array  # like `root`; a direction is null unless its norm under `root` is the larger
    effective_df: int

    @property
    def df(self) -> int:
        return self.effective_df

    @np.errstate(over="ignore", invalid="ignore")
    def errors(self, directions: Array) -> Array:
        norms = column_norms(self.root @ directions)
        is_known = norms >= column_norms(self.rounding_bound @ directions)
        return np.where(is_known, norms, np.nan)[:, None] * self.residual

    def _compute_matrix(self, scaled_directions: Array) -> Array:
        root = self.root @ scaled_directions
        return root.mT @ root

    @np.errstate(all="ignore")
    def f_along(self, basis: Array, effects: Array, count: int) -> Array:
        basis = np.pad(basis, ((0, self.root.shape[1] - len(basis)), (0, 0)))  # for the intercept
        r_factor = np.linalg.qr(self.root @ basis, mode="r")
        if count and len(r_factor) == basis.shape[1] and r_factor.diagonal().all():
            inverse = np.linalg.inv(r_factor)
            if np.linalg.norm(self.rounding_bound @ basis @ inverse) <= 1:
                return ((inverse.T @ effects / self.residual)[-count:] ** 2).mean(axis=0)
        return np.full(len(self.residual), np.nan)


def _whiten_factor(factor: Factor, system: System) -> Array:
    """A root of the cross products of `factor`'s rows in `system`'s whitened coordinates, per unit of weight."""
    root = factor.root @ system.whitener
    if not factor.intercept:
        return root
    mass, reference = factor.mass, system.factor.mass
    mean_difference = (mass.origin - reference.origin) + (mass.offset - reference.offset)
    whitened_mean = mean_difference[: len(system.kept)] @ system.whitener
    return np.block([[root, np.zeros((len(root), 1))], [whitened_mean, 1.0]])


def _compute_weight_ratios(system: System, decay: DecayMoments) -> list[float]:
    """sum(d**k * w) / sum(d * w) for k = 2 and 3. The weights of `system` alone include `decay.latest`."""
    return [factor.mass.weight / (system.factor.mass.weight / decay.latest) for factor in decay.factors]


def build_decay_covariance(estimate: Estimate, decay: DecayMoments) -> DecayCovariance | Unavailable:
    if isinstance(estimate.curvature, Unavailable):
        return estimate.curvature
    system, ratios = estimate.curvature.system, _compute_weight_ratios(estimate.curvature.system, decay)
    second, third = (math.sqrt(ratio) * _whiten_factor(factor, system) for ratio, factor in zip(ratios, decay.factors))
    # The weighted sum of squared residuals is a quadratic form Q in the noise: these are trace(Q) and trace(Q @ Q).
    trace = _compute_residual_trace(system, decay)
    square_trace = decay.sums[1] - 2 * np.vdot(third, third) + np.sum((second.T @ second) ** 2)
    if not trace > MIN_RESIDUAL_FRACTION * decay.sums[0]:
        return TOO_FEW_EFFECTIVE_ROWS
    effective_df = min(max(round(trace**2 / max(square_trace, EPS * trace**2)), 1), estimate.df_resid)
    factor = decay.factors[0]
    column_sizes = np.hypot(column_norms(factor.root), factor.centre[: len(system.kept)])
    bound = ROUNDING_MARGIN * math.sqrt(ratios[0]) * np.maximum(column_sizes, MIN_WEIGHT_SUM)[:, None] * system.whitener
    bound, scale = np.pad(bound, ((0, 0), (0, int(factor.intercept)))), trace**-0.5
    return DecayCovariance(
        system, estimate.curvature.residual, estimate.df_resid, None, second * scale, bound * scale, effective_df
    )


def _compute_residual_trace(system: System, decay: DecayMoments) -> float:
    """The expected value of sum(d * w * residual**2) / sigma**2."""
    root = _whiten_factor(decay.factors[0], system)
    return decay.sums[0] - _compute_weight_ratios(system, decay)[0] * float(np.vdot(root, root))


def apply_decay(estimate: Estimate, decay: DecayMoments | None) -> Estimate:
    """Correct the statistics of an `estimate` whose weights include decay factors, or remove those that cannot be."""
    covariance = NO_DECAY_MOMENTS if decay is None else build_decay_covariance(estimate, decay)
    if isinstance(estimate.curvature, Curvature) and decay is not None and isinstance(covariance, DecayCovariance):
        return replace(estimate, describe=partial(_describe_decayed, estimate, covariance.system, decay))
    assert isinstance(covariance, Unavailable)
    return remove_inference(estimate, covariance, (*LIKELIHOOD_STATISTICS, *VARIANCE_STATISTICS))


def remove_inference(estimate: Estimate, cause: Unavailable, statistic_names: tuple[str, ...] = ()) -> Estimate:
    """Return `estimate` without standard errors or the named statistics, and with a note that gives the `cause`."""
    description = estimate.description
    statistics = {name: values for name, values in description.statistics.items() if name not in statistic_names}
    description = description._replace(statistics=statistics)
    if isinstance(estimate.curvature, Unavailable):
        return replace(estimate, describe=description.of)
    description = description._replace(notes=(*description.notes, without_errors(cause.reason)))
    return replace(estimate, curvature=cause, describe=description.of)


def _describe_decayed(estimate: Estimate, system: System, decay: DecayMoments, _: Estimate) -> Description:
    statistics, trace = dict(estimate.description.statistics), _compute_residual_trace(system, decay)
    null_model_trace = decay.sums[0] - estimate.intercept * _compute_weight_ratios(system, decay)[0]
    statistics["sigma"] = estimate.line.residual * math.sqrt(estimate.mass.weight / decay.latest / trace)
    statistics["adj_r2"] = 1 - (1 - statistics["r2"]) * null_model_trace / trace
    for name in LIKELIHOOD_STATISTICS:  # the estimate maximizes no likelihood
        del statistics[name]
    return estimate.description._replace(statistics=statistics)
