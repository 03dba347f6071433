"""An array of one value for each term, which can also be read by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from downslope.linalg.matrices import Array
from downslope.present.listings import cell_length, padded
from downslope.text import listed, printable


class Named(np.ndarray):
    """`values["area"]` picks along the last axis. Whatever is computed from it is a plain array."""

    names: Sequence[str] = ()

    def __getitem__(self, which: Any) -> Any:
        plain = np.asarray(self)
        if not isinstance(which, str):
            return plain[which]
        if which not in self.names:
            raise KeyError(f"There is no {which!r} here, only {listed(self.names)}.")
        return plain[..., self.names.index(which)][()]

    def to_dict(self) -> dict[str, Any]:
        return dict(zip(self.names, np.asarray(self).T.tolist()))

    def __array_wrap__(self, result: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(result)[()] if return_scalar else np.asarray(result)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray(self).__reduce__()  # type: ignore[return-value]

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class Listed(Named):
    """It prints with its names."""

    def __repr__(self) -> str:
        if not self.names:
            return super().__repr__()
        names = list(map(printable, self.names))
        width = max(map(cell_length, names))
        return "\n".join(
            f"{padded(name, width, right=False)}  {value:8.4g}" for name, value in zip(names, self.tolist())
        )

    __str__ = __repr__


def named(values: Array, names: Sequence[str], kind: type[Named] = Named) -> Named:
    found = values.view(kind)
    found.names = names
    return found
