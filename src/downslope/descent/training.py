"""Training a module, as a Problem: its loss on batches of rows, with weights and a penalty."""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from downslope.descent.batches import epoch_order
from downslope.descent.linear_modules import linear_layer
from downslope.descent.problem import Problem, one_number
from downslope.descent.settings import Descent
from downslope.descent.tensors import Examples
from downslope.descent.torch_engines import Tensor, torch
from downslope.errors import DataError, read_signature
from downslope.linalg.matrices import Array

MEASURED_ROWS = 8192  # at a time, where batches are asked for
GATHERED_CELLS = 1 << 18  # of shuffled rows, at a time: few calls, and still in the cache


class Training(Problem):
    def __init__(
        self,
        module: torch.nn.Module,
        fitted: Examples,
        held: Examples | None,
        loss: Any,
        settings: Descent,
        l2: float,
        seed: int,
    ) -> None:
        named = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        if not named:
            raise DataError("The module has no parameters to train.")
        self.parameters = list(named.values())
        self.state = [*self.parameters, *module.buffers()]
        self._penalised = [parameter for name, parameter in named.items() if l2 and not _is_bias(name)]
        self._module, self._l2, self._loss = module, l2, loss
        self._row_loss = _row_loss(loss)
        self._sums = getattr(loss, "reduction", "") == "sum"
        self._shuffler = np.random.default_rng(seed) if settings.shuffle else None
        self._fitted, weight = fitted.normalised()
        self._held = None if held is None else held.normalised()[0]
        self._multiplier = weight if settings.reduction == "sum" else 1
        self._targets = fitted.y[0].numel()
        self._batch_size = min(settings.batch_size or len(fitted.x), len(self._fitted.x))
        self._part_size = None if settings.batch_size is None else max(settings.batch_size, MEASURED_ROWS)
        self._normalises = any(isinstance(part, torch.nn.modules.batchnorm._BatchNorm) for part in module.modules())
        if self._normalises and self._batch_size == 1:
            raise DataError("BatchNorm needs at least two rows in a batch. Give a larger batch_size.")
        self._has_modes = self._depends_on_mode()
        self.is_one_batch = self._batch_size == len(self._fitted.x) and not self._has_modes
        self.layer = linear_layer(module)
        self.has_path = self.layer is not None and len(named) == len(list(module.parameters()))

    @torch.no_grad()
    def _depends_on_mode(self) -> bool:
        """Dropout draws random numbers, and layers such as BatchNorm keep buffers."""
        if len(self.state) > len(self.parameters) or self._fitted.x.device.type != "cpu":
            return True
        x, before = self._fitted.x[:2], torch.get_rng_state()
        same_output = torch.equal(self._module.eval()(x), self._module.train()(x))
        is_random = not torch.equal(before, torch.get_rng_state())
        torch.set_rng_state(before)
        return self._normalises or is_random or not same_output

    def _set_mode(self, *, training: bool) -> None:
        if self._has_modes and self._module.training != training:
            self._module.train(training)

    def _objective(
        self, x: Tensor, y: Tensor, w: Tensor | None, share: float = 1.0, *, penalised: bool = True
    ) -> Tensor:
        """Each operation costs as much as a small layer, so none is spent on a factor of 1."""
        predicted, factor = self._module(x), self._multiplier * (1.0 if self._sums else share)
        if w is not None:
            losses = self._row_loss(predicted, y)
            if losses.shape[:1] != w.shape:
                raise DataError("With weights, loss must be one of torch.nn's, or return a value for each row.")
            losses = losses.reshape(len(w), -1) * w[:, None]
            loss = losses.sum() if self._sums else losses.mean()
        elif self._loss is None:
            loss = torch.nn.functional.mse_loss(predicted, y)
        else:
            loss = self._loss(predicted, y)
        loss, factor = one_number(loss, "loss"), factor * (self._targets if self._loss is None else 1)
        loss = loss if factor == 1 else loss * factor
        for parameter in self._penalised if penalised else []:
            loss = loss.add(parameter.square().sum(), alpha=share * self._l2 * self._multiplier)
        return loss

    def batches(self) -> Iterator[Callable[[], Tensor]]:
        for batch in self._batches():
            self._set_mode(training=True)
            yield partial(self._objective, *batch)

    def _batches(self) -> Iterator[tuple[Any, ...]]:
        (x, y, w), size = self._fitted, self._batch_size
        if size == len(x):
            yield self._fitted
            return
        order = torch.as_tensor(epoch_order(len(x), self._shuffler), device=x.device)
        starts = range(0, len(x) - self._normalises, size)  # BatchNorm cannot take a last batch of one row
        sizes, step = np.diff([*starts, len(x)]).tolist(), max(1, GATHERED_CELLS // (x[0].numel() * size))
        for first in range(0, len(sizes), step):
            some = sizes[first : first + step]
            rows = order[first * size : first * size + sum(some)]
            weights = [None] * len(some) if w is None else w.index_select(0, rows).split(some)
            yield from zip(x.index_select(0, rows).split(some), y.index_select(0, rows).split(some), weights)

    def _parts(self, rows: Examples) -> list[Examples]:
        """For BatchNorm each takes rows from all over, so as to have the statistics of the whole."""
        size = self._part_size or len(rows.x)
        starts = range(0, len(rows.x), size)
        if len(starts) == 1:
            return [rows]
        if self._normalises:
            return [rows.take(slice(first, None, len(starts))) for first in range(len(starts))]
        return [rows.take(slice(start, start + size)) for start in starts]

    def _shares(self, rows: Examples, *, penalised: bool) -> Iterator[Tensor]:
        for part in self._parts(rows):
            yield self._objective(*part, len(part.x) / len(rows.x), penalised=penalised)

    def shares(self) -> Iterator[Tensor]:
        self._set_mode(training=True)
        return self._shares(self._fitted, penalised=True)

    def bowl_shares(self) -> Iterator[Tensor]:
        """How far the outputs move (Gauss-Newton), which is curved even where the loss, such as L1, is not."""
        self._set_mode(training=True)
        for x, _, w in self._parts(self._fitted):
            output = self._module(x)
            squares = (output - output.detach()).square().reshape(len(x), -1).sum(dim=1)
            penalty = sum(len(x) * self._l2 * parameter.square().sum() for parameter in self._penalised)
            yield ((squares if w is None else w * squares).sum() + penalty) * self._multiplier / len(self._fitted.x)

    @torch.no_grad()
    def measure(self) -> float:
        if self._normalises:  # its running statistics lag behind the weights, by enough to spoil every prediction
            torch.optim.swa_utils.update_bn([part.x for part in self._parts(self._fitted)], self._module)
        self._set_mode(training=False)
        return sum(share.item() for share in self._shares(self._fitted, penalised=True))

    def holdout_loss(self) -> float | None:
        if self._held is None:
            return None
        with torch.no_grad():
            return sum(share.item() for share in self._shares(self._held, penalised=False))

    def model(self) -> torch.nn.Module:
        return self._module

    def coef_and_intercept(self, path: Array) -> tuple[Array, Array | None]:
        targets, width = self.layer.weight.shape
        coef = path[:, : targets * width].reshape(len(path), targets, width)
        intercept = np.zeros((len(path), targets)) if self.layer.bias is None else path[:, targets * width :]
        return (coef[:, 0], intercept[:, 0]) if targets == 1 else (coef, intercept)


def _is_bias(name: str) -> bool:
    return name.rpartition(".")[2].startswith(("bias", "intercept")) or name.endswith("_bias")


def _row_loss(loss: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """The loss, not yet reduced to one number."""
    loss = loss or torch.nn.functional.mse_loss
    if hasattr(loss, "reduction"):
        loss = copy.copy(loss)
        loss.reduction = "none"
    elif inspect.isfunction(getattr(loss, "func", loss)) and "reduction" in read_signature(loss).parameters:
        loss = partial(loss, reduction="none")
    return loss
