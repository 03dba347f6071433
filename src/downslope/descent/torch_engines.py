"""The PyTorch engines: the same rules, with automatic gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from downslope.descent.batches import BatchLoss, Window
from downslope.descent.rules import Rule, Steering
from downslope.errors import DataError, DownslopeError
from downslope.linalg.matrices import Array


class TorchMissingError(DownslopeError, ImportError):
    pass


try:
    import torch
except ImportError as error:
    raise TorchMissingError(
        "This needs PyTorch, which is not installed. Run `pip install torch`, or install downslope with its "
        'torch extra: `pip install ".[torch]"` in its folder.'
    ) from error

Tensor = torch.Tensor


def find_device(name: str | None) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name or "cpu")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DataError(f"device={name!r} needs a CUDA GPU, and PyTorch finds no such device. Use device='auto'.")
    return device


def tensor_of(values: Array) -> Tensor:
    """Without a copy, unless the array is read-only, reversed or byte-swapped, which a tensor cannot be."""
    if not (values.flags.writeable and values.dtype.isnative and min(values.strides, default=0) >= 0):
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(values)


def array_of(tensor: Tensor) -> Array:
    """Half precision is widened, since NumPy has no bfloat16."""
    return (tensor.float() if tensor.itemsize < 4 else tensor).numpy(force=True)


def optimizer_for(rule: Rule, parameters: Iterable[Tensor], rate: float) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, rate) if rule.adam else torch.optim.SGD(parameters, rate, rule.momentum)


class RuleOptimizer:
    """Our rules on tensors, with as much of an optimiser's interface as is needed here."""

    def __init__(self, rule: Rule, parameters: Sequence[Tensor], rate: float) -> None:
        self._has_memory = rule != Rule()  # which a sparse gradient cannot be added to
        self.param_groups: list[dict[str, Any]] = [{"params": parameters, "lr": rate}]
        self._steerings = [Steering(rule) for _ in parameters]

    def step(self, closure: Callable[[], Any]) -> None:
        closure()
        self.apply([parameter.grad for parameter in self.param_groups[0]["params"]], self.param_groups[0]["lr"])

    def apply(self, gradients: Iterable[Tensor | None], rate: float) -> None:
        for parameter, gradient, steering in zip(self.param_groups[0]["params"], gradients, self._steerings):
            if gradient is not None:
                direction = steering.direction(gradient.to_dense()) if self._has_memory else gradient
                parameter.detach().sub_(direction, alpha=rate)


class LinearModule(torch.nn.Linear):
    """`x @ weight.T + bias`, starting from zeros. `LinearModule(3)` has three columns and one target."""

    def __init__(
        self,
        in_features: int = 1,
        out_features: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            torch.nn.init.zeros_(parameter)


class SquaredLoss(torch.nn.Module):
    """The weighted mean squared error, summed over targets, plus the penalty."""

    def __init__(self, loss: BatchLoss, device: torch.device) -> None:
        super().__init__()
        self._multiplier = loss.multiplier
        self._penalty = torch.tensor(loss.penalty, device=device) if loss.penalty.any() else None

    def forward(self, predicted: Tensor, y: Tensor, w: Tensor | None, coef: Tensor) -> Tensor:
        squares = (predicted - y).square()
        loss = (squares if w is None else w * squares).sum() * (self._multiplier / len(y))
        if self._penalty is not None:
            loss = loss + self._multiplier * (self._penalty * coef.square()).sum()
        return loss


class _TorchEngine(ABC):
    def __init__(self, loss: BatchLoss, start: Array, device: torch.device) -> None:
        self.loss = SquaredLoss(loss, device)
        self.coef = torch.nn.Parameter(torch.tensor(start[:, :-1], device=device))
        self.intercept = torch.nn.Parameter(torch.tensor(start[:, -1], device=device), requires_grad=loss.intercept)
        self.free = [tensor for tensor in (self.coef, self.intercept) if tensor.requires_grad]
        self._device = device
        self._window: Window | None = None

    @abstractmethod
    def update(self, x: Tensor, y: Tensor, w: Tensor | None, rate: float) -> None: ...

    def _tensors(self, window: Window) -> tuple[Tensor, Tensor, Tensor | None]:
        if window is not self._window:
            x, y, w = (tensor_of(a).to(self._device, torch.float64) for a in window)
            self._window, self._loaded = window, (x, y, w[:, None] if len(w) else None)
        return self._loaded

    @torch.enable_grad()
    def step(self, window: Window, rate: float) -> None:
        self.update(*self._tensors(window), rate)

    @torch.enable_grad()
    def step_through(self, window: Window, order: Array, batch_size: int, rate: float, trail: Array) -> None:
        x, y, w = self._tensors(window)
        positions = torch.as_tensor(order, device=self._device)
        for number, start in enumerate(range(0, len(order), batch_size)):
            rows = positions[start : start + batch_size]
            self.update(x[rows], y[rows], None if w is None else w[rows], rate)
            if len(trail):
                trail[number] = self.parameters()

    def parameters(self) -> Array:
        return np.column_stack([self.coef.numpy(force=True), self.intercept.numpy(force=True)])


class AutogradEngine(_TorchEngine):
    """Plain tensors, PyTorch's reverse-mode gradient, and our own update."""

    def __init__(self, loss: BatchLoss, rule: Rule, start: Array, device: torch.device) -> None:
        super().__init__(loss, start, device)
        self._optimizer = RuleOptimizer(rule, self.free, 0.0)

    def update(self, x: Tensor, y: Tensor, w: Tensor | None, rate: float) -> None:
        gradients = torch.autograd.grad(self.loss(x @ self.coef.T + self.intercept, y, w, self.coef), self.free)
        self._optimizer.apply(gradients, rate)


class ModuleEngine(_TorchEngine):
    """A module, a loss module and an optimiser from torch.optim."""

    def __init__(self, loss: BatchLoss, rule: Rule, start: Array, device: torch.device) -> None:
        super().__init__(loss, start, device)
        self._module = LinearModule(len(loss.penalty), len(start), device=device)
        self._module.weight, self._module.bias = self.coef, self.intercept
        self._optimizer = optimizer_for(rule, self.free, 0.0)

    def update(self, x: Tensor, y: Tensor, w: Tensor | None, rate: float) -> None:
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.zero_grad()
        self.loss(self._module(x), y, w, self.coef).backward()
        self._optimizer.step()
