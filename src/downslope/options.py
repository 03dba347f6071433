"""Declaring an option once, as a dataclass's field, for its signature, its help and its flag."""

from collections.abc import Callable
from dataclasses import field, fields
from textwrap import fill
from typing import Any

WINDOW = 250  # rows, by default, in each of rolling's


def option(default: object, from_text: Callable[[str], object] | None, about: str) -> Any:
    """`from_text` reads its flag's value. It is bool for a pair of flags, and None where the shell has none."""
    return field(default=default, metadata={"from_text": from_text, "about": about})


def given(options: Any) -> list[str]:
    """The names of those that are not at their default."""
    return [
        name
        for name, value in vars(options).items()
        if value is not (default := getattr(type(options), name)) and (default is None or value != default)
    ]


def documented(options: Any) -> str:
    """A docstring's section on them."""
    lines = [f"{own.name}: {own.metadata['about']}" for own in fields(options)]
    return "\n    Args:\n" + "\n".join(
        fill(line, 110, initial_indent=" " * 8, subsequent_indent=" " * 12) for line in lines
    )
