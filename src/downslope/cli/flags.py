"""The command's flags, in groups that several commands share."""

import ast
import csv
import io
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import partial
from typing import Any

from click import BadParameter, option

from downslope.descent.settings import Descent
from downslope.errors import DataError
from downslope.spec import Spec
from downslope.text import printable

# Each flag has the name of the Python option that it sets. One that is not given leaves Python's default.
READ_FLAGS: dict[str, dict[str, Any]] = {
    "missing": {"multiple": True, "help": "Another mark for a missing value. Repeat for more."},
    "na_labels": {"multiple": True, "metavar": "COLUMN", "help": "A column in which NA is a label. Repeat for more."},
    "sheet": {"help": "A workbook's sheet, by name or from 0."},
    "separator": {"help": "The character between cells."},
    "decimal": {"help": "The decimal mark: a point or a comma."},
    "date_format": {"help": "Such as %d/%m/%Y."},
    "encoding": {"help": "The text's encoding; by default utf-8."},
    "header": {"metavar": "LINE", "help": "The header's line number, from 1; or false, which --no-header says too."},
    "names": {"help": "A name for each column, joined by commas. One more takes remarks after the last."},
    "skip": {"multiple": True, "metavar": "LINES", "help": "Line numbers to leave out, such as 2 or 2,3 or 10-20."},
    "rows": {"type": int, "help": "The most rows to read."},
}
QUESTION_FLAGS: dict[str, dict[str, Any]] = {
    "test": {"multiple": True, "help": "A claim, such as 'a + 2 * b = 1'. Repeat to test several together."},
    "anova": {"is_flag": True, "help": "Test each term; or with several formulas, each against the one before."},
    "means": {"multiple": True, "help": "A predictor to give means for; 'dose | supp' for each level of another."},
    "pairs": {"multiple": True, "help": "Likewise, to give the differences of those means."},
    "slopes": {"multiple": True, "help": "Likewise, to give its average slope."},
    "effects": {"is_flag": True, "help": "List every absorbed level with its effect."},
    "at": {"multiple": True, "help": "Values for --means and --pairs, such as age=30,60."},
    "scale": {"help": "For those three: model (the default), or response to undo a log."},
}
PLOT_FLAGS: dict[str, dict[str, Any]] = {
    "by": {"help": "For line and means: another predictor, with a colour for each of its levels."},
    "against": {"help": "For residuals: any column to draw them along, or row."},
    "terms": {"multiple": True, "help": "For coefficients: a term or coefficient to draw. Repeat for more."},
    "scale": {"help": "For means: model (the default), or response to undo a log."},
    "quantile": {"multiple": True, "type": float, "help": "For fan: a share. Repeat for more; by default five."},
    "aspect": {"help": "For surface and animate: auto (the default), or equal for one scale on both axes."},
}


def _explained(from_text: Callable[[str], object]) -> Callable[[str], object]:
    """Some versions of Click would show only the text that was refused."""

    def read(text: str) -> object:
        try:
            return from_text(text)
        except DataError as error:
            raise BadParameter(printable(str(error))) from None

    return read


def _flags_of(options: type) -> dict[str, dict[str, Any]]:
    flags: dict[str, dict[str, Any]] = {}
    for own in fields(options):
        if (from_text := own.metadata["from_text"]) is bool:
            flags[own.name] = {"is_flag": True, "help": own.metadata["about"]}
        elif from_text is not None:
            flags[own.name] = {"type": from_text, "help": own.metadata["about"]}
            flags[own.name] |= {} if isinstance(from_text, type) else {"type": _explained(from_text), "metavar": "TEXT"}
    return flags


def _joined(from_text: Callable[[str], object], _context: object, _flag: object, texts: tuple[str, ...]) -> object:
    return from_text(",".join(texts)) if texts else None


FIT_FLAGS, DESCENT_FLAGS = _flags_of(Spec), _flags_of(Descent)
for _name in ("exempt", "bounds", "cluster"):  # given twice, both count
    FIT_FLAGS[_name] |= {"multiple": True, "callback": partial(_joined, FIT_FLAGS[_name]["type"]), "type": str}
PATH_FLAGS = {name: FIT_FLAGS[name] for name in ("l1", "l2", "intercept", "weights", "exempt", "bounds")}
PATH_FLAGS["l1"] = PATH_FLAGS["l1"] | {"multiple": True, "help": "A penalty. Repeat for more; by default 100."}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def with_flags(flags: dict[str, dict[str, Any]]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for name, settings in reversed(flags.items()):
            spelling = f"--{name}/--no-{name}" if settings.get("is_flag") else flag(name)
            if name == "header":
                command = option("--no-header", is_flag=True, help="The file has no header.")(command)
            command = option(spelling, default=None, **settings)(command)
        return command

    return decorate


def in_shell_terms(message: str) -> str:
    """Messages name Python's options. Add how the shell spells them, with their values where those are given."""
    spellings, choices = [], []
    for name in (*READ_FLAGS, *FIT_FLAGS, *DESCENT_FLAGS, "errors", "min_rows"):
        found = re.findall(rf"(?<![\w`-]){name}=(False|\d+|\[(?:\d+|'[^']*'|\"[^\"]*\"|, )+\])", message)
        if found and name in ("header", "names", "skip", "rows"):
            choices += [_with_value(name, ast.literal_eval(value)) for value in found if value != "False"]
            spellings += ["header=False is --no-header"] * ("False" in found)
        elif re.search(rf"\b{name}{'' if '_' in name else '='}", message):
            spellings.append(f"{name} is {flag(name)}")
    spellings[:0] = [f"that is {', or '.join(choices)}"] if choices else []
    return f"{message} (Here, {' and '.join(spellings)}.)" if spellings else message


def _with_value(name: str, value: Any) -> str:
    if name == "names":
        csv.writer(line := io.StringIO(), lineterminator="").writerow(value)
        return f"--names {shlex.quote(line.getvalue())}"
    return f"{flag(name)} {','.join(map(str, value)) if isinstance(value, list) else value}"


def given_flags(values: dict[str, Any], flags: Iterable[str]) -> dict[str, Any]:
    return {name: values[name] for name in flags if values[name] not in (None, ())}
