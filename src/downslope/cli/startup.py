"""Less to import, in a process that is the command's own."""

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# NumPy loads these on first use. But SciPy's special functions copy all its names, which takes most of their time.
OPTIONAL_PARTS = ("f2py", "testing", "ma", "random", "polynomial")


def put_off_numpys_parts() -> None:
    """Each gets a stand-in, until something uses it and the import puts the real one in its place."""
    import numpy

    for part in OPTIONAL_PARTS:
        stand_in = ModuleType(f"numpy.{part}")
        vars(stand_in)["__getattr__"] = partial(_attribute_of, stand_in.__name__)
        vars(numpy).setdefault(part, stand_in)


def _attribute_of(module: str, name: str) -> Any:
    return getattr(import_module(module), name)
