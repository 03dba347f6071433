"""The bases of the package's own records. Those that users hold, such as Descent and Scores, are dataclasses.

A dataclass takes most of a millisecond to define, which over a hundred of them is much of a command's start.
"""

from abc import ABCMeta
from typing import dataclass_transform

from msgspec import Struct, StructMeta, field


class _MayBeAbstract(StructMeta, ABCMeta):
    pass


class Mutable(Struct, dict=True, metaclass=_MayBeAbstract):
    """What a `cached_property` keeps is no field, so neither `replace` nor a pickle carries it along."""


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Frozen(Struct, frozen=True, dict=True, metaclass=_MayBeAbstract):
    """Likewise, and its fields cannot be set."""
