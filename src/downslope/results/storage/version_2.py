"""The migration from version 2, whose standard errors are wrong after decay and after clipped eigenvalues."""

from msgspec.structs import replace

from downslope.estimators.estimate import Unavailable
from downslope.inference.decay import apply_decay, remove_inference
from downslope.results.fitted import Fitted
from downslope.results.storage import schema
from downslope.results.storage.checking import array
from downslope.results.storage.reading import estimate_from, fitted_from

CLIPPED_COVARIANCE = Unavailable(
    "an earlier release clipped the negative eigenvalues of its two-way clustered covariance, which made them depend "
    "on the columns' units. Fit again"
)


class Sandwich(schema.Sandwich, kw_only=True):
    blind: schema.Matrix  # the whitened rows of leverage 1
    repaired: bool = False  # whether negative eigenvalues of `cov` were set to zero


class ModelFile(schema.ModelFile, kw_only=True):
    sandwich: Sandwich | None


class GroupsFile(schema.GroupsFile):
    separate: list[ModelFile | schema.Unfitted]  # type: ignore[assignment]


def migrate_model(file: schema.ModelFile) -> Fitted:
    assert isinstance(file, ModelFile)
    estimate = estimate_from(file)
    estimate = apply_decay(estimate, None) if file.options.faded else estimate
    return restore_sandwich(fitted_from(file, estimate), file.sandwich)


def restore_sandwich(fitted: Fitted, saved: Sandwich | None) -> Fitted:
    if saved is None or fitted.sandwich is None:
        return fitted
    if saved.repaired:  # the clipped part cannot be recovered
        estimate = remove_inference(fitted.estimate, CLIPPED_COVARIANCE)
        estimate = replace(estimate, mergeable=Unavailable("clustered errors, which need the old rows"))
        return replace(fitted, estimate=estimate, sandwich=None)
    blind = array("blind", saved.blind, len(saved.blind_rows), fitted.sandwich.cov.shape[1])
    return replace(fitted, sandwich=replace(fitted.sandwich, blind=blind))
