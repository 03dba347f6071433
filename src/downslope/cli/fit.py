"""`downslope fit` and `downslope path`."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click
from click import option

import downslope
from downslope.cli.flags import (
    DESCENT_FLAGS,
    FIT_FLAGS,
    PATH_FLAGS,
    QUESTION_FLAGS,
    READ_FLAGS,
    flag,
    given_flags,
    with_flags,
)
from downslope.cli.shared import PATH, descent_flag, guard, source_of, spec_of
from downslope.cli.startup import put_off_numpys_parts
from downslope.errors import DataError, require_choice, require_count
from downslope.spec import Spec

if TYPE_CHECKING:
    from downslope.results.printing import Outcome
    from downslope.results.questions import Questions
    from downslope.tables.source import Source

CHECKED_ROWS = 1_000_000


@click.command()
@click.argument("file")
@click.argument("formulas", metavar="FORMULA...", nargs=-1, required=True)
@option("--json", is_flag=True, help="Print one JSON object.")
@option("--table", help="Print the table of models, as text, markdown, latex or html. Several formulas imply text.")
@option("--all-rows", is_flag=True, help="Print every coefficient, however many.")
@option("--by", multiple=True, help="Fit each group of this column apart. Repeat for more keys.")
@option("--output", "-o", type=PATH, help="Also write the coefficients to a .csv, .tsv, .csv.gz or .parquet file.")
@option("--save", type=PATH, help="Save the model here, for predict and update.")
@option("--predict-only", is_flag=True, help="Save only what predict needs, without intervals.")
@option("--report", type=PATH, help="Write an HTML report here.")
@option("--folds", type=int, help="Also cross-validate, with this many folds.")
@option("--check/--no-check", default=None, help="Check the residuals; by default up to a million rows.")
@with_flags(QUESTION_FLAGS)
@with_flags(FIT_FLAGS)
@descent_flag
@with_flags(DESCENT_FLAGS)
@with_flags(READ_FLAGS)
def fit(file: str, formulas: tuple[str, ...], json: bool, table: str | None, **values: Any) -> None:
    """Fit a formula to a file and print the summary, or several and print them side by side.

    FILE is CSV, TSV, JSON Lines, gzip, Parquet, Arrow, Excel, Stata, SPSS or SAS; a quoted glob; or - for
    standard input. `downslope columns FILE` shows how it is read.
    Put each FORMULA in single quotes: 'price ~ area + district'.
    """
    from downslope.results import printing
    from downslope.results.comparison import chain_table
    from downslope.results.fit import fitted_of
    from downslope.results.questions import Questions, table_answer

    put_off_numpys_parts()
    _refuse_outputs(formulas, table, values, json=json)
    spec, source = spec_of(values, descent=values["descent"]), source_of(file, values)
    guard([values["save"], values["report"], values["output"]], source.paths)
    guard([values["report"], values["output"]], given_flags(values, ["start"]).values())  # --save may replace it
    if values["by"]:
        _fit_by(spec, formulas[0], source, values, json=json)
        return
    is_chain = values["anova"] and len(formulas) > 1
    questions = Questions(*(values[name] for name in Questions._fields))._replace(
        anova=values["anova"] and not is_chain
    )
    questions.check()
    outcomes, chain = [_fit_one(spec, formula, source, questions, values) for formula in formulas], None
    if is_chain:
        tests = chain_table([fitted_of(outcome.fit, "anova") for outcome in outcomes])
        chain = table_answer("anova", "Each model against the one before", tests)
    if json:
        print(printing.as_json(outcomes, chain))
    elif table is None and len(formulas) == 1:
        print(printing.as_text(outcomes[0], every_row=values["all_rows"]))
    else:  # markup goes alone to standard output, so that it can be sent to a file
        print(printing.as_table(outcomes, table or "text"))
        print(
            f"\n{printing.beside_the_table(outcomes, chain)}",
            file=sys.stdout if table in (None, "text") else sys.stderr,
        )


def _refuse_outputs(formulas: tuple[str, ...], table: str | None, values: dict[str, Any], *, json: bool) -> None:
    if len(formulas) > 1 and not all("~" in formula for formula in formulas):
        raise DataError("Put each formula in single quotes, as in 'price ~ area + district', and a glob of files too.")
    if len(formulas) > 1 and (values["save"] or values["report"] or values["output"] or values["by"]):
        raise DataError("--save, --report, --output and --by are for one model. Give one formula.")
    if values["predict_only"] and not values["save"]:
        raise DataError("--predict-only says what to save, so it needs --save.")
    for_one_fit = given_flags(values | {"table": table}, ["table", "report", "folds", "check", *QUESTION_FLAGS])
    if values["by"] and (refused := [flag(name) for name, value in for_one_fit.items() if value is not False]):
        raise DataError(f"{' and '.join(refused)} cannot be used with --by. In Python, ask of one group: fits[key].")
    if values["output"] is not None:
        from downslope.results.table_files import separator_of

        separator_of(values["output"])
    if table is not None:
        require_choice("--table", table, ("text", "markdown", "latex", "html"))
        if json:
            raise DataError("--json and --table are two forms of output. Give only one.")
    if values["folds"] is not None:
        require_count("folds", values["folds"], 2)


def _fit_by(spec: Spec, formula: str, source: Source, values: dict[str, Any], *, json: bool) -> None:
    from downslope.results.groups import printing
    from downslope.results.groups.fits import grouped_of

    fits = downslope.fit_by(formula, source, values["by"], **vars(spec))
    _write_files(fits, values)
    print(
        printing.as_json(grouped_of(fits)) if json else printing.as_text(grouped_of(fits), every_row=values["all_rows"])
    )


def _write_files(result: downslope.Fit | downslope.GroupFits, values: dict[str, Any]) -> None:
    if values["save"] is not None:
        result.save(values["save"], predict_only=values["predict_only"])
    if values["output"] is not None:
        from downslope.results.table_files import write_table

        write_table(result.table(), values["output"])


def _fit_one(spec: Spec, formula: str, source: Source, questions: Questions, values: dict[str, Any]) -> Outcome:
    from downslope import fitting
    from downslope.choosing import choose
    from downslope.results.fit import fitted_of
    from downslope.results.printing import Outcome

    folds = values["folds"]
    whole = replace(spec, split="random") if folds and spec.holdout is None else spec  # --split is then the folds'
    estimator, scorer = choose(whole, formula), choose(spec, formula, "scores") if folds else None
    data = fitting.dataset_for(spec, formula, source)
    scores = fitting.score_folds(spec, scorer, data, folds) if scorer else None
    result, rows = fitting.fit_dataset(whole, estimator, data)
    fitted, findings, notes = fitted_of(result, "fit"), None, []
    if values["check"] is None and not fitted.estimate.system:
        pass  # the checks are of least squares, and only --check is told so
    elif values["check"] is None and result.n > CHECKED_ROWS:
        notes.append("Residuals were not checked, as there are over a million rows: add --check.")
    elif values["check"] is not False:
        findings = fitted.check(rows, are_own=True)
    _write_files(result, values)
    if values["report"] is not None:
        from downslope.plot.page import write_report

        write_report(fitted, rows, findings, values["report"])
    return Outcome(result, notes, findings, scores, questions.answers(result, source))


@click.command()
@click.argument("file")
@click.argument("formula")
@with_flags(PATH_FLAGS)
@with_flags(READ_FLAGS)
def path(file: str, formula: str, **values: Any) -> None:
    """Print the lasso's line at many penalties, as one JSON object."""
    from downslope.results.printing import path_as_json

    print(path_as_json(downslope.path(formula, source_of(file, values), **given_flags(values, PATH_FLAGS))))
