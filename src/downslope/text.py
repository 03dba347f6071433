"""Small helpers for the words that users read."""

import re
import unicodedata
from collections.abc import Sequence

LONGEST_QUOTE = 60
# Control characters, line breaks, lone surrogates, and the marks that reverse the direction of the text after them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a name can neither steer a terminal nor break a line."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(printable(str(item)) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def quoted(cell: object) -> str:
    text = str(cell)
    return repr(text if len(text) <= LONGEST_QUOTE else text[:LONGEST_QUOTE] + "...")


def row_name(number: int, label: object) -> str:
    """A row's number from 0, and its pandas label where that is another."""
    return str(number) if str(label) == str(number) else f"{number} (index {printable(str(label))})"


def is_logarithm(name: str) -> bool:
    """Whether a variable's name says so, as log(price), ln_wage and logGDP do."""
    return bool(re.search(r"(?<![A-Za-z])((?i:log)(1p|10|2)?|(?i:ln))(?![a-z])", name))


def with_intercept(names: Sequence[str]) -> list[str]:
    """The parameters' names. Beside a column called Intercept, the constant goes by R's name."""
    return ["(Intercept)" if "Intercept" in names else "Intercept", *names]


def loosely(name: str) -> str:
    """A term's name without what people vary in typing it: spaces, backticks, case, quotes and the sign for a power."""
    name = re.sub(r"[\s`]", "", unicodedata.normalize("NFC", name).casefold())
    return name.replace("**", "^").replace('"', "'").replace("(intercept)", "intercept")


def as_label(value: object) -> str:
    """A level, without a float's or a date's needless zeros."""
    return f"{value:.12g}" if isinstance(value, float) else str(value).removesuffix(" 00:00:00")


def split_at_commas(text: str) -> list[str]:
    """Names, at the commas that are in no brackets."""
    parts = re.findall(r"(?:`[^`]*`|[(\[][^)]*[)\]]\)*|[^,])+", text)
    return [
        part.strip().strip("`") if re.fullmatch(r"\s*`[^`]*`\s*", part) else part.strip()
        for part in parts
        if part.strip()
    ]
