"""Users' data as the tensors that a module takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from downslope.descent.torch_engines import Tensor, tensor_of, torch
from downslope.design.split import Holdout
from downslope.errors import DataError, require_number
from downslope.linalg.matrices import as_ndarray
from downslope.tables.coercion import as_matrix, as_numbers, as_weights
from downslope.tables.libraries import library_of, shared_labels


class Examples(NamedTuple):
    x: Tensor
    y: Tensor
    w: Tensor | None

    def take(self, rows: Tensor | slice) -> Examples:
        return Examples(self.x[rows], self.y[rows], None if self.w is None else self.w[rows])

    def normalised(self) -> tuple[Examples, float]:
        """Without rows of no weight, and with weights that average 1; and the weights' sum."""
        if self.w is None:
            return self, len(self.x)
        if not (total := self.w.sum().item()):
            raise DataError("There are no rows to use: give at least one, with a weight above zero.")
        kept, w = self if self.w.all() else self.take(self.w > 0), self.w[self.w > 0]
        dtype = self.y.dtype if self.y.is_floating_point() else torch.get_default_dtype()
        return kept._replace(w=(w / w.mean()).to(self.y.device, dtype)), total


@contextmanager
def modes_restored(module: torch.nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


def as_tensor(value: Any, label: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if library_of(value) in ("pandas", "polars", "pyarrow", "dask"):
        matrix, _, flat = as_matrix(value, label)
        value = as_ndarray(matrix)[:, 0] if flat else as_ndarray(matrix)
    return tensor_of(as_numbers(value, label))


def inputs_of(module: torch.nn.Module, X: Any) -> Tensor:
    x, like = as_tensor(X, "X"), next(module.parameters(), torch.empty(0))
    looks_up = any(isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag) for part in module.modules())
    if looks_up and not x.is_floating_point():
        return x.to(like.device)
    return (x[:, None] if x.ndim == 1 else x).to(like.device, like.dtype).contiguous()


def examples_of(module: torch.nn.Module, X: Any, y: Any, weights: Any = None, *, squared_loss: bool) -> Examples:
    shared_labels({"X": X, "y": y, "weights": weights})
    x, actual = _paired(module, X, y, squared_loss=squared_loss)
    return Examples(x, actual, None if weights is None else tensor_of(as_weights(weights, len(x))))


def _paired(module: torch.nn.Module, X: Any, y: Any, *, squared_loss: bool) -> tuple[Tensor, Tensor]:
    """y takes the output's shape: (n,) against (n, 1) would silently compare every row with every other."""
    x, actual = inputs_of(module, X), as_tensor(y, "y")
    if x.ndim == 0 or actual.ndim == 0 or len(x) != len(actual) or not len(x):
        raise DataError(
            f"X and y must have the same rows, at least one; they are {tuple(x.shape)} and {tuple(actual.shape)}."
        )
    for label, tensor in (("X", x), ("y", actual)):
        if not (tensor.sum().isfinite() or tensor.isfinite().all()):
            place = (~tensor.isfinite()).nonzero()[0].tolist()
            raise DataError(
                f"{label} has NaN or infinity in row {', column '.join(map(str, place))}. Remove or fill it."
            )
    try:
        with torch.no_grad():
            output = module.eval()(x[:2])
    except RuntimeError as error:
        raise DataError(f"The module cannot take X, of shape {tuple(x.shape)}: {error}") from error
    if actual[:2].numel() == output.numel():
        return x, actual.reshape(len(x), *output.shape[1:] if output.ndim else ()).to(output)
    if squared_loss:
        raise DataError(f"The module gives {output[0].numel()} values a row, but y has {actual[0].numel()}.")
    return x, actual.to(output) if actual.is_floating_point() else actual.to(output.device, torch.int64)


def split(examples: Examples, holdout: float, seed: int) -> tuple[Examples, Examples]:
    """The rows to fit, and those held out."""
    require_number("holdout", holdout, below=1)
    held = torch.as_tensor(Holdout(holdout, seed).of(np.arange(count := len(examples.x)), None))
    if held.all() or not held.any():
        raise DataError(f"holdout={holdout} of {count} rows leaves none to fit or none to score. Change the fraction.")
    return examples.take(~held), examples.take(held)
