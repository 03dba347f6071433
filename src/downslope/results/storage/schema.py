"""The model file's fields. They are declared apart from the library's types, which can then change freely.

A change needs a new version, and a migration from this one, unless it adds a field that a reader can do without.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

FORMAT, GROUPS_FORMAT = "downslope-model", "downslope-groups"
VERSION = 3
MEASURES = ("sse", "mse", "rmse", "mae", "r2", "correlation")

Count = Annotated[int, Meta(ge=0, le=2**62)]
Size = Annotated[float, Meta(ge=0)]
Positive = Annotated[float, Meta(ge=1e-305)]  # so that its inverse is finite
Vector = list[float]
Matrix = list[list[float]]
Gaps = list[float | None]  # null stands for a number that is not finite


class Triangle(Struct):
    """Each row of a matrix from its diagonal on, as little-endian float64. JSON has them in base 64."""

    rows: Count
    upper: bytes


class Header(Struct):
    format: object = None
    version: object = None
    checksum: object = None


class Levels(Struct, omit_defaults=True):
    values: list[str | int | float | bool]
    baseline: Count
    rows: list[Count]
    unlisted: tuple[Count, ...] = ()  # the indices of levels without a fitted row, whose `values` are placeholders


class Polynomials(Struct):
    n: Annotated[int, Meta(ge=2, le=2**62)]
    centres: Vector
    spreads: list[Positive]


class Spline(Struct):
    knots: Annotated[Vector, Meta(min_length=2)]
    degree: int
    natural: bool


class Dialect(Struct):
    missing: list[str] = []
    sheet: str | int | None = None
    separator: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    units: list[tuple[str, str]] = []
    na_labels: tuple[str, ...] = ()
    na_missing: tuple[str, ...] | None = None  # None before version 3: every text column without the level NA


class Absorbed(Struct):
    variables: list[str]
    labels: list[list[str | int | float | bool]]  # for each variable, its part of every level's label
    unlisted: Count = 0  # further levels, without a fitted row, whose labels are not saved


class Encoding(Struct, omit_defaults=True):
    formula: str | None
    names: list[str] | None
    # After an (X, y) fit:
    targets: list[str] = []
    flat: bool = False
    # After a formula fit:
    responses: list[str] = []
    terms: list[list[str]] = []
    kinds: dict[str, Literal["number", "date", "text", "empty"]] = {}
    levels: dict[str, Levels] = {}
    polynomials: dict[str, Polynomials] = {}
    splines: dict[str, Spline] = {}
    weights: str | None = None
    cluster: str | list[str] | None = None
    dialect: Dialect | None = None
    absorbed: list[Absorbed] = []
    instrumented: Count = 0
    instruments: list[list[str]] = []
    by: Absorbed | None = None
    periods: dict[str, Literal["weeks", "months", "quarters", "half_years", "years"]] = {}


class Mass(Struct):
    n: Annotated[int, Meta(ge=1, le=2**62)]
    weight: Positive
    log_weight: float
    origin: Vector
    offset: Vector


class Factor(Struct):
    root: Triangle | Matrix
    projection: Matrix
    residual: Vector
    mass: Mass | None = None  # where it is not that of the fitted rows


class Decay(Struct):
    latest: Annotated[float, Meta(ge=1e-305, le=1)]
    sums: tuple[Positive, Positive]
    factors: tuple[Factor, Factor]


class System(Struct):
    penalty: list[Positive] | None
    kept: list[bool]
    white_coef: Matrix
    scale: Vector
    whitener: Matrix | None = None  # otherwise it is made from the factor, and without a penalty by these:
    order: list[Count] = []  # of the columns, if they were not taken in their own
    signs: list[Literal[-1, 1]] = []  # of the kept ones' pivots


class Dependences(Struct):
    centre: Vector
    directions: Matrix
    by_level: list[Gaps] | None = None  # a row for each direction


class Sandwich(Struct):
    kind: str
    count: Count
    cov: list[Triangle | Matrix]
    blind_rows: list[Count]
    ways: list[Count] = []
    blind_coef: Matrix | None = None  # for each of `blind_rows`, the coefficients that fit its indicator


class Effects(Struct):
    values: list[Gaps]  # a row for each target
    rows: list[Count]
    average: Vector
    rank: Count
    singles: Count


class InstrumentTests(Struct):
    statistics: list[Gaps]
    df: list[list[Count]]


class Steps(Struct):
    loss: Gaps
    coef: list[list[Gaps]]
    intercept: list[Gaps]


class History(Struct):
    loss: Gaps
    holdout_loss: Gaps | None
    coef: list[list[Gaps]] | None
    intercept: list[Gaps] | None
    converged: bool
    kept_epoch: Count
    distance: float | None
    optimum: float | None
    reduction: Literal["mean", "sum"] = "mean"
    steps: Steps | None = None  # only in older files


class Split(Struct):
    fraction: Annotated[float, Meta(ge=1e-12, lt=1)]
    seed: Annotated[int, Meta(ge=0)]
    first_row: Count | None


class Scores(Struct):
    n: Count
    sse: Gaps
    mse: Gaps
    rmse: Gaps
    mae: Gaps
    r2: Gaps
    correlation: Gaps
    skipped: Count
    loss: Gaps | None = None


class Loss(Struct):
    kind: Literal["huber", "quantile"]
    setting: float  # k or q
    scale: list[Size]


class Source(Struct):
    name: str
    notes: list[str]
    n_dropped: Count
    missing: dict[str, Count]


class Description(Struct):
    label: str
    about: list[str]
    statistics: dict[str, Gaps]
    notes: list[str]
    perfect: list[bool]


class Options(Struct):
    l2: Size
    weighted: bool
    clustered: bool
    l2_is_scaled: bool = False
    faded: bool = False


class Selection(Struct):
    l1: Size
    l1_is_scaled: bool
    low: Gaps  # empty where there are no bounds at all
    high: Gaps
    exempt: list[Count]


class Path(Struct):
    kind: Literal["l1", "l2"]
    penalties: Annotated[list[Size], Meta(max_length=1000)]
    places: list[Count]  # of the coefficients that are not zero, counting through penalties, targets and columns
    coef: Vector
    intercept: Matrix
    mse: Gaps
    mse_se: Gaps
    chosen: Count


class Body(Struct, kw_only=True):
    """What every version has."""

    format: str
    version: int
    encoding: Encoding
    has_intercept: bool
    coef: Matrix
    intercept: Vector
    rmse: list[Size | None]
    spread: list[Size]
    mass: Mass
    factor: Factor | None
    system: System | None
    sandwich: Sandwich | None
    history: History | None
    options: Options
    split: Split | None
    holdout: Scores | None
    source: Source


class ModelFile(Body, kw_only=True):
    converged: bool
    rank: Count
    aliased: list[Count]
    dependences: Dependences | None
    score_size: list[Size] | None
    description: Description
    unavailable: dict[Literal["system", "curvature", "mergeable", "history"], str]
    selection: Selection | None = None
    path: Path | None = None
    loss: Loss | None = None
    effects: Effects | None = None
    instrument_tests: InstrumentTests | None = None
    decay: Decay | None = None


class StackedGroups(Struct):
    """Arrays are little-endian float64, with the group as the first axis."""

    arrays: dict[str, bytes]
    missing: dict[str, bytes]
    options: Options
    dependent: list[Count] | None  # without factors: the groups that have aliased columns, for these two
    centre: bytes = b""
    directions: bytes = b""


Unfitted = tuple[str, Count, Count]  # why a group has no fit, and its usable and dropped rows


class GroupsFile(Struct):
    format: str
    version: int
    encoding: Encoding
    has_intercept: bool
    source: Source
    stacked: StackedGroups | None
    separate: list[ModelFile | Unfitted]
