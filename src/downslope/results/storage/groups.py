"""The fits of many groups, to and from a file's fields."""

import msgspec
import numpy as np
from msgspec.structs import astuple, replace

from downslope.design.formula_encoding import FormulaEncoding
from downslope.design.groups import NO_ROWS, without_keys
from downslope.design.labels import LabelIndex, Seen
from downslope.errors import DataError, require_flag, warn
from downslope.linalg.dependence import MIXTURES
from downslope.linalg.extended import two_sum
from downslope.linalg.matrices import Array
from downslope.linalg.penalty import Scaled
from downslope.linalg.stack import Stack, StackedDependences
from downslope.output import PathOrFile
from downslope.results.groups.members import Grouped, Members
from downslope.results.groups.separate import Separate, separately
from downslope.results.groups.stacked import Stacked
from downslope.results.storage import schema
from downslope.results.storage.checking import require, unpacked
from downslope.results.storage.encodings import formula_encoding
from downslope.results.storage.files import write_fields
from downslope.results.storage.reading import l2_of, provenance_of, read_model
from downslope.results.storage.redaction import remove_unfitted_levels, replace_unfitted_labels
from downslope.results.storage.writing import encoding_fields, model_file, packed
from downslope.text import counted

_MOMENTS = ("origin", "offset", "root", "projection", "residual")  # the arrays that prediction does not need
_FAILED = "The fit failed. The reason is not saved, since it can quote a row."
_TOO_FEW_ROWS = "The fit is not saved, since it would reveal the group's few rows."


def write_groups(grouped: Grouped, path: PathOrFile, *, predict_only: bool) -> None:
    require_flag("predict_only", predict_only)
    grouped = _remove_unfitted_labels(_remove_revealing_fits(grouped, predict_only=predict_only))
    members, source = grouped.members, grouped.provenance
    separate: list[schema.ModelFile | schema.Unfitted] = []
    if isinstance(members, Separate):
        separate = [
            (own if own in (NO_ROWS, _TOO_FEW_ROWS) else _FAILED, *members.unfitted[group])
            if isinstance(own, str)
            else model_file(own, predict_only=predict_only)
            for group, own in enumerate(members.members)
        ]
    saved = schema.GroupsFile(
        schema.GROUPS_FORMAT,
        schema.VERSION,
        encoding_fields(grouped.encoding),
        grouped.encoding.allows_intercept,
        schema.Source(source.name, list(source.notes), source.n_dropped, source.missing),
        _stacked_fields(members, predict_only=predict_only) if isinstance(members, Stacked) else None,
        separate,
    )
    write_fields(saved, path, source.paths)


def _remove_revealing_fits(grouped: Grouped, *, predict_only: bool) -> Grouped:
    """Remove the fits of groups whose `x` the file would give away.

    A full file has the mean of a one-row group. With `predict_only`, a group that has fewer rows than parameters can
    predict only within the span of its rows, which the file would have to describe.
    """
    members, counts = grouped.members, grouped.members.counts()
    is_revealing = counts["n"] == 1
    if predict_only:
        is_revealing = (counts["n"] > 0) & (counts["df_resid"] <= 0) & _flag_aliased_groups(members)
    is_revealing[list(members.failures())] = False
    if not len(groups := np.flatnonzero(is_revealing)):
        return grouped
    if len(groups) + len(members.failures()) == len(is_revealing):
        raise DataError("The model cannot be saved: every group has so few rows that its fit would reveal them.")
    warn(
        f"The file omits the fit of {counted(len(groups), 'group')} with "
        f"{'fewer rows than parameters' if predict_only else 'one row'}, which would reveal input rows. The loaded "
        "model predicts NaN there."
    )
    if isinstance(members, Separate):
        fits = [_TOO_FEW_ROWS if flag else own for flag, own in zip(is_revealing, members.members)]
        row_counts = {group: (int(counts["n"][group]), int(counts["n_dropped"][group])) for group in groups.tolist()}
        return replace(grouped, members=replace(members, members=fits, unfitted={**members.unfitted, **row_counts}))
    assert isinstance(members, Stacked)
    stack = Stack(*(values.copy() for values in astuple(members.stack)))
    for values in astuple(stack):
        values[groups] = np.nan if values is stack.errors else 0
    if (known := members.known_dependences) is not None:
        known = StackedDependences(*(values[~is_revealing[known.groups]] for values in astuple(known)))
    return replace(grouped, members=replace(members, stack=stack, known_dependences=known))


def _flag_aliased_groups(members: Members) -> Array:
    if isinstance(members, Stacked):
        return np.asarray(~members.stack.kept.all(axis=1))
    assert isinstance(members, Separate)
    return np.array([not isinstance(own, str) and own.estimate.aliased.any() for own in members.members])


def _remove_unfitted_labels(grouped: Grouped) -> Grouped:
    """Move the groups that have no fit to the end, without their keys."""
    members, design = grouped.members, replace_unfitted_labels(grouped.encoding.design)
    if design.absorbed:
        design = replace(design, indexes=_collect_fitted_levels(grouped))
    if unfitted := list(members.failures()):
        fitted = np.delete(np.arange(len(grouped.index)), unfitted)
        design = replace(design, by_index=grouped.index.select_levels(fitted, len(unfitted)))
        members = members.reorder_groups(np.append(fitted, unfitted))
    return Grouped(replace(grouped.encoding, design=design), grouped.provenance, members)


def _collect_fitted_levels(grouped: Grouped) -> tuple[LabelIndex, ...]:
    """For each fixed effect, an index of the levels that have a fitted row in any group."""
    members = (grouped.members.fitted(group) for group in range(len(grouped.index)))
    encodings = [remove_unfitted_levels(fit.estimate, fit.encoding)[1] for fit in members if not isinstance(fit, str)]
    by_factor = zip(*(FormulaEncoding.of(encoding).design.indexes for encoding in encodings))
    return tuple(Seen(tuple(index.labels[: index.listed_count] for index in indexes)).index() for indexes in by_factor)


def _stacked_fields(members: Stacked, *, predict_only: bool) -> schema.StackedGroups:
    bare = predict_only or members.known_dependences is not None
    names = [name for name in Stack.__struct_fields__ if not (bare and name in _MOMENTS)]
    origin, offset = two_sum(members.stack.origin, members.stack.offset)  # each group's origin was its first row
    stack = replace(members.stack, origin=origin, offset=offset)
    saved = schema.StackedGroups(
        {name: packed(getattr(stack, name)) for name in names},
        {str(name): packed(counts) for name, counts in members.missing.items()},
        schema.Options(float(members.l2), members.weighted, False, isinstance(members.l2, Scaled)),
        None,
    )
    if bare:
        known = members.dependences
        saved.dependent, saved.centre, saved.directions = (
            known.groups.tolist(),
            packed(known.centre),
            packed(known.directions),
        )
    return saved


def grouped_in(header: schema.Header, text: str) -> Grouped:
    file_type: type[schema.GroupsFile] = schema.GroupsFile
    read_member = read_model
    if header.version == 2:
        from downslope.results.storage import version_2

        file_type, read_member = version_2.GroupsFile, version_2.migrate_model
    require("version", header.version in (2, schema.VERSION))
    saved = msgspec.json.decode(text, type=file_type)
    group_count = len(saved.separate) if saved.stacked is None else len(saved.stacked.arrays.get("n", b"")) // 8
    encoding = formula_encoding(
        saved.encoding, saved.encoding.formula or "", intercept=saved.has_intercept, group_count=group_count
    )
    require("by", encoding.design.by_index and encoding.targets and saved.encoding.names == encoding.names)
    count, provenance = len(encoding.design.by_index or ()), provenance_of(saved.source)
    if saved.stacked is not None:
        return Grouped(encoding, provenance, _stacked(saved.stacked, without_keys(encoding), count))
    unfitted = {k: own[1:] for k, own in enumerate(saved.separate) if isinstance(own, tuple)}
    require("separate", len(unfitted) < len(saved.separate) == count)
    members = [own[0] if isinstance(own, tuple) else read_member(own) for own in saved.separate]
    for own in members:
        if not isinstance(own, str):
            is_alike = isinstance(own.encoding, FormulaEncoding) and own.encoding.design.terms == encoding.design.terms
            require(
                "separate",
                is_alike and (own.encoding.names, own.encoding.targets) == (encoding.names, encoding.targets),
            )
    return separately(encoding, provenance, members, unfitted)


def _stacked(saved: schema.StackedGroups, encoding: FormulaEncoding, count: int) -> Stacked:
    width, targets, known = len(encoding.names), len(encoding.targets), None
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("n", "weight", "log_weight"), ())
    shapes |= dict.fromkeys(("origin", "offset"), (width + targets,)) | {"kept": (width,)}
    shapes |= dict.fromkeys(("estimates", "errors"), (width + 1, targets))
    shapes |= dict.fromkeys(("rmse", "spread", "rounding", "explained", "residual"), (targets,))
    shapes |= {"root": (width, width), "projection": (width, targets)}
    omitted = {}
    if (dependent := saved.dependent) is not None:
        require("dependent", dependent == sorted(set(dependent)) and max(dependent, default=0) < count)
        omitted = {
            name: np.zeros((count, *shapes[name]) if name in ("origin", "offset") else (count, 0)) for name in _MOMENTS
        }
        shapes = {name: shape for name, shape in shapes.items() if name not in omitted}
        known = StackedDependences(
            np.array(dependent, np.int64),
            unpacked("centre", saved.centre, len(dependent), width),
            unpacked("directions", saved.directions, len(dependent), width, min(width, MIXTURES)),
        )
    stack = Stack(
        **{name: unpacked(name, saved.arrays.get(name, b""), count, *shape) for name, shape in shapes.items()},
        **omitted,
    )
    require("arrays", all(np.isfinite(getattr(stack, name)).all() for name in shapes if name != "errors"))
    stack = replace(stack, n=stack.n.astype(np.int64), kept=stack.kept != 0)
    missing = {name: unpacked("missing", counts, count).astype(np.int64) for name, counts in saved.missing.items()}
    return Stacked(stack, encoding, missing, l2_of(saved.options), saved.options.weighted, known)
